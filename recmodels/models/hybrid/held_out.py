"""The regressions that give the weights: held-out rows, predicted from signals that never saw them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.data.indexed import Cut
from recmodels.models.hybrid.cuts import newcomer_cuts, sample, user_cuts
from recmodels.models.hybrid.item_signals import item_signals
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.softmax import ListRegression
from recmodels.models.hybrid.timeline import Timeline
from recmodels.models.hybrid.weights import Weights
from recmodels.ops.sparse import SparseRows
from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import largest

_MIN_TARGETS = 50  # in a cut; fewer would barely move the fixed weights
_MIN_USERS = 20  # likewise; weights that are fitted to a few users' many rows suit only those users
_CANDIDATES = 200  # in a list
_PILOT_LISTS, _PILOT_STEPS = 500, 3
_SLOPE_SHRINKAGE = 10  # times that of the weights themselves


class _Lists(NamedTuple):
    """As in `ListRegression`."""

    signals: Tensor
    targets: Tensor
    padding: Tensor
    lengths: Tensor  # of the histories

    def regression(
        self, prior: Tensor, penalty: Tensor | float, context: Tensor | None = None
    ) -> ListRegression:
        context = prior.new_ones(len(self.targets), 1) if context is None else context
        targets = self.targets.masked_fill(self.padding, 0)
        return ListRegression(
            self.signals, context, targets, self.padding, prior, penalty * torch.ones_like(prior)
        )


def user_regression(
    timeline: Timeline, cut: Cut, weights: Weights, settings: HybridSettings
) -> ListRegression | None:
    """For `weights.of_users`, which is its prior; None if rows are too few. Sets `weights.log_lengths`."""
    cuts = user_cuts(timeline, cut, settings.held_out, settings.held_out_users)
    prior, parts = weights.of_users.clone(), []
    for kept, held in cuts:
        # A rating model has seen the held-out rows, so it takes no part here: liking is left to it whole.
        held = held if settings.liking else held & timeline.relevant
        held = held & (torch.bincount(timeline.users[kept], minlength=timeline.shape[0]) > 0)[timeline.users]
        if _is_enough(timeline.users[held]):
            n_lists = math.ceil(settings.held_out_users / len(cuts))
            parts.append(_user_lists(timeline[kept], timeline[held], n_lists, prior[:1], settings))
    if not parts:
        return None
    lists = _joined(parts)
    logs = lists.lengths.log()
    weights.log_lengths.copy_(torch.stack([logs.min(), logs.mean(), logs.max()]))
    penalty = settings.shrinkage * prior.new_tensor([[1], [_SLOPE_SHRINKAGE]])
    return lists.regression(prior, penalty, weights.context(lists.lengths))


def _user_lists(
    kept: Timeline, held: Timeline, n_lists: int, prior: Tensor, settings: HybridSettings
) -> _Lists:
    signals, unknown = Signals(kept.shape[1], kept.dated, kept.graded).to(kept.device), _unknown_items(kept)
    signals.fit(kept, settings)
    targets = SparseRows.from_pairs(held.users, held.items, _gains(held), held.shape)
    histories, users = kept.histories(), sample(targets.degrees() > 0, n_lists)

    def of_tile(users: Tensor, rivals: list[Tensor]) -> _Lists:
        own = histories[users]
        of_histories = signals(own)
        of_users, of_items = torch.cat(rivals).split([len(of_histories), len(signals.of_items)], dim=1)
        scores = list(torch.tensordot(of_users, of_histories, 1).add_((of_items @ signals.of_items)[:, None]))
        items, padding = _shortlist(scores, own.matrix.flags().dense().bool() | unknown)
        values = [of_histories.gather(2, items.expand(len(of_histories), -1, -1)), signals.of_items[:, items]]
        found = torch.cat(values).permute(1, 2, 0).contiguous()
        return _Lists(found, targets[users].dense().gather(1, items), padding, own.matrix.degrees())

    def lists(users: Tensor, *rivals: Tensor) -> _Lists:
        parts = tiles(len(users), signals.bytes_per_user, users.device)
        return _joined(map_tiles(lambda tile: of_tile(users[tile], [*rivals]), parts, users.device))

    if kept.shape[1] <= _CANDIDATES:
        return lists(users, prior)
    # Weights that are fitted to one shortlist may favour items outside it. A pilot fit brings those in.
    pilot, regression = prior, lists(users[:_PILOT_LISTS], prior).regression(prior, settings.shrinkage)
    for _ in range(_PILOT_STEPS):
        pilot = regression.improved(pilot)[0]
    return lists(users, prior, pilot)


def newcomer_regression(timeline: Timeline, prior: Tensor, settings: HybridSettings) -> ListRegression | None:
    """For `Weights.of_newcomers`; None if rows are too few."""
    parts = []
    for kept_mask, held_mask in newcomer_cuts(timeline, settings.held_out):
        kept, held = timeline[kept_mask], timeline[held_mask & timeline.relevant]
        if len(kept) >= _MIN_TARGETS and _is_enough(held.users):
            signals = item_signals(kept)
            items, padding = _shortlist([prior @ signals], _unknown_items(kept)[None])
            # All newcomers get one list, so their targets add up.
            targets = torch.zeros_like(signals[0]).index_add_(0, held.items, _gains(held))
            parts.append(_Lists(signals.T[items], targets[items], padding, items.new_zeros(1)))
    # The cuts count many rows more than once, and so the penalty too.
    return _joined(parts).regression(prior, settings.shrinkage * len(parts)) if parts else None


def _is_enough(users_of_targets: Tensor) -> bool:
    return len(users_of_targets) >= _MIN_TARGETS and len(users_of_targets.unique()) >= _MIN_USERS


def _gains(held: Timeline) -> Tensor:
    """What each row adds to its user's nDCG@10 when it heads their list."""
    ideal = (1 / torch.arange(2, 12, device=held.device).log2()).cumsum(0)
    return 1 / ideal[torch.bincount(held.users)[held.users].clamp(max=len(ideal)) - 1]


def _unknown_items(kept: Timeline) -> Tensor:
    """Those with no row. A served model has none, so they are no candidates."""
    return torch.bincount(kept.items, minlength=kept.shape[1]) == 0


def _shortlist(rivals: list[Tensor], taken: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best items by each of the rival scores in turn, and which of them only fill the row.

    Items that are `taken` are left out. Overwrites its arguments.
    """
    items, padding = [], []
    for scores in rivals:
        count = min(_CANDIDATES // len(rivals), scores.shape[1])
        best, found = largest(scores.masked_fill_(taken, -torch.inf), count, in_order=False)
        taken.scatter_(1, found, True)
        items.append(found)
        padding.append(best.isneginf())
    return torch.cat(items, dim=1), torch.cat(padding, dim=1)


def _joined(parts: list[_Lists]) -> _Lists:
    return _Lists(*(torch.cat(column) for column in zip(*parts, strict=True)))
