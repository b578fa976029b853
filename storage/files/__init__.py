"""Bytes at a path or URL: reading, listing, and writing that is whole or absent."""
