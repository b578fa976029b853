"""This layer holds the data model, the file formats, the Zarr store and access to files."""
