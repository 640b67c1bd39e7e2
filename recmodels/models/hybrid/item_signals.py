"""The signals that are the same for every user: what is popular, well liked and current."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.models.hybrid.timeline import Timeline, preferences
from recmodels.ranking.query import Query

_HALF_LIVES = {"slow_trend": 0.1, "fast_trend": 0.02}  # as shares of the rows


@dataclass(frozen=True)
class ItemSignals:
    """The rows of `item_signals`, as features for a ranker."""

    names: list[str]
    values: Tensor

    def features(self, query: Query) -> Tensor:
        return self.values[:, None]

    def add_weighted(self, total: Tensor, query: Query, weights: Tensor) -> None:
        total.addmm_(weights, self.values)


def item_signal_names(dated: bool, graded: bool) -> list[str]:
    return ["popularity", "audience", *(["quality"] if graded else []), *(_HALF_LIVES if dated else [])]


def item_signals(timeline: Timeline) -> Tensor:
    """A row for each of `item_signal_names`, and a column per item. With sums over the d_i rows of item i:

    popularity = log(1 + d_i)
    audience   = sum (log d_u - its mean over all rows) / (d_i + 3), which is low where light users go
    quality    = sum preference / (d_i + 5)
    trend      = log(0.3 + sum 2^(-age / half-life)), where a row's age is the share of rows after it
    """

    def sums(terms: Tensor) -> Tensor:
        return terms.new_zeros(timeline.shape[1]).index_add_(0, timeline.items, terms)

    counts = torch.bincount(timeline.items, minlength=timeline.shape[1])
    activity = torch.bincount(timeline.users).log().index_select(0, timeline.users)
    signals = [counts.log1p(), sums(activity.sub_(activity.mean())) / (counts + 3)]
    if timeline.graded:
        signals.append(sums(preferences(timeline.values, timeline.quantiles)) / (counts + 5))
    if timeline.dated:
        sizes = timeline.moments.unique_consecutive(return_counts=True)[1]
        signals += [(0.3 + sums(_decayed(sizes, len(timeline), life))).log() for life in _HALF_LIVES.values()]
    return torch.stack(signals)


def _decayed(sizes: Tensor, n_rows: int, half_life: float) -> Tensor:
    """2^(-age / half_life) for each row. The rows of one moment, of which `sizes` has the count, share it."""
    rate = math.log(2) / (half_life * n_rows)  # per row
    n_later = (n_rows - sizes.cumsum(0)).float()
    # The mean of a geometric series over the ages that the moment's rows span.
    means = (-rate * n_later).exp_() * (-rate * sizes).expm1_() / (sizes * math.expm1(-rate))
    return means.repeat_interleave(sizes, output_size=n_rows)
