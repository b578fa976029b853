"""Pictures of documents, for the dashboard and for `nirflow inspect --plot`."""
