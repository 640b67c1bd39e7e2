"""Measures how much each source of information moves the scores of a trained SVD++."""

import torch
from torch import Tensor

from recmodels.data.indexed import TrainingData
from recmodels.models.svdpp.factors import Factors, as_features, implicit_weights
from recmodels.ops.sparse import pair_dots

_MAX_SAMPLED_ROWS = 20_000  # The result only feeds a chart, so a sample of the rows is precise enough.


def contributions(factors: Factors, data: TrainingData) -> dict[str, Tensor]:
    """Return, for each source by name, the standard deviation of its part of the training rows' scores.

    The sources are the users' implicit term, each block of side features (such as the columns of one
    attribute), and each resolution of the time-dependent biases (such as the week or the user's session).
    """
    stride = len(data.rows) // _MAX_SAMPLED_ROWS + 1
    rows = data.rows[::stride]
    # Column 0 of a vector is its bias. `as_features` sets it to 1, so that a term's own bias counts once.
    users = as_features(factors.users.weight)
    items = as_features(factors.items.weight)
    implicit_term = implicit_weights(data.matrix()) @ factors.implicit
    parts = {"rated items": pair_dots(implicit_term, rows.users, items, rows.items)}
    for side, features, coefficients, own_indices, other_vectors, other_indices in (
        ("user", data.user_features, factors.user_features, rows.users, items, rows.items),
        ("item", data.item_features, factors.item_features, rows.items, users, rows.users),
    ):
        if not features or coefficients is None:
            continue
        for block, name in enumerate(features.names):
            is_in_block = features.blocks == block
            term = features.matrix @ (coefficients * is_in_block[:, None])
            term = term - term[own_indices].mean(0)
            parts[f"{side} {name}"] = pair_dots(term, own_indices, other_vectors, other_indices)
    if factors.times:
        for resolution, terms in factors.times.used().items():
            parts[resolution.replace("_", " ")], _ = terms(rows.users, rows.items, rows.times)
    return {name: torch.std(part, correction=0) for name, part in parts.items()}
