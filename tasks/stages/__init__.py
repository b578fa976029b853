"""This package holds the stages. All register under the entry point group `nirflow.stages`."""
