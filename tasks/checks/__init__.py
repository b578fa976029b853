"""What validation looks for. docs/validation.md lists every code."""
