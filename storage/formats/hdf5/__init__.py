"""This package reads and writes HDF5, on which the NIR and spike formats build."""
