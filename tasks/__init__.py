"""The steps of a conversion as plain functions, their planning, and their execution on Dask."""
