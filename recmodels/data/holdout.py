"""Selects the latest events to hold out, either of all users together or of each user.

A basket, which is the events of one user at one time, is never divided.
"""

import math

import torch
from torch import Tensor

from recmodels.data.events import lexical_order, run_starts
from recmodels.ops.top_k import kth_largest

_ROUNDING_SLACK = 1e-9  # Without it, 0.29 * 100 would round down to 28.


def count_in_fraction(total: int, fraction: float) -> int:
    """Return `fraction` of `total`, rounded down."""
    return math.floor(total * fraction + _ROUNDING_SLACK)


def latest_of_all(moments: Tensor, fraction: float) -> Tensor:
    """Return an (n,) mask of about the latest `fraction` of the events whose times are the (n,) `moments`.

    The events at the boundary all go to the side that brings the fraction closer. Neither side may be left
    empty, so if all events have the same time, none is selected.
    """
    nothing = torch.zeros_like(moments, dtype=torch.bool)
    count = count_in_fraction(len(moments), fraction)
    if not count:
        return nothing
    boundary = kth_largest(moments, count)
    masks = [mask for mask in (moments >= boundary, moments > boundary) if mask.any() and not mask.all()]
    return min(masks, key=lambda mask: abs(int(mask.sum()) - count), default=nothing)


def latest_of_each_user(users: Tensor, moments: Tensor, fraction: float) -> Tensor:
    """Return an (n,) mask of about the latest `fraction` of each user's events.

    It never includes a user's first basket, and otherwise always includes their last.
    """
    order = lexical_order(users, moments)
    owners = users[order]
    starts = run_starts(owners, moments[order]).nonzero()[:, 0]
    stops = torch.cat([starts[1:], starts.new_tensor([len(users)])])
    user_counts = torch.bincount(users)

    # From here on, the tensors have one element for each basket.
    owners = owners[starts]
    sizes = stops - starts
    n_later = user_counts.cumsum(0)[owners] - stops
    n_wanted = (user_counts.double() * fraction + _ROUNDING_SLACK).long()[owners]
    # At least half of such a basket is among its user's latest `n_wanted` events.
    is_mostly_wanted = 2 * n_later + sizes <= 2 * n_wanted
    is_held = (n_later == 0) | is_mostly_wanted
    is_held &= ~run_starts(owners)
    return torch.empty_like(users, dtype=torch.bool).scatter_(0, order, is_held.repeat_interleave(sizes))
