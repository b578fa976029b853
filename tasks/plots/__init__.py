"""This package draws graphs and recordings."""
