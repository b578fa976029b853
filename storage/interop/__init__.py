"""This package converts between documents and the objects of other libraries."""
