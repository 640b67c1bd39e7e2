"""The unpersonalized features: how popular, how well rated and how current each item is.

A pair is a user and an item with all their events merged. A moment is a time, which several pairs may share.
A kind of event is, for example, a view or a purchase.
"""

import math

import torch
from torch import Tensor

from recmodels.data.indexed import Sizes
from recmodels.models.hybrid.activity import kinds_with_features
from recmodels.models.hybrid.timeline import Timeline, preferences

# These were chosen empirically. A half-life is a fraction of all the pairs, so it needs no clock.
_HALF_LIVES = {"slow_trend": 0.1, "fast_trend": 0.02}
# These pseudo-counts shrink the means of items that have few users towards 0.
_AUDIENCE_DAMPING = 3
_QUALITY_DAMPING = 5
_TREND_FLOOR = 0.3  # keeps the logarithm finite for an item that has no recent users

# These become columns of the table of items that `recmodels export` writes.
EXPORTED_SIGNALS = "popularity", "audience", "quality", *_HALF_LIVES


def item_signal_names(sizes: Sizes) -> list[str]:
    """Name the rows that `item_signals` returns for data of these sizes."""
    return [
        "popularity",
        "audience",
        *(["quality"] if sizes.has_counts else []),  # if pairs have a rating, a play count or many events
        *(_HALF_LIVES if sizes.has_times else []),
        *(f"popularity {kind}" for kind in kinds_with_features(sizes)),
        *(["is_new"] if sizes.content else []),  # if the items have text, attributes or vectors
    ]


def item_signals(timeline: Timeline, pairs: Timeline) -> Tensor:
    """Return the (n_signals, n_items) features, from all events and from their distinct user-item `pairs`.

    Both run from old to new. Item i has d_i users, and user u has d_u items.
    Each sum is over the item's users.

        popularity  log(1 + d_i); for a kind of event, log(1 + the item's number of such events)
        audience    sum (log d_u - its mean over all pairs) / (d_i + 3), which is low if light users choose it
        quality     sum preference / (d_i + 5), where a preference is the rank of a pair's rating or count
                    among all pairs', from -1 to 1
        *_trend     log(0.3 + sum 2^(-age / half-life)), where an age is the fraction of pairs that came later
        is_new      1 if d_i is 0
    """
    sizes = timeline.sizes

    def item_sums(terms: Tensor, events: Timeline = pairs) -> Tensor:
        return terms.new_zeros(sizes.items).index_add_(0, events.items, terms)

    degrees = torch.bincount(pairs.items, minlength=sizes.items)
    log_user_degrees = torch.bincount(pairs.users).log().index_select(0, pairs.users)
    log_user_degrees.sub_(log_user_degrees.mean())
    signals = [degrees.log1p(), item_sums(log_user_degrees) / (degrees + _AUDIENCE_DAMPING)]
    if sizes.has_counts:
        signals.append(item_sums(preferences(pairs.values, pairs.quantiles)) / (degrees + _QUALITY_DAMPING))
    if sizes.has_times:
        pairs_per_moment = pairs.moments.unique_consecutive(return_counts=True)[1]
        for half_life in _HALF_LIVES.values():
            decayed_counts = item_sums(_recency_weights(pairs_per_moment, len(pairs), half_life))
            signals.append((_TREND_FLOOR + decayed_counts).log())
    for kind in range(len(kinds_with_features(sizes))):
        assert timeline.kinds is not None
        signals.append(item_sums((timeline.kinds == kind).float(), timeline).log1p())
    if sizes.content:
        signals.append((degrees == 0).float())
    return torch.stack(signals)


def _recency_weights(pairs_per_moment: Tensor, n_pairs: int, half_life: float) -> Tensor:
    """Return 2^(-age / half_life) for each pair. The pairs of one moment all get the mean of theirs."""
    rate = math.log(2) / (half_life * n_pairs)  # per pair
    n_later = (n_pairs - pairs_per_moment.cumsum(0)).float()
    # This is the mean of a geometric series, over the ages that the moment's pairs span.
    means = (-rate * n_later).exp_().mul_((-rate * pairs_per_moment).expm1_())
    means /= pairs_per_moment * math.expm1(-rate)
    return means.repeat_interleave(pairs_per_moment, output_size=n_pairs)
