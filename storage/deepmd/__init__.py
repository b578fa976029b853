"""DeePMD-kit's models."""
