"""Which training events are held out to learn the ranker from: those that stand for the future."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.data.events import UNDATED, run_starts
from recmodels.data.histories import Histories
from recmodels.data.holdout import latest_of_all, latest_of_each_user
from recmodels.data.indexed import Cut
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows

_LAST_BASKETS = 4  # of a user, that are each predicted from all before it
_SESSION_EVENTS = 10  # in a mean history; a fifth of fewer is in effect the next one


@dataclass(frozen=True)
class Holdout:
    """Masks of a timeline's events."""

    kept: Tensor  # for the signals
    held: Tensor  # to predict
    by_prefix: bool = False  # each held basket follows from all before it, and not only from what is kept


def learned_cut(timeline: Timeline, cut: Cut) -> Cut:
    """The cut that the ranker is learned for, when lists will be used as `cut` says."""
    if not timeline.sizes.has_times:
        return "random"
    is_short = len(timeline) < _SESSION_EVENTS * timeline.shape[0]
    return "last" if cut == "user_temporal" and is_short else cut


def user_cuts(timeline: Timeline, cut: Cut, fraction: float, n_lists: int) -> list[Holdout]:
    """The latest events of all; or for a sample of users, their latest events or a `fraction` at random.

    A cut by time is made twice, since one moment's fashion is thin evidence.
    """
    users, moments, is_target = timeline.users, timeline.moments, timeline.is_target()
    if cut == "last":
        return _last_baskets(timeline, fraction, n_lists)
    if cut == "random":
        return [_at_random(timeline, fraction, n_lists)]
    if cut == "temporal":
        late = [latest_of_all(moments[is_target], part) for part in (fraction / 2, fraction)]
    else:
        held = latest_of_each_user(users[is_target], moments[is_target], fraction)
        eligible = torch.bincount(users[is_target][held], minlength=timeline.shape[0]) > 0
        late = [held & _sampled(eligible, n_lists)[users[is_target]]]
    cuts = []
    for is_late in late:
        held = torch.zeros_like(is_target).masked_scatter_(is_target, is_late)
        owners = torch.zeros_like(users) if cut == "temporal" else users
        cuts.append(Holdout(moments < _first_held(timeline, held, owners), held))
    return cuts


def _last_baskets(timeline: Timeline, fraction: float, n_lists: int) -> list[Holdout]:
    """Two cuts of different users, each of half the `fraction`, so that the signals lose little in either.

    A session that has no more baskets is held out whole, and so stands for a stranger's.
    """
    positions = timeline.positions_by_user()
    owners, order = positions.entry_rows(), positions.values.long()
    is_start = run_starts(owners, timeline.moments[order])
    is_target = timeline.is_target()[order]
    baskets = is_start.cumsum(0) - 1
    has_target = torch.bincount(baskets[is_target], minlength=int(baskets[-1]) + 1) > 0
    n_baskets = torch.bincount(owners[is_start][has_target], minlength=timeline.shape[0])
    n_later = n_baskets.cumsum(0)[owners] - has_target.cumsum(0)[baskets] + has_target[baskets]
    is_late = torch.empty_like(is_start).scatter_(0, order, n_later <= _LAST_BASKETS)

    # Users join in a random order, until there are enough lists or the cuts are full.
    eligible = sample((n_baskets > 0) & (torch.bincount(owners[is_start], minlength=len(n_baskets)) > 1))
    n_held = torch.bincount(timeline.users[is_late], minlength=len(n_baskets))[eligible].cumsum(0)
    n_cases = n_baskets[eligible].clamp(max=_LAST_BASKETS).cumsum(0)
    numbers = torch.full_like(n_baskets, -1)
    numbers[eligible] = (n_held / (fraction / 2 * len(timeline))).long().masked_fill(n_cases > n_lists, -1)
    masks = (is_late & (numbers == number)[timeline.users] for number in range(2))
    return [Holdout(~mask, mask & timeline.is_target(), by_prefix=True) for mask in masks if mask.any()]


