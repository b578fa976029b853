"""HDF5 containers: parsed in a helper process, read chunk by chunk, written in parallel."""
