"""Prepares a batch of histories for computing a ranker's features: each item once, under several weightings.

A history may have several events on one item, such as a view and two purchases. Those merge into one pair of
a user and an item. A weighting gives each pair a weight, for example by its recency.

Each event may have a kind, such as view or buy. The target kinds are those that the model predicts. `Sizes`
describes the data that the model was built for, including its kinds. A value is a rating or a count.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Sizes
from recmodels.models.hybrid.weightings import WEIGHTINGS, weighted

# Only this many kinds of event get features of their own, which bounds the number of features. Events of
# further kinds still count in the features of all kinds together.
_MAX_KINDS_WITH_FEATURES = 8


def needs_every_event(sizes: Sizes) -> bool:
    """Say whether the features need every event of a history, and not only its distinct items."""
    predicts_repeat_items = sizes.repeats
    return predicts_repeat_items or bool(sizes.kinds)


def kinds_with_features(sizes: Sizes) -> tuple[str, ...]:
    """Return the kinds of event that have features of their own. One first seen after training has none."""
    kinds = sizes.trained_kinds[:_MAX_KINDS_WITH_FEATURES]
    return kinds if len(kinds) > 1 else ()


def weighting_names(sizes: Sizes) -> list[str]:
    """Name the rows of `Activity.weightings`. A kind's row is 1 for the pairs with an event of that kind."""
    return [*WEIGHTINGS, *(f"kind {name}" for name in kinds_with_features(sizes))]


@dataclass(frozen=True)
class Activity:
    """A batch of histories, both as events and as weighted pairs."""

    events: Histories  # from old to new if the model `needs_every_event`, and otherwise the same as `pairs`
    pairs: Histories  # an entry for each item with an event of any kind; only target kinds give it a value
    pair_of_event: Tensor | None  # (n_events,), or None if the events are the pairs
    weightings: Tensor  # (n_weightings, n_pairs)
    summaries: Tensor  # (n_summaries, n_histories): statistics of each whole history, such as its length
    last_times: Tensor  # (n_histories,): the time of each history's last pair

    @classmethod
    def of(cls, histories: Histories, sizes: Sizes, quantiles: Tensor) -> "Activity":
        """Merge and weight the histories. `quantiles` are those of the training ratings or counts."""
        if not needs_every_event(sizes):
            return cls(histories, histories, None, *weighted(histories, quantiles))
        events = histories.events.in_order()
        pairs, pair_of_event = merged_pairs(events, sizes)
        activity = cls(events, pairs, pair_of_event, *weighted(pairs, quantiles))
        by_kind = activity.counts_by_kind(sizes).clamp(max=1)
        return replace(activity, weightings=torch.cat([activity.weightings, by_kind]))

    def sums_by_pair(self, values: Tensor) -> Tensor:
        """Sum (n, n_events) `values` over the events of each pair, into (n, n_pairs)."""
        assert self.pair_of_event is not None
        sums = values.new_zeros(len(values), self.pairs.n_entries)
        return sums.index_add_(1, self.pair_of_event, values)

    def counts_by_kind(self, sizes: Sizes) -> Tensor:
        """Return (n_kinds, n_pairs): each pair's number of events of each kind that has features."""
        n_kinds = len(kinds_with_features(sizes))
        kinds = self.events.kinds
        if kinds is None or not n_kinds:
            return self.pairs.values.new_zeros(n_kinds, self.pairs.n_entries)
        is_of_kind = kinds == torch.arange(n_kinds, device=kinds.device)[:, None]
        return self.sums_by_pair(is_of_kind.float())


def merged_pairs(events: Histories, sizes: Sizes) -> tuple[Histories, Tensor]:
    """Merge each user's events on one item into a pair. Returns the pairs, and each event's pair.

    Only events of the target kinds count towards a pair's value. Their values are summed if
    `sizes.adds_repeats`, and otherwise the latest one counts. A pair that has no such event gets NaN.
    """
    if events.kinds is not None and sizes.kinds.others:  # Some kinds are not targets.
        events = replace(events, values=events.values.where(sizes.kinds.is_target(events.kinds), torch.nan))
    return events.merged(sizes.adds_repeats)
