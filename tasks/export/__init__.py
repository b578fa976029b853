"""This package is `nirflow export`: `sources` finds recordings, `selection` picks from each, and `run` writes."""
