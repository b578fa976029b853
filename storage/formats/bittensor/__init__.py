"""This package reads and writes Bittensor's JSON tensors."""
