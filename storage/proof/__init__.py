"""This package compares what a format's own library finds in a file with what a copy gives back, as a proof."""
