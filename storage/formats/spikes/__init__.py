"""This package reads the spikes in Heidelberg, NWB and SONATA files."""
