"""The regressions that give the weights: held-out rows, predicted from features that never saw them."""

import math
from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from recmodels.data.indexed import TrainingData
from recmodels.models.base import Stage
from recmodels.models.hybrid.cuts import newcomer_cuts, sample, user_cuts
from recmodels.models.hybrid.item_signals import item_signals
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.sources import TrainedSource, without_pairs
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops.sparse import SparseRows
from recmodels.ranking.candidates import TrainingLists, shortlist, training_lists
from recmodels.ranking.features import Features
from recmodels.ranking.query import Query
from recmodels.ranking.ranker import LinearRanker
from recmodels.ranking.softmax import ListRegression

_MIN_TARGETS = 50  # in a cut; fewer would barely move the fixed weights
_MIN_USERS = 20  # likewise; weights that are fitted to a few users' many rows suit only those users
_SLOPE_SHRINKAGE = 10  # times that of the weights themselves


def user_regression(
    data: TrainingData,
    timeline: Timeline,
    sources: Sequence[TrainedSource],
    ranker: LinearRanker,
    settings: HybridSettings,
) -> Generator[Stage, None, ListRegression | None]:
    """For `ranker.of_users`, which is its prior; None if rows are too few. Sets `ranker.log_lengths`.

    On the way, it yields the stages that train the `sources` without the rows of each cut.
    """
    cuts = user_cuts(timeline, data.cut, settings.held_out, settings.held_out_users)
    prior = ranker.of_users.clone()
    parts = []
    for number, (kept, held) in enumerate(cuts, 1):
        # A rating model has seen the held-out rows, so it takes no part here: liking is left to it whole.
        held = held if settings.liking else held & timeline.relevant
        held = held & (torch.bincount(timeline.users[kept], minlength=timeline.shape[0]) > 0)[timeline.users]
        if not _is_enough(timeline.users[held]):
            continue
        for source in sources:
            shown = without_pairs(data, timeline.users[~kept], timeline.items[~kept])
            yield from source.stages(shown, f"cut{number}")
        n_lists = math.ceil(settings.held_out_users / len(cuts))
        parts.append(_user_lists(timeline[kept], timeline[held], sources, n_lists, prior[:1], settings))
    if not parts:
        return None
    lists = TrainingLists.joined(parts)
    logs = lists.lengths.log()
    ranker.log_lengths.copy_(torch.stack([logs.min(), logs.mean(), logs.max()]))
    penalty = settings.shrinkage * prior.new_tensor([[1], [_SLOPE_SHRINKAGE]])
    return lists.regression(prior, penalty, ranker.context(lists.lengths))


def _user_lists(
    kept: Timeline,
    held: Timeline,
    sources: Sequence[TrainedSource],
    n_lists: int,
    prior: Tensor,
    settings: HybridSettings,
) -> TrainingLists:
    signals = Signals(kept.shape[1], kept.dated, kept.graded).to(kept.device)
    signals.fit(kept, settings)
    targets = SparseRows.from_pairs(held.users, held.items, _gains(held), held.shape)
    users = sample(targets.degrees() > 0, n_lists)
    query = Query(users, torch.ones_like(users, dtype=torch.bool), kept.histories()[users])
    features: list[Features] = [signals, *sources, signals.for_everyone()]
    return training_lists(features, query, targets[users], _unknown_items(kept), prior, settings.shrinkage)


def newcomer_regression(timeline: Timeline, prior: Tensor, settings: HybridSettings) -> ListRegression | None:
    """For `LinearRanker.of_newcomers`; None if rows are too few."""
    parts = []
    for kept_mask, held_mask in newcomer_cuts(timeline, settings.held_out):
        kept, held = timeline[kept_mask], timeline[held_mask & timeline.relevant]
        if len(kept) >= _MIN_TARGETS and _is_enough(held.users):
            signals = item_signals(kept)
            items, padding = shortlist([prior @ signals], _unknown_items(kept)[None])
            # All newcomers get one list, so their targets add up.
            targets = torch.zeros_like(signals[0]).index_add_(0, held.items, _gains(held))
            parts.append(TrainingLists(signals.T[items], targets[items], padding, items.new_zeros(1)))
    # The cuts count many rows more than once, and so the penalty too.
    return TrainingLists.joined(parts).regression(prior, settings.shrinkage * len(parts)) if parts else None


def _is_enough(users_of_targets: Tensor) -> bool:
    return len(users_of_targets) >= _MIN_TARGETS and len(users_of_targets.unique()) >= _MIN_USERS


def _gains(held: Timeline) -> Tensor:
    """What each row adds to its user's nDCG@10 when it heads their list."""
    ideal = (1 / torch.arange(2, 12, device=held.device).log2()).cumsum(0)
    return 1 / ideal[torch.bincount(held.users)[held.users].clamp(max=len(ideal)) - 1]


def _unknown_items(kept: Timeline) -> Tensor:
    """Those with no row. A served model has none, so they are no candidates."""
    return torch.bincount(kept.items, minlength=kept.shape[1]) == 0
