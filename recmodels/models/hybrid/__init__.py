"""Top-N lists from a few cheap signals, weighted on held-out rows."""
