"""A batch of histories as the signals see it: each item once, under several weightings."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Sizes
from recmodels.models.hybrid.weightings import WEIGHTINGS, weighted

_MOST_KINDS = 8  # that have signals of their own. Any others count only among all kinds


def keeps_events(sizes: Sizes) -> bool:
    """Whether the signals need every event of a history, and not only its items."""
    return sizes.repeats or bool(sizes.kinds)


def signalled_kinds(sizes: Sizes) -> tuple[str, ...]:
    """The first kinds of training, so that those which an update brings change no signal."""
    kinds = sizes.trained_kinds[:_MOST_KINDS]
    return kinds if len(kinds) > 1 else ()


def weighting_names(sizes: Sizes) -> list[str]:
    """The rows of `Activity.weightings`. That of a kind is 1 for each item that has an event of the kind."""
    return [*WEIGHTINGS, *(f"kind {name}" for name in signalled_kinds(sizes))]


@dataclass(frozen=True)
class Activity:
    events: Histories  # from old to new, if the model `keeps_events`; otherwise the pairs
    pairs: Histories  # an entry for each item of any kind of event, with the value of its target events
    pair_of_event: Tensor | None
    weightings: Tensor  # (len(weighting_names), n_pairs)
    summaries: Tensor  # this and the next are as in `Weighted`
    last_times: Tensor

    @classmethod
    def of(cls, histories: Histories, sizes: Sizes, quantiles: Tensor) -> "Activity":
        if not keeps_events(sizes):
            return cls(histories, histories, None, *weighted(histories, quantiles))
        events = histories.events.in_order()
        pairs, pair_of_event = merged_pairs(events, sizes)
        activity = cls(events, pairs, pair_of_event, *weighted(pairs, quantiles))
        by_kind = activity.counts_by_kind(sizes).clamp(max=1)
        return replace(activity, weightings=torch.cat([activity.weightings, by_kind]))

    def sums(self, of_events: Tensor) -> Tensor:
        """From (n, n_events) to (n, n_pairs)."""
        assert self.pair_of_event is not None
        sums = of_events.new_zeros(len(of_events), self.pairs.n_entries)
        return sums.index_add_(1, self.pair_of_event, of_events)

    def counts_by_kind(self, sizes: Sizes) -> Tensor:
        """(len(signalled_kinds), n_pairs)."""
        n_kinds, kinds = len(signalled_kinds(sizes)), self.events.kinds
        if kinds is None or not n_kinds:
            return self.pairs.values.new_zeros(n_kinds, self.pairs.n_entries)
        return self.sums((kinds == torch.arange(n_kinds, device=kinds.device)[:, None]).float())


def merged_pairs(events: Histories, sizes: Sizes) -> tuple[Histories, Tensor]:
    """`Histories.merged`, where an event of no target kind has no value."""
    if events.kinds is not None and sizes.kinds.others:
        events = replace(events, values=events.values.where(sizes.kinds.is_target(events.kinds), torch.nan))
    return events.merged(sizes.adds_repeats)
