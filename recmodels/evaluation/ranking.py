"""Top-N metrics with binary relevance. Each takes all users at once and returns a value per user.

`hits` is (users, k): whether each listed item is relevant. `n_relevant` counts a user's relevant items.
"""

import torch
from torch import Tensor


def discounts(k: int, device: torch.device) -> Tensor:
    return 1 / torch.arange(2, k + 2, device=device, dtype=torch.float64).log2()


def ndcg(hits: Tensor, n_relevant: Tensor) -> Tensor:
    k = hits.shape[1]
    weights = discounts(k, hits.device)
    return (hits * weights).sum(1) / weights.cumsum(0)[n_relevant.clamp(max=k) - 1]


def recall(hits: Tensor, n_relevant: Tensor) -> Tensor:
    return hits.sum(1).double() / n_relevant


def precision(hits: Tensor, n_relevant: Tensor) -> Tensor:
    return hits.double().mean(1)


def average_precision(hits: Tensor, n_relevant: Tensor) -> Tensor:
    k = hits.shape[1]
    precisions = hits.cumsum(1).double() / torch.arange(1, k + 1, device=hits.device)
    return (precisions * hits).sum(1) / n_relevant.clamp(max=k)


def hit_rate(hits: Tensor, n_relevant: Tensor) -> Tensor:
    return hits.any(1).double()


def reciprocal_rank(hits: Tensor, n_relevant: Tensor) -> Tensor:
    return (hits / torch.arange(1, hits.shape[1] + 1, device=hits.device, dtype=torch.float64)).amax(1)


RANKING_METRICS = {
    "ndcg": ndcg,
    "recall": recall,
    "precision": precision,
    "map": average_precision,
    "hit_rate": hit_rate,
    "mrr": reciprocal_rank,
}
