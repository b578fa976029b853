"""This package offers the store as two formats: a folder and a zip file."""
