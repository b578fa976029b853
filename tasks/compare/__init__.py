"""This package finds where two recordings of one network differ."""
