"""NumPy's files: their arrays, and the recordings that people keep in them."""
