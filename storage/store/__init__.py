"""This package reads and writes the Zarr store. docs/store-format.md is its specification."""
