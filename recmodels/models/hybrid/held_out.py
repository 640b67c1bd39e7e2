"""What the ranker learns from: held-out events, and features that never saw them."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Cut, TrainingData
from recmodels.models.base import Stage
from recmodels.models.hybrid.activity import merged_pairs
from recmodels.models.hybrid.cuts import Holdout, gains, held_out_queries, newcomer_cuts, user_cuts
from recmodels.models.hybrid.item_signals import item_signals
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.sources import TrainedSource, all_features, without_events
from recmodels.models.hybrid.taste import TasteStart
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.top_k import largest
from recmodels.ranking.candidates import Cases, TrainingLists, offsets_for
from recmodels.ranking.chain import CANDIDATES
from recmodels.ranking.query import Query
from recmodels.ranking.softmax import ListRegression

_MIN_TARGETS = 50  # in a cut; fewer would barely move the fixed weights
_MIN_USERS = 20  # likewise; weights that are fitted to a few users' many rows suit only those users
_WITHHELD_ITEMS = 0.06  # the fraction that lose all their events, to show the ranker what new items are worth
_VALIDATED_USERS = 0.1  # the fraction whose lists decide how far the network is trusted
_PREFIXES_PER_USER = 8  # a list of one next basket tells less than one of all that a user went on to take
_CANDIDATE_BUDGET = 800_000  # over all lists
_LEAST_CANDIDATES = 48
_ITEM_BUDGET = 4 * 10**9  # lists times items


class UserLists(NamedTuple):
    lists: TrainingLists
    recall: float  # the fraction of all the targets' gain that they hold
    start: TasteStart  # from the signals of a cut, for those of all the rows


def user_lists(
    data: TrainingData,
    timeline: Timeline,
    cut: Cut,
    sources: Sequence[TrainedSource],
    prior: Tensor,
    settings: HybridSettings,
) -> Generator[Stage, None, UserLists | None]:
    """The lists that the users' weights and the network learn from. None if events are too few.

    On the way, it yields the stages that train the `sources` without the events of each cut. One that
    `reads_sequences` is trained once, without those of all the cuts.
    """
    n_lists = settings.held_out_users * (_PREFIXES_PER_USER if cut == "last" else 1)
    n_lists = min(n_lists, _ITEM_BUDGET // timeline.shape[1])
    holdouts = user_cuts(timeline, cut, settings.held_out, n_lists)
    plans = [
        _Plan.of(timeline, holdout, math.ceil(n_lists / len(holdouts)), settings) for holdout in holdouts
    ]
    plans = [plan for plan in plans if _is_enough(plan.users, plan.targets.n_entries)]
    if not plans:
        return None
    n_queries = sum(len(plan.users) for plan in plans)
    width = min(CANDIDATES, max(_LEAST_CANDIDATES, _CANDIDATE_BUDGET // n_queries))
    is_validated_user = random.uniform_like(prior.new_empty(timeline.shape[0])) < _VALIDATED_USERS
    always_kept = torch.stack([plan.holdout.kept for plan in plans]).all(0)
    for source in (source for source in sources if source.reads_sequences):
        yield from source.stages(without_events(data, timeline, always_kept), "once")
    parts: list[TrainingLists] = []
    start = None
    # Cuts by time are nested, so the earlier one comes first and gives the later its start.
    for number, plan in reversed(list(enumerate(plans, 1))):
        for source in (source for source in sources if not source.reads_sequences):
            yield from source.stages(without_events(data, timeline, plan.holdout.kept), f"cut{number}")
        is_validated = is_validated_user[plan.users]
        if cut == "temporal":
            # A network can learn one period's fashion by heart, so only a later period tells its worth.
            is_validated.fill_(number == 1)
        may_start_warm = cut == "temporal" and not timeline.sizes.content  # each cut withholds other items
        signals = Signals(timeline.sizes).to(timeline.device)
        shown = timeline[plan.holdout.kept & plan.is_shown]
        signals.fit(shown, data.content, settings, start if may_start_warm else None)
        del shown
        cases = plan.cases(is_validated, signals, sources, cut)
        parts.insert(0, cases.lists(prior, settings.shrinkage, width))
        start = TasteStart(signals.taste)
        del signals, cases
    lists = TrainingLists.joined(parts)
    whole_gain = sum(float(plan.targets.values.sum()) for plan in plans)
    return UserLists(lists, float(lists.targets.sum()) / whole_gain, start) if lists and start else None


def _is_enough(users: Tensor, n_targets: int) -> bool:
    return n_targets >= _MIN_TARGETS and len(users.unique()) >= _MIN_USERS


@dataclass(frozen=True)
class _Plan:
    """The queries of one cut, in random order."""

    holdout: Holdout
    is_shown: Tensor  # of each event: false for those of withheld items
    users: Tensor
    events: Histories
    targets: SparseRows

    @classmethod
    def of(cls, timeline: Timeline, holdout: Holdout, count: int, settings: HybridSettings) -> "_Plan":
        # A rating model has seen the held-out rows, so it takes no part here: liking is left to it whole.
        wanted = holdout.held if settings.liking else holdout.held & timeline.is_relevant()
        fraction = _WITHHELD_ITEMS if timeline.sizes.content else 0
        is_shown = (random.uniform_like(timeline.values.new_empty(timeline.shape[1])) >= fraction)[
            timeline.items
        ]
        return cls(
            holdout, is_shown, *held_out_queries(timeline, replace(holdout, held=wanted), is_shown, count)
        )

    def cases(
        self, is_validated: Tensor, signals: Signals, sources: Sequence[TrainedSource], cut: Cut
    ) -> Cases:
        sizes, users = signals.sizes, self.users
        pairs = merged_pairs(self.events, sizes)[0]
        is_described = torch.zeros_like(signals.is_new)
        for likeness in signals.content.values():
            is_described |= likeness.matrix.degrees() > 0
        return Cases(
            query=Query(
                users, torch.ones_like(users, dtype=torch.bool), replace(pairs, with_repeats=self.events)
            ),
            lengths=pairs.degrees(),
            targets=self.targets,
            is_validated=is_validated,
            banned=None if sizes.repeats else self.events.of_targets(sizes.kinds),
            features_of=lambda part: all_features(signals, sources, part, cut, self.holdout.by_prefix)[0],
            new_items=(signals.is_new & is_described).nonzero()[:, 0],
            unknown_items=(signals.is_new & ~is_described).nonzero()[:, 0],
        )


def newcomer_regression(timeline: Timeline, prior: Tensor, settings: HybridSettings) -> ListRegression | None:
    """For `Ranker.of_newcomers`; None if events are too few."""
    parts, is_relevant = [], timeline.is_relevant()
    for holdout in newcomer_cuts(timeline, settings.held_out):
        kept, held = timeline[holdout.kept], timeline[holdout.held & is_relevant].pairs()
        if not _is_enough(held.users, min(len(kept), len(held))):
            continue
        signals = item_signals(kept, kept.pairs())
        is_unknown = torch.bincount(kept.items, minlength=kept.shape[1]) == 0
        best, items = largest((prior @ signals).masked_fill_(is_unknown, -torch.inf), CANDIDATES)
        # All newcomers get one list, so their targets add up.
        of_items = torch.zeros_like(signals[0]).index_add_(0, held.items, gains(held.users))
        targets, lengths = of_items[items] * best.isfinite(), items.new_zeros(1)
        parts.append(TrainingLists(signals.T[items], targets, offsets_for(best), lengths, lengths.bool()))
    # The cuts count many rows more than once, and so the penalty too.
    return TrainingLists.joined(parts).regression(prior, settings.shrinkage * len(parts)) if parts else None
