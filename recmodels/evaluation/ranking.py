"""Top-k metrics with binary relevance.

Each takes `hits` (n_users, k), which says whether each listed item is relevant, and `n_relevant` (n_users,),
which counts each user's relevant items and is at least 1. Each returns float64 values of shape (n_users,).
"""

import torch
from torch import Tensor


def discounts(k: int, device: torch.device) -> Tensor:
    """Return the (k,) weights 1 / log2(rank + 1) of the ranks from 1 to k."""
    return 1 / torch.arange(2, k + 2, device=device, dtype=torch.float64).log2()


def ndcg(hits: Tensor, n_relevant: Tensor) -> Tensor:
    """Return the discounted sum of the hits, divided by that of an ideal list."""
    k = hits.shape[1]
    weights = discounts(k, hits.device)
    ideal = weights.cumsum(0)[n_relevant.clamp(max=k) - 1]
    return (hits * weights).sum(1) / ideal


def recall(hits: Tensor, n_relevant: Tensor) -> Tensor:
    return hits.sum(1).double() / n_relevant


def precision(hits: Tensor, n_relevant: Tensor) -> Tensor:
    return hits.double().mean(1)


def average_precision(hits: Tensor, n_relevant: Tensor) -> Tensor:
    """Return the sum of the precisions at each hit, divided by the highest possible number of hits."""
    k = hits.shape[1]
    precisions = hits.cumsum(1).double() / torch.arange(1, k + 1, device=hits.device)
    return (precisions * hits).sum(1) / n_relevant.clamp(max=k)


def hit_rate(hits: Tensor, n_relevant: Tensor) -> Tensor:
    return hits.any(1).double()


def reciprocal_rank(hits: Tensor, n_relevant: Tensor) -> Tensor:
    """Return 1 over the rank of the first hit, or 0 if there is none."""
    ranks = torch.arange(1, hits.shape[1] + 1, device=hits.device, dtype=torch.float64)
    return (hits / ranks).amax(1)


RANKING_METRICS = {
    "ndcg": ndcg,
    "recall": recall,
    "precision": precision,
    "map": average_precision,
    "hit_rate": hit_rate,
    "mrr": reciprocal_rank,
}
