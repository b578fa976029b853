"""This package reads and writes OpenFL's `.pbuf` models."""
