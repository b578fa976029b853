"""Where two recordings of one network differ."""
