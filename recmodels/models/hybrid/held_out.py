"""Builds the ranker's training data: held-out events, with features that were fitted without them.

A feature looks far better on the events that it was fitted to than it will on new ones. So the training
events are cut into a kept and a held-out part, and all features are fitted again to the kept part, as in
stacking. A `Holdout` is one such cut. The argument `cut` names its kind: "random", "temporal" (the latest
events of all), "user_temporal" (each user's latest) or "last" (each user's last baskets).

A query is a user's history, and its list is its candidate items. A target is a held-out item to predict, and
its gain is its weight in the loss. The features are the built-in `signals` and the scores of other models,
the `sources`. The ranker adds a small network to linear weights, which shrink towards a fixed prior.
"""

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
from recmodels.models.hybrid.cuts import Holdout, held_out_queries, newcomer_cuts, target_gains, user_cuts
from recmodels.models.hybrid.item_signals import item_signals
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.sources import TrainedSource, all_features, without_events
from recmodels.models.hybrid.taste import TasteStart
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.top_k import largest
from recmodels.ranking.candidates import HeldOutQueries, TrainingLists, offsets_for
from recmodels.ranking.chain import N_CANDIDATES
from recmodels.ranking.query import Query
from recmodels.ranking.softmax import ListRegression

# All of these were chosen empirically.
# A cut is used only if it has this many targets and users. Fewer targets would barely move the weights from
# their prior, and weights that are fitted to a few users' many events suit only those users.
_MIN_TARGETS = 50
_MIN_USERS = 20
# If items have content, this fraction of them lose all their events, to show the ranker cold-start items.
_WITHHELD_ITEM_FRACTION = 0.06
# The lists of this fraction of the users validate the ranker's network.
_VALIDATION_USER_FRACTION = 0.1
# A list for one next basket tells less than a list for all of a user's later events, so more are needed.
_NEXT_BASKET_LISTS_MULTIPLIER = 8
# These bound the memory of the lists, and the time that it takes to score every item for each list.
_MAX_TOTAL_CANDIDATES = 800_000
_MIN_CANDIDATES_PER_LIST = 48
_MAX_TOTAL_SCORES = 4 * 10**9


class HeldOutLists(NamedTuple):
    lists: TrainingLists  # there is at least one
    recall: float  # the fraction of the targets, weighted by their gains, that are among the candidates
    taste_start: TasteStart  # a cut's PureSVD vectors, as a warm start for the SVD of all events


