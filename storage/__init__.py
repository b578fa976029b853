"""The data model, the file formats, the Zarr store and access to files."""
