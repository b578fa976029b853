"""This package reads and writes DeePMD-kit's five containers for a model."""
