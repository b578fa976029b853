"""One module per stage. All register under the entry point group `nirflow.stages`."""
