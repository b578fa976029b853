"""This package takes the batches of a recording that is still being made, and assembles them at the end."""
