"""The signals that are the same for every user: what is popular, well liked and current."""

import math

import torch
from torch import Tensor

from recmodels.data.indexed import Sizes
from recmodels.models.hybrid.activity import signalled_kinds
from recmodels.models.hybrid.timeline import Timeline, preferences

_HALF_LIVES = {"slow_trend": 0.1, "fast_trend": 0.02}  # as fractions of the pairs
EXPORTED = "popularity", "audience", "quality", *_HALF_LIVES


def item_signal_names(sizes: Sizes) -> list[str]:
    return [
        "popularity",
        "audience",
        *(["quality"] if sizes.has_counts else []),
        *(_HALF_LIVES if sizes.has_times else []),
        *(f"popularity {kind}" for kind in signalled_kinds(sizes)),
        *(["is_new"] if sizes.content else []),
    ]


def item_signals(timeline: Timeline, pairs: Timeline) -> Tensor:
    """A row for each of `item_signal_names`, and a column per item. With sums over the d_i users of item i:

    popularity      = log(1 + d_i), and for a kind, the same of its events
    audience        = sum (log d_u - its mean over all pairs) / (d_i + 3), which is low where light users go
    quality         = sum preference / (d_i + 5)
    trend           = log(0.3 + sum 2^(-age / half-life)), where an age is the fraction of later pairs
    is_new          = 1 if d_i is 0
    """
    sizes = timeline.sizes

    def sums(terms: Tensor, of: Timeline = pairs) -> Tensor:
        return terms.new_zeros(sizes.items).index_add_(0, of.items, terms)

    counts = torch.bincount(pairs.items, minlength=sizes.items)
    activity = torch.bincount(pairs.users).log().index_select(0, pairs.users)
    signals = [counts.log1p(), sums(activity.sub_(activity.mean())) / (counts + 3)]
    if sizes.has_counts:
        signals.append(sums(preferences(pairs.values, pairs.quantiles)) / (counts + 5))
    if sizes.has_times:
        basket_sizes = pairs.moments.unique_consecutive(return_counts=True)[1]
        signals += [
            (0.3 + sums(_decayed(basket_sizes, len(pairs), life))).log() for life in _HALF_LIVES.values()
        ]
    for kind in range(len(signalled_kinds(sizes))):
        signals.append(sums((timeline.kinds == kind).float(), timeline).log1p())  # type: ignore[union-attr]
    if sizes.content:
        signals.append((counts == 0).float())
    return torch.stack(signals)


def _decayed(sizes: Tensor, n_rows: int, half_life: float) -> Tensor:
    """2^(-age / half_life) for each row. The rows of one moment, of which `sizes` has the count, share it."""
    rate = math.log(2) / (half_life * n_rows)  # per row
    n_later = (n_rows - sizes.cumsum(0)).float()
    # The mean of a geometric series over the ages that the moment's rows span.
    means = (-rate * n_later).exp_() * (-rate * sizes).expm1_() / (sizes * math.expm1(-rate))
    return means.repeat_interleave(sizes, output_size=n_rows)
