"""This package reads an export's folder of parts as one dataset."""
