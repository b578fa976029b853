"""This package shows an observable lazily in another form: selected, joined, as a grid or as events."""
