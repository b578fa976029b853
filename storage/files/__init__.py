"""This package reads, lists and writes bytes at a path or URL. What it writes is whole or absent."""
