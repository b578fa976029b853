"""This package holds the steps of a conversion, and what they decide by."""
