"""Error, ranking and group metrics."""