def held_out_lists(
    data: TrainingData,
    timeline: Timeline,
    cut: Cut,
    sources: Sequence[TrainedSource],
    prior: Tensor,
    settings: HybridSettings,
) -> Generator[Stage, None, HeldOutLists | None]:
    """Return the lists that the ranker learns from for users with a history, or None if events are too few.

    `timeline` holds the events of `data` in the order of time, and `prior` the (1, n_features) prior weights.
    On the way, this yields the stages that train the `sources` on each cut's kept events. A sequence model is
    trained only once, on the events that every cut keeps.
    """
    n_users, n_items = timeline.shape
    n_lists = settings.held_out_users * (_NEXT_BASKET_LISTS_MULTIPLIER if cut == "last" else 1)
    n_lists = min(n_lists, _MAX_TOTAL_SCORES // n_items)
    # `settings.held_out` is the fraction of events to hold out. Of two cuts by time, the later comes first.
    holdouts = user_cuts(timeline, cut, settings.held_out, n_lists)
    folds = [
        _RankerFold.of(timeline, holdout, math.ceil(n_lists / len(holdouts)), settings)
        for holdout in holdouts
    ]
    folds = [fold for fold in folds if _is_enough(fold.users, fold.targets.n_entries)]
    if not folds:
        return None
    n_queries = sum(len(fold.users) for fold in folds)
    n_per_list = min(N_CANDIDATES, max(_MIN_CANDIDATES_PER_LIST, _MAX_TOTAL_CANDIDATES // n_queries))
    is_validation_user = random.uniform_like(prior.new_empty(n_users)) < _VALIDATION_USER_FRACTION
    always_kept = torch.stack([fold.holdout.kept for fold in folds]).all(0)
    for source in sources:
        if source.reads_sequences:
            yield from source.stages(without_events(data, timeline, always_kept), "once")

    # Under cuts by time, the later cut keeps every event that the earlier one keeps. The earlier one thus
    # goes first, and its singular vectors can start the later one's without leaking a held-out event. That
    # does not hold if items have content, since each cut then withholds different items.
    items_have_content = bool(timeline.sizes.content)
    may_start_warm = cut == "temporal" and not items_have_content
    parts: list[TrainingLists] = []
    svd_start = None
    for number, fold in reversed(list(enumerate(folds, 1))):
        for source in sources:
            if not source.reads_sequences:
                yield from source.stages(without_events(data, timeline, fold.holdout.kept), f"cut{number}")
        is_for_validation = is_validation_user[fold.users]
        if cut == "temporal":
            # A network can memorize one period's fashion, so only the later cut can validate it.
            is_for_validation.fill_(number == 1)
        signals = Signals(timeline.sizes).to(timeline.device)
        shown = timeline[fold.holdout.kept & fold.is_shown]
        signals.fit(shown, data.content, settings, svd_start if may_start_warm else None)
        del shown
        queries = fold.queries(is_for_validation, signals, sources, cut)
        parts.insert(0, queries.lists(prior, settings.shrinkage, n_per_list))
        svd_start = TasteStart(signals.taste)
        del signals, queries
    lists = TrainingLists.joined(parts)
    if not lists or not svd_start:
        return None
    total_gain = sum(float(fold.targets.values.sum()) for fold in folds)
    return HeldOutLists(lists, float(lists.targets.sum()) / total_gain, svd_start)


def _is_enough(users: Tensor, n_targets: int) -> bool:
    return n_targets >= _MIN_TARGETS and len(users.unique()) >= _MIN_USERS


@dataclass(frozen=True)
class _RankerFold:
    """One cut, with its queries in a random order."""

    holdout: Holdout
    is_shown: Tensor  # (n_events,): false for the events of items that are made to look new
    users: Tensor  # (n_queries,)
    events: Histories  # each query's history
    targets: SparseRows  # (n_queries, n_items): the gain of each item to predict

    @classmethod
    def of(
        cls, timeline: Timeline, holdout: Holdout, max_queries: int, settings: HybridSettings
    ) -> "_RankerFold":
        # Alone, the ranker predicts the well-rated interactions. If a rating model's log P(liked) is added to
        # its scores, with the weight `settings.liking`, it predicts them all. That model cannot be a feature,
        # because it has seen the held-out rows.
        to_predict = holdout.held if settings.liking else holdout.held & timeline.is_relevant()
        withheld_fraction = _WITHHELD_ITEM_FRACTION if timeline.sizes.content else 0
        draws = random.uniform_like(timeline.values.new_empty(timeline.shape[1]))
        is_shown = (draws >= withheld_fraction)[timeline.items]
        queries = held_out_queries(timeline, replace(holdout, held=to_predict), is_shown, max_queries)
        return cls(holdout, is_shown, *queries)

    def queries(
        self, is_for_validation: Tensor, signals: Signals, sources: Sequence[TrainedSource], cut: Cut
    ) -> HeldOutQueries:
        """Join the queries to the `signals` and `sources` that were fitted to this cut's kept events."""
        sizes = signals.sizes
        pairs = merged_pairs(self.events, sizes)[0]  # each history, with one entry for each item
        is_known_user = torch.ones_like(self.users, dtype=torch.bool)
        has_content = torch.zeros_like(signals.is_new)
        for similarity in signals.content.values():
            has_content |= similarity.matrix.degrees() > 0
        return HeldOutQueries(
            query=Query(self.users, is_known_user, replace(pairs, with_repeats=self.events)),
            lengths=pairs.degrees(),
            targets=self.targets,
            is_for_validation=is_for_validation,
            # Unless repeats are predicted, a list bans the items that its user already has. `of_targets`
            # keeps the kinds of event that the model predicts, such as purchases but not views.
            banned=None if sizes.repeats else self.events.of_targets(sizes.kinds),
            # With `by_prefix`, a history holds all events before its basket, even held-out ones.
            features_of=lambda query: all_features(signals, sources, query, cut, self.holdout.by_prefix)[0],
            # Of the items with no events, only those with content can be candidates.
            new_items=(signals.is_new & has_content).nonzero()[:, 0],
            unknown_items=(signals.is_new & ~has_content).nonzero()[:, 0],
        )


def newcomer_regression(timeline: Timeline, prior: Tensor, settings: HybridSettings) -> ListRegression | None:
    """Return the problem of fitting the weights for users with no history, or None if events are too few.

    Such users all get the same list, so each cut gives one list, in which all their targets add up. `prior`
    is the (1, n_item_signals) prior weights.
    """
    parts = []
    is_relevant = timeline.is_relevant()
    for holdout in newcomer_cuts(timeline, settings.held_out):
        kept = timeline[holdout.kept]
        held = timeline[holdout.held & is_relevant].pairs()  # one event for each user and item
        if not _is_enough(held.users, min(len(kept), len(held))):
            continue
        signals = item_signals(kept, kept.pairs())
        is_unknown = torch.bincount(kept.items, minlength=kept.shape[1]) == 0
        scores = (prior @ signals).masked_fill_(is_unknown, -torch.inf)
        best, items = largest(scores, N_CANDIDATES)
        item_gains = torch.zeros_like(signals[0]).index_add_(0, held.items, target_gains(held.users))
        history_lengths = items.new_zeros(1)
        parts.append(
            TrainingLists(
                features=signals.T[items],
                targets=item_gains[items] * best.isfinite(),
                offsets=offsets_for(best),  # added to the logits, to mask the items that score -inf
                lengths=history_lengths,
                is_for_validation=torch.zeros_like(history_lengths, dtype=torch.bool),
            )
        )
    if not parts:
        return None
    # The cuts overlap and so count many events more than once. The penalty grows to match.
    return TrainingLists.joined(parts).regression(prior, settings.shrinkage * len(parts))