def _at_random(timeline: Timeline, fraction: float, n_users: int) -> Holdout:
    """A pair's target events go together, unless repeats are learned. So do other kinds that came later."""
    pairs, is_target = timeline.pair_numbers(), timeline.is_target()
    draws = random.uniform_like(timeline.values)
    held = is_target & ((draws if timeline.sizes.repeats else draws[pairs]) < fraction)
    is_eligible = torch.bincount(timeline.users, minlength=timeline.shape[0]) > 1
    is_eligible &= torch.bincount(timeline.users[held], minlength=timeline.shape[0]) > 0
    held &= _sampled(is_eligible, n_users)[timeline.users]
    kept = ~held
    if timeline.sizes.has_times and timeline.kinds is not None:
        kept &= is_target | (timeline.moments < _first_held(timeline, held, pairs))
    return Holdout(kept, held)


def _first_held(timeline: Timeline, held: Tensor, owners: Tensor) -> Tensor:
    """For each event, the moment of the first held event that has the same owner."""
    never = timeline.moments.new_full((int(owners.max()) + 1,), -UNDATED)
    return never.scatter_reduce_(0, owners[held].long(), timeline.moments[held], "amin")[owners]


def newcomer_cuts(timeline: Timeline, fraction: float) -> Iterator[Holdout]:
    """Three cuts by time, or of whole users if there are no times. It predicts users who keep no event."""
    n_users = timeline.shape[0]
    for part in fraction / 2, fraction, fraction * 1.5:
        if timeline.sizes.has_times:
            kept = ~latest_of_all(timeline.moments, part)
        else:
            kept = (random.uniform_like(timeline.values.new_empty(n_users)) >= part)[timeline.users]
        yield Holdout(kept, (torch.bincount(timeline.users[kept], minlength=n_users) == 0)[timeline.users])


def held_out_queries(
    timeline: Timeline, holdout: Holdout, is_shown: Tensor, count: int
) -> tuple[Tensor, Histories, SparseRows]:
    """Up to `count` queries, in random order: each one's user, its history of events, and its targets."""
    shown = timeline[is_shown if holdout.by_prefix else is_shown & holdout.kept]
    positions = shown.positions_by_user()
    held = timeline[holdout.held]
    if holdout.by_prefix:
        # A query for each held basket, whose history ends before it. Ranks stand for the moments in one key.
        ranks = torch.searchsorted(timeline.moments, held.moments)
        keys, case_of_target = (held.users.long() * len(timeline) + ranks).unique(return_inverse=True)
        users = keys // len(timeline)
        shown_ranks = torch.searchsorted(timeline.moments, shown.moments)[positions.values]
        stops = torch.searchsorted(positions.entry_rows() * len(timeline) + shown_ranks, keys)
        lengths = stops - positions.offsets[users]
    else:
        users, case_of_target = held.users.long().unique(return_inverse=True)
        lengths = positions.degrees()[users]
    cells = (case_of_target * timeline.shape[1] + held.items).unique()
    cases, items = cells // timeline.shape[1], cells % timeline.shape[1]
    targets = SparseRows.from_pairs(cases, items, gains(cases), (len(users), timeline.shape[1]))
    chosen = sample(lengths > 0, count)
    rows = positions[users[chosen]]
    places = torch.arange(rows.n_entries, device=rows.device) - rows.at_entries(rows.offsets[:-1])
    return (
        users[chosen],
        shown.histories(rows.where(places < rows.at_entries(lengths[chosen]))),
        targets[chosen],
    )


def gains(lists: Tensor) -> Tensor:
    """What each target adds to the nDCG@10 of its list when it heads it."""
    ideal = (1 / torch.arange(2, 12, device=lists.device).log2()).cumsum(0)
    return 1 / ideal[torch.bincount(lists)[lists].clamp(max=len(ideal)) - 1]


def sample(eligible: Tensor, count: int | None = None) -> Tensor:
    """Up to `count` of the places where the mask is true, in random order."""
    places = eligible.nonzero()[:, 0]
    return places[random.permutation(len(places), places.device)[:count]]


def _sampled(eligible: Tensor, count: int) -> Tensor:
    return torch.zeros_like(eligible).index_fill_(0, sample(eligible, count), True)
