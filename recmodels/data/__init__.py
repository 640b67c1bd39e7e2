"""Turns files into tensors of indices. It covers reading, ids, splits, the event log and generated data."""
