"""The chain from a query to a list, on tensors: query, sources, features, ranker, rules."""
