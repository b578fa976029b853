"""This package reads and writes NIR's graphs and recordings."""
