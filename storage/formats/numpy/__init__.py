"""This package reads and writes NumPy's `.npy` and `.npz` files."""
