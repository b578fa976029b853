"""One module per file format. All register under the entry point group `nirflow.formats`."""
