"""This package holds the `Format` protocol, and a folder for each family of formats."""
