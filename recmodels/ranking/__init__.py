"""Turns a query into a top-k list. It works on tensors alone, and knows no model family.

Every list goes through one fixed chain of steps:

    query       says whom the list is for: a user or a stranger, with any history (query.py)
    sources     score items for the query; any model is one (sources.py)
    features    are what a source says about each pair of a query and a candidate item (features.py)
    ranker      combines the features into one score (ranker.py)
    rules       say which items may be listed (rules.py), and how varied a list must be (variety.py)

chain.py runs those steps. Group lists, audiences and explanations are built on it. A ranker is trained on
the lists of candidates.py, and softmax.py solves for its linear weights.
"""
