"""The hybrid, a two-stage top-N recommender. It is this package's own method, and comes from no paper.

Several cheap recommenders, none of them trained by gradients, each give features for a pair of a history
and an item. A ranker that is learned on held-out interactions combines them. To make a list, the ranker's
linear part scores every item (candidate generation), and the whole ranker then orders the best (reranking).
Users have no learned parameters, so the model serves a new history as it serves a known user's.

Start with model.py. The built-in features are called signals, and signals.py gathers them from:

    links.py          item-item matrices: neighbours, EASE and transitions, counted by cooccurrence.py
    taste.py          a low-rank projection of the history, as in PureSVD
    content.py        the similarity of items' text, attributes and vectors
    own_items.py      repeat interactions: how often and how lately the user had the item itself
    item_signals.py   an item's popularity, quality and trends
    eras.py           its popularity at the time when the history ends

Those are fitted to the interaction log, which timeline.py holds. To score a history, activity.py merges its
events into one entry for each item, and weightings.py weights those in several ways, such as by recency.
sources.py adds any other model's scores as a further feature.

To learn the ranker, cuts.py holds out events, held_out.py turns them into training lists, and stages.py fits
the ranker to those lists, starting from fixed_weights.py. docs/hybrid.md describes the whole method.
"""
