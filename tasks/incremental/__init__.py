"""This package makes a job incremental: it skips what is unchanged, and waits for what is being written."""
