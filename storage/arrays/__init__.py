"""This package holds lazy arrays and the ways to cut them. It knows no document."""
