"""Sets of named tensors, and the files that hold them."""
