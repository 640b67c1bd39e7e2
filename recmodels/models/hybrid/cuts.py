"""Which training rows are held out to learn the weights from: those that stand for the future."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.data.indexed import Cut
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops import random

Masks = tuple[Tensor, Tensor]  # of the rows that are kept, and of those to predict from them


def user_cuts(timeline: Timeline, cut: Cut, share: float, n_users: int) -> list[Masks]:
    """The latest rows of all; or, for a sample of `n_users`, their last rows or a share at random.

    A cut by time is made twice, since one moment's fashion, or one row a user, is thin evidence.
    """
    if cut == "temporal":
        return [(~held, held) for held in (_latest(timeline, share / 2), _latest(timeline, share))]
    lengths = torch.bincount(timeline.users, minlength=timeline.shape[0])
    sampled = torch.zeros_like(lengths, dtype=torch.bool).index_fill_(0, sample(lengths > 1, n_users), True)
    sampled = sampled[timeline.users]
    if cut != "random":
        places = timeline.users.argsort(stable=True).argsort()  # with each user's rows side by side
        steps_back = lengths.cumsum(0)[timeline.users] - 1 - places
        if cut == "user_temporal":
            held = sampled & (steps_back < (lengths * share).long().clamp(min=1)[timeline.users])
            return [(~held, held)]
        return [(~sampled | (steps_back > step), sampled & (steps_back == step)) for step in (0, 1)]
    held = sampled & (random.uniform_like(timeline.values) < share)
    return [(~held, held)]


def newcomer_cuts(timeline: Timeline, share: float) -> Iterator[Masks]:
    """Three cuts by time, or of whole users if there are no times. It predicts users who keep no row."""
    n_users = timeline.shape[0]
    for part in share / 2, share, share * 1.5:
        if timeline.dated:
            kept = ~_latest(timeline, part)
        else:
            kept = (random.uniform_like(timeline.values.new_empty(n_users)) >= part)[timeline.users]
        yield kept, (torch.bincount(timeline.users[kept], minlength=n_users) == 0)[timeline.users]


def sample(eligible: Tensor, count: int) -> Tensor:
    """Up to `count` of the places where the mask is true, in random order."""
    places = eligible.nonzero()[:, 0]
    return places[random.permutation(len(places), places.device)[:count]]


def _latest(timeline: Timeline, share: float) -> Tensor:
    return torch.arange(len(timeline), device=timeline.device) >= round(len(timeline) * (1 - share))
