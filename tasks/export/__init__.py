"""Many recordings as one dataset: `patterns` finds them, `pieces` picks from each, `joining` joins, `run` writes."""
