"""Chooses the training events that are held out for the ranker to learn from.

The ranker's features are the scores of cheap collaborative and content models. It learns from lists, each of
which has the candidate items for one query: a history, with the held-out items that are its targets.

A cut divides the training events into those that the features are fitted to and those that they must then
predict. Its kind, a `Cut`, imitates the split that the model is meant for: "temporal" holds out the latest
events of the log, "user_temporal" each user's latest, "last" each user's last baskets, and "random" any.
A moment is an event's time, and a basket is a user's events of one moment. Where events have kinds, such as
view and buy, only those of the target kinds are ever predicted.

A `Timeline` is the training events, sorted by moment. Its `shape` is (n_users, n_items), and its `sizes` are
facts about the data, such as whether it has times.
"""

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

# This many of a user's last baskets are each predicted from all that came before. The number was chosen
# empirically: more give more lists for each user, but take more events from the features.
_N_LAST_BASKETS = 4
# If the mean history is shorter than this, the part held out (by default a fifth) is in effect one basket.
_MIN_LONG_HISTORY = 10
_NDCG_CUTOFF = 10
_NO_CUT = -1
_AFTER_ALL_MOMENTS = -UNDATED  # An event that has no time is dated before all others.


@dataclass(frozen=True)
class Holdout:
    """One cut of a timeline, as two (n_events,) masks. An event may be in neither."""

    kept: Tensor  # the events that the features are fitted to
    held: Tensor  # the events to predict
    # Whether each held basket is predicted from all the user's earlier events, and not only the kept ones.
    by_prefix: bool = False


def ranker_cut(timeline: Timeline, cut: Cut) -> Cut:
    """Return the kind of cut to learn the ranker on, for a model that will be tested by this `cut`."""
    if not timeline.sizes.has_times:
        return "random"
    has_short_histories = len(timeline) < _MIN_LONG_HISTORY * timeline.shape[0]
    return "last" if cut == "user_temporal" and has_short_histories else cut


def user_cuts(timeline: Timeline, cut: Cut, fraction: float, n_lists: int) -> list[Holdout]:
    """Return up to two cuts, each of which holds out at most about `fraction` of the events.

    A "temporal" cut is made at two times, the later one first, since what is popular in one period may not be
    typical. The other kinds take events only from a sample of users that is large enough for `n_lists` lists.
    """
    users = timeline.users
    moments = timeline.moments
    is_target = timeline.is_target()
    if cut == "last":
        return _last_baskets(timeline, fraction, n_lists)
    if cut == "random":
        return [_at_random(timeline, fraction, n_lists)]
    # Each of these masks is over the target events alone.
    if cut == "temporal":
        late_masks = [latest_of_all(moments[is_target], late) for late in (fraction / 2, fraction)]
    else:
        held = latest_of_each_user(users[is_target], moments[is_target], fraction)
        is_eligible = torch.bincount(users[is_target][held], minlength=timeline.shape[0]) > 0
        late_masks = [held & _sample_mask(is_eligible, n_lists)[users[is_target]]]
    cuts = []
    for is_late in late_masks:
        held = torch.zeros_like(is_target).masked_scatter_(is_target, is_late)
        # No event of any kind is kept from the first held one on: in the whole log, or in its user's history.
        groups = torch.zeros_like(users) if cut == "temporal" else users
        cuts.append(Holdout(moments < _first_held_moments(timeline, held, groups), held))
    return cuts


def _last_baskets(timeline: Timeline, fraction: float, n_lists: int) -> list[Holdout]:
    """Cut off the last baskets of two disjoint samples of users.

    Each cut takes half the `fraction`, so that the features lose little in either. A user who has at most
    `_N_LAST_BASKETS` baskets is held out whole, and so stands for a new visitor.
    """
    positions = timeline.positions_by_user()  # Row u's values are the indices of u's events, oldest first.
    users = positions.entry_rows()
    order = positions.values.long()
    starts_basket = run_starts(users, timeline.moments[order])
    is_target = timeline.is_target()[order]
    baskets = starts_basket.cumsum(0) - 1
    # Only baskets that have a target event are counted. `n_left` is their number from an event's own basket
    # to its user's last.
    has_target = torch.bincount(baskets[is_target], minlength=int(baskets[-1]) + 1) > 0
    n_baskets = torch.bincount(users[starts_basket][has_target], minlength=timeline.shape[0])
    n_left = n_baskets.cumsum(0)[users] - has_target.cumsum(0)[baskets] + has_target[baskets]
    is_late = torch.empty_like(starts_basket).scatter_(0, order, n_left <= _N_LAST_BASKETS)

    # Users join in a random order, until there are enough lists or both cuts are full.
    has_several_baskets = torch.bincount(users[starts_basket], minlength=len(n_baskets)) > 1
    joining = _sample((n_baskets > 0) & has_several_baskets)
    n_held_so_far = torch.bincount(timeline.users[is_late], minlength=len(n_baskets))[joining].cumsum(0)
    n_lists_so_far = n_baskets[joining].clamp(max=_N_LAST_BASKETS).cumsum(0)
    events_per_cut = fraction / 2 * len(timeline)
    cut_of_user = torch.full_like(n_baskets, _NO_CUT)
    cut_indices = (n_held_so_far / events_per_cut).long()
    cut_of_user[joining] = cut_indices.masked_fill(n_lists_so_far > n_lists, _NO_CUT)
    masks = (is_late & (cut_of_user == index)[timeline.users] for index in range(2))
    return [Holdout(~mask, mask & timeline.is_target(), by_prefix=True) for mask in masks if mask.any()]


