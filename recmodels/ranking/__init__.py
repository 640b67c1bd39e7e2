"""Turns a query into a top-k list. It works on tensors alone, and knows no model family.

Every list goes through one fixed chain of steps:

    query       says whom the list is for: a known or a new user, perhaps with a given history (query.py)
    sources     score items for the query; any model can be a source (sources.py)
    features    are what a source says about each pair of a query and a candidate item (features.py)
    ranker      combines the features into one score (ranker.py)
    rules       say which items may be listed (rules.py), and how varied a list must be (variety.py)

chain.py runs those steps. Built on it are one list for a group of people (groups.py), the users most likely
to choose an item (audience.py), and the reasons why an item is listed (explain.py). candidates.py builds a
ranker's training data, and softmax.py fits its linear weights by a listwise softmax loss.
"""
