"""This package holds what validation looks for. docs/validation.md lists every code."""
