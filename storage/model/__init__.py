"""This package holds what every format reads into: the document, its observables and the time rule."""
