"""The signals that are the same for every user: what is popular, well liked and current."""

import torch
from torch import Tensor

from recmodels.models.hybrid.timeline import Timeline, preferences

_HALF_LIVES = {"slow_trend": 0.1, "fast_trend": 0.02}  # as shares of the rows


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
        ages = torch.arange(len(timeline) - 1, -1, -1, dtype=torch.int32, device=timeline.device) / len(
            timeline
        )
        signals += [(0.3 + sums((ages / -life).exp2_())).log() for life in _HALF_LIVES.values()]
    return torch.stack(signals)
