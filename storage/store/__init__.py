"""The Zarr store. docs/store-format.md is its specification."""
