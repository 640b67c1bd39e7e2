"""A batch of histories as the signals see it: each item once, under several weightings."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Sizes
from recmodels.models.hybrid.timeline import preferences

# The factor for each step back in a history, and the number of steps that count.
DECAYS = {"recent": (0.8, 30), "latest": (0.4, 8), "last": (0.0, 1)}
_LONGEST_REACH = max(reach for _, reach in DECAYS.values())
_MOST_KINDS = 8  # that have signals of their own. Any others count only among all kinds


def keeps_events(sizes: Sizes) -> bool:
    """Whether the signals need every event of a history, and not only its items."""
    return sizes.repeats or bool(sizes.kinds)


def signalled_kinds(sizes: Sizes) -> tuple[str, ...]:
    """The first kinds of training, so that those which an update brings change no signal."""
    kinds = sizes.trained_kinds[:_MOST_KINDS]
    return kinds if len(kinds) > 1 else ()


@dataclass(frozen=True)
class Activity:
    events: Histories  # from old to new, if the model `keeps_events`; otherwise the pairs
    pairs: Histories  # an entry for each item of any kind of event, with the value of its target events
    pair_of_event: Tensor | None
    weightings: dict[str, Tensor]  # each has a value for each of the pairs

    @classmethod
    def of(cls, histories: Histories, sizes: Sizes, quantiles: Tensor) -> "Activity":
        events, pairs, pair_of_event = histories, histories, None
        if keeps_events(sizes):
            events = histories.events.in_order()
            pairs, pair_of_event = merged_pairs(events, sizes)
        weightings = {"whole": torch.ones_like(pairs.values)}
        if sizes.has_counts:
            weightings["liked"] = preferences(pairs.values, quantiles)
        if sizes.has_times:
            steps_back = pairs.steps_back().clamp_(max=_LONGEST_REACH)
            weightings |= dict(zip(DECAYS, _decays(pairs.device).index_select(1, steps_back), strict=True))
        activity = cls(events, pairs, pair_of_event, weightings)
        for name, counts in zip(signalled_kinds(sizes), activity.counts_by_kind(sizes), strict=True):
            weightings[f"kind {name}"] = counts.clamp(max=1)
        return activity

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


@cache
def _decays(device: torch.device) -> Tensor:
    """For each of `DECAYS`, the weight at each number of steps back."""
    steps = range(_LONGEST_REACH + 1)
    return torch.tensor(
        [[decay**step * (step < reach) for step in steps] for decay, reach in DECAYS.values()], device=device
    )
