"""How much each source of information moves a trained SVD++'s scores."""

import torch
from torch import Tensor

from recmodels.data.indexed import TrainingData
from recmodels.models.svdpp.factors import Factors, as_features, implicit_weights
from recmodels.ops.sparse import pair_dots

_SAMPLED_ROWS = 20_000


def contributions(factors: Factors, data: TrainingData) -> dict[str, Tensor]:
    """By source, the standard deviation of its part of the score, over training rows."""
    rows = data.rows[:: len(data.rows) // _SAMPLED_ROWS + 1]
    users, items = as_features(factors.users.weight), as_features(factors.items.weight)
    implicit = implicit_weights(data.matrix()) @ factors.implicit
    parts = {"rated items": pair_dots(implicit, rows.users, items, rows.items)}
    for side, features, weights, owners, others, partners in (
        ("user", data.user_features, factors.user_features, rows.users, items, rows.items),
        ("item", data.item_features, factors.item_features, rows.items, users, rows.users),
    ):
        if features and weights is not None:
            for block, name in enumerate(features.names):
                term = features.matrix @ (weights * (features.blocks == block)[:, None])
                parts[f"{side} {name}"] = pair_dots(term - term[owners].mean(0), owners, others, partners)
    for kind, terms in (factors.times.used() if factors.times else {}).items():
        parts[kind.replace("_", " ")] = terms(rows.users, rows.items, rows.times)[0]
    return {name: torch.std(part, correction=0) for name, part in parts.items()}
