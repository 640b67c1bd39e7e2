"""Features for how popular an item was when a user's history ended, which may be long before the data ends.

A query is one history for which items are scored. Its time is that of its last event, and is the "then" in
the names of the features.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops.state import VaryingDims, store, zeros

# These were chosen empirically. A count decays by its factor with each of the 64 eras. A large catalogue gets
# fewer and longer eras, which bounds the size of the table of eras x items.
_MAX_ERAS = 64
_DECAYS = {"trend_then": 0.5, "slow_trend_then": 0.85}
_MAX_CELLS = 2**21


class Eras(nn.Module):
    """Divides the training data's time span into eras, each with equally many user-item pairs.

    A feature is log(1 + the item's decayed number of users), up to the end of the query's era.
    """

    # Only `fit` finds the size of these buffers' first dimension, so `store` and loading may resize it.
    varying_dims: ClassVar[VaryingDims] = {"ends": (0,), "trends": (0,)}

    def __init__(self, n_items: int) -> None:
        super().__init__()
        self.names = list(_DECAYS)
        self.ends = zeros(0, dtype=torch.int64)  # (n_eras - 1,): the times that divide the eras
        self.trends = zeros(1, len(_DECAYS), n_items)  # (n_eras, n_features, n_items)

    def fit(self, pairs: Timeline) -> None:
        """Count each item's users by era. The user-item `pairs` are sorted by their times, `moments`."""
        n_items = pairs.shape[1]
        n_eras = max(1, min(_MAX_ERAS, _MAX_CELLS // n_items))
        boundaries = torch.arange(1, n_eras, device=pairs.device) * len(pairs) // n_eras
        store(self.ends, pairs.moments[boundaries])
        cells = torch.searchsorted(self.ends, pairs.moments) * n_items + pairs.items
        counts = torch.bincount(cells, minlength=n_eras * n_items).view(n_eras, n_items).float()
        eras = torch.arange(n_eras, device=pairs.device)
        ages = (eras[:, None] - eras) * (_MAX_ERAS / n_eras)
        # (n_eras, n_features, n_eras): how much each era counts, as seen from each era.
        weights = torch.stack([(decay ** ages.abs()) * (ages >= 0) for decay in _DECAYS.values()], dim=1)
        store(self.trends, (weights @ counts).log1p_())

    def features(self, now: Tensor) -> "_EraFeatures":
        """Return the features of queries that are made at the (n_queries,) times `now`."""
        return _EraFeatures(self.trends, torch.searchsorted(self.ends, now.contiguous()))


@dataclass(frozen=True)
class _EraFeatures:
    trends: Tensor  # (n_eras, n_features, n_items)
    eras: Tensor  # (n_queries,)

    @property
    def n_features(self) -> int:
        return self.trends.shape[1]

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add the features to the (n_queries, n_items) `total`, with (n_queries, n_features) `weights`."""
        rows = self.eras[:, None] * self.n_features + torch.arange(self.n_features, device=total.device)
        table = self.trends.flatten(0, 1)
        total += nn.functional.embedding_bag(rows, table, per_sample_weights=weights.contiguous(), mode="sum")

    def at(self, items: Tensor) -> Tensor:
        """Return the (n_features, n_queries, n) features of each query's own (n_queries, n) `items`."""
        return self.trends.transpose(0, 1)[:, self.eras[:, None], items]
