"""The latest events, of all or of each user. A basket, the events of one user at one moment, stays whole."""

import math

import torch
from torch import Tensor

from recmodels.data.events import lexical_order, run_starts
from recmodels.ops.top_k import kth_largest


def count_of(total: int, fraction: float) -> int:
    return math.floor(total * fraction + 1e-9)


def latest_of_all(moments: Tensor, fraction: float) -> Tensor:
    """A mask of about `fraction` of the events. It is empty if they all have one moment.

    Events of equal moments go to the side that leaves the fraction nearer to the one asked for.
    """
    nothing = torch.zeros_like(moments, dtype=torch.bool)
    if not (count := count_of(len(moments), fraction)):
        return nothing
    cut = kth_largest(moments, count)
    choices = [is_late for is_late in (moments >= cut, moments > cut) if is_late.any() and not is_late.all()]
    return min(choices, key=lambda is_late: abs(int(is_late.sum()) - count), default=nothing)


def latest_of_each_user(users: Tensor, moments: Tensor, fraction: float) -> Tensor:
    """A mask of about `fraction` of each user's events: always their last basket, and never their first."""
    order = lexical_order(users, moments)
    owners = users[order]
    starts = run_starts(owners, moments[order]).nonzero()[:, 0]
    stops = torch.cat([starts[1:], starts.new_tensor([len(users)])])
    lengths = torch.bincount(users)

    # One entry for each basket.
    owners = owners[starts]
    sizes = stops - starts
    n_later = lengths.cumsum(0)[owners] - stops
    wanted = (lengths.double() * fraction + 1e-9).long()[owners]
    is_held = (n_later == 0) | (2 * n_later + sizes <= 2 * wanted)
    is_held &= ~run_starts(owners)
    return torch.empty_like(users, dtype=torch.bool).scatter_(0, order, is_held.repeat_interleave(sizes))
