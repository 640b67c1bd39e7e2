"""Which training rows are held out to learn the weights from: those that stand for the future."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.data.holdout import latest_of_all, latest_of_each_user
from recmodels.data.indexed import Cut
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops import random

Masks = tuple[Tensor, Tensor]  # of the rows that are kept, and of those to predict from them


def user_cuts(timeline: Timeline, cut: Cut, share: float, n_users: int) -> list[Masks]:
    """The latest rows of all; or, for a sample of `n_users`, their last rows or a share at random.

    A cut by time is made twice, since one moment's fashion, or one basket a user, is thin evidence.
    """
    users, moments = timeline.users, timeline.moments
    if cut == "temporal":
        return [(~held, held) for held in (latest_of_all(moments, part) for part in (share / 2, share))]
    if cut != "random":
        held = latest_of_each_user(users, moments, share if cut == "user_temporal" else 0)
        held &= _of_sampled_users(
            timeline, torch.bincount(users[held], minlength=timeline.shape[0]) > 0, n_users
        )
        if cut == "user_temporal":
            return [(~held, held)]
        before = torch.zeros_like(held)
        before[~held] = latest_of_each_user(users[~held], moments[~held], 0)
        before &= (torch.bincount(users[held], minlength=timeline.shape[0]) > 0)[users]
        return [(~held, held), (~held & ~before, before)]
    sampled = _of_sampled_users(timeline, torch.bincount(users, minlength=timeline.shape[0]) > 1, n_users)
    held = sampled & (random.uniform_like(timeline.values) < share)
    return [(~held, held)]


def newcomer_cuts(timeline: Timeline, share: float) -> Iterator[Masks]:
    """Three cuts by time, or of whole users if there are no times. It predicts users who keep no row."""
    n_users = timeline.shape[0]
    for part in share / 2, share, share * 1.5:
        if timeline.dated:
            kept = ~latest_of_all(timeline.moments, part)
        else:
            kept = (random.uniform_like(timeline.values.new_empty(n_users)) >= part)[timeline.users]
        yield kept, (torch.bincount(timeline.users[kept], minlength=n_users) == 0)[timeline.users]


def sample(eligible: Tensor, count: int) -> Tensor:
    """Up to `count` of the places where the mask is true, in random order."""
    places = eligible.nonzero()[:, 0]
    return places[random.permutation(len(places), places.device)[:count]]


def _of_sampled_users(timeline: Timeline, eligible: Tensor, count: int) -> Tensor:
    """A mask of the rows of up to `count` of the eligible users."""
    return torch.zeros_like(eligible).index_fill_(0, sample(eligible, count), True)[timeline.users]
