"""This package reads and writes recordings as CSV and Parquet tables."""
