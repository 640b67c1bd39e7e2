"""What was popular at a query's own moment, for a history that ends before the log does."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops.state import VaryingDims, store, zeros

_ERAS = 64
_DECAYS = {"trend_then": 0.5, "slow_trend_then": 0.85}  # for each era back
_MOST_CELLS = 2**21  # eras times items


class Eras(nn.Module):
    """The log is cut into eras of equally many pairs. A signal is log(1 + an item's decayed count so far)."""

    varying_dims: ClassVar[VaryingDims] = {"ends": (0,), "trends": (0,)}

    def __init__(self, n_items: int) -> None:
        super().__init__()
        self.names = list(_DECAYS)
        self.ends = zeros(0, dtype=torch.int64)  # the time of each era's last pair, but for the last era
        self.trends = zeros(1, len(_DECAYS), n_items)

    def fit(self, pairs: Timeline) -> None:
        n_items = pairs.shape[1]
        n_eras = max(1, min(_ERAS, _MOST_CELLS // n_items))
        places = torch.arange(1, n_eras, device=pairs.device) * len(pairs) // n_eras
        store(self.ends, pairs.moments[places])
        cells = torch.searchsorted(self.ends, pairs.moments) * n_items + pairs.items
        counts = torch.bincount(cells, minlength=n_eras * n_items).view(n_eras, n_items).float()
        eras = torch.arange(n_eras, device=pairs.device)
        ages = (eras[:, None] - eras) * (_ERAS / n_eras)
        weights = torch.stack([(decay ** ages.abs()) * (ages >= 0) for decay in _DECAYS.values()], dim=1)
        store(self.trends, (weights @ counts).log1p_())

    def features(self, now: Tensor) -> "_EraFeatures":
        return _EraFeatures(self.trends, torch.searchsorted(self.ends, now.contiguous()))


@dataclass(frozen=True)
class _EraFeatures:
    trends: Tensor  # (n_eras, n_features, n_items)
    eras: Tensor  # of each query

    @property
    def n_features(self) -> int:
        return self.trends.shape[1]

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        rows = self.eras[:, None] * self.n_features + torch.arange(self.n_features, device=total.device)
        table = self.trends.flatten(0, 1)
        total += nn.functional.embedding_bag(rows, table, per_sample_weights=weights.contiguous(), mode="sum")

    def at(self, items: Tensor) -> Tensor:
        return self.trends.transpose(0, 1)[:, self.eras[:, None], items]