def _at_random(timeline: Timeline, fraction: float, n_users: int) -> Holdout:
    """Hold out a random `fraction` of the target events of up to `n_users` users.

    The target events of one user and item are held together, unless the model also predicts items that a
    user already has (`repeats`).
    """
    pairs = timeline.pair_indices()
    is_target = timeline.is_target()
    draws = random.uniform_like(timeline.values)
    held = is_target & ((draws if timeline.sizes.repeats else draws[pairs]) < fraction)
    is_eligible = torch.bincount(timeline.users, minlength=timeline.shape[0]) > 1
    is_eligible &= torch.bincount(timeline.users[held], minlength=timeline.shape[0]) > 0
    held &= _sample_mask(is_eligible, n_users)[timeline.users]
    kept = ~held
    if timeline.sizes.has_times and timeline.kinds is not None:
        # A later event of another kind on the same item would give the held event away.
        kept &= is_target | (timeline.moments < _first_held_moments(timeline, held, pairs))
    return Holdout(kept, held)


def _first_held_moments(timeline: Timeline, held: Tensor, groups: Tensor) -> Tensor:
    """Return, for each event, the moment of the first held event in its group, or a moment after all."""
    firsts = timeline.moments.new_full((int(groups.max()) + 1,), _AFTER_ALL_MOMENTS)
    return firsts.scatter_reduce_(0, groups[held].long(), timeline.moments[held], "amin")[groups]


def newcomer_cuts(timeline: Timeline, fraction: float) -> Iterator[Holdout]:
    """Yield three cuts, whose held events are those of the users who keep none.

    The cuts are by time, or without times they take whole users at random.
    """
    n_users = timeline.shape[0]
    for held_fraction in fraction / 2, fraction, fraction * 1.5:
        if timeline.sizes.has_times:
            kept = ~latest_of_all(timeline.moments, held_fraction)
        else:
            draws = random.uniform_like(timeline.values.new_empty(n_users))
            kept = (draws >= held_fraction)[timeline.users]
        is_newcomer = torch.bincount(timeline.users[kept], minlength=n_users) == 0
        yield Holdout(kept, is_newcomer[timeline.users])


def held_out_queries(
    timeline: Timeline, holdout: Holdout, is_shown: Tensor, max_queries: int
) -> tuple[Tensor, Histories, SparseRows]:
    """Turn a cut into queries: one for each user with held events, or by prefix one for each held basket.

    Histories hold only the events that the (n_events,) mask `is_shown` allows. Queries with an empty history
    are left out, and the others come in a random order.

    Returns:
        The (n_queries,) users, their histories of events, and the (n_queries, n_items) gains of the targets.
    """
    n_events = len(timeline)
    n_items = timeline.shape[1]
    shown = timeline[is_shown if holdout.by_prefix else is_shown & holdout.kept]
    positions = shown.positions_by_user()
    held = timeline[holdout.held]
    if holdout.by_prefix:
        # A basket's key is its user and its moment. The moment's rank stands for it, so that both fit int64.
        held_ranks = torch.searchsorted(timeline.moments, held.moments)
        keys, query_of_event = (held.users.long() * n_events + held_ranks).unique(return_inverse=True)
        users = keys // n_events
        # Each history ends just before its basket.
        shown_ranks = torch.searchsorted(timeline.moments, shown.moments)[positions.values]
        stops = torch.searchsorted(positions.entry_rows() * n_events + shown_ranks, keys)
        lengths = stops - positions.offsets[users]
    else:
        users, query_of_event = held.users.long().unique(return_inverse=True)
        lengths = positions.degrees()[users]
    cells = (query_of_event * n_items + held.items).unique()
    queries, items = cells // n_items, cells % n_items
    targets = SparseRows.from_pairs(queries, items, target_gains(queries), (len(users), n_items))
    chosen = _sample(lengths > 0, max_queries)
    rows = positions[users[chosen]]
    # This is each event's position in its row. `at_entries` repeats a row's value for each of its entries.
    steps = torch.arange(rows.n_entries, device=rows.device) - rows.at_entries(rows.offsets[:-1])
    histories = shown.histories(rows.where(steps < rows.at_entries(lengths[chosen])))
    return users[chosen], histories, targets[chosen]


def target_gains(list_of_target: Tensor) -> Tensor:
    """Return each target's weight in the loss: what it adds to its list's nDCG@10 if it is ranked first."""
    ranks = torch.arange(1, _NDCG_CUTOFF + 1, device=list_of_target.device)
    ideal_dcgs = (1 / (ranks + 1).log2()).cumsum(0)
    n_targets = torch.bincount(list_of_target)[list_of_target]
    return 1 / ideal_dcgs[n_targets.clamp(max=_NDCG_CUTOFF) - 1]


def _sample(is_eligible: Tensor, count: int | None = None) -> Tensor:
    """Return up to `count` of the indices at which the mask is true, in a random order."""
    indices = is_eligible.nonzero()[:, 0]
    return indices[random.permutation(len(indices), indices.device)[:count]]


def _sample_mask(is_eligible: Tensor, count: int) -> Tensor:
    return torch.zeros_like(is_eligible).index_fill_(0, _sample(is_eligible, count), True)
