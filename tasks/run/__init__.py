"""This package holds what a run consists of: its options, its work items and its report."""
