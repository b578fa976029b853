"""This package says how storage code has work done, and runs the helper processes."""
