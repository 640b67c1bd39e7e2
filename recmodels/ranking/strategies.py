"""How the scores of a group's members become the group's score."""

from typing import Literal

import torch
from torch import Tensor

from recmodels.ops.top_k import NONE, top_k

Strategy = Literal["average", "least_misery", "fair"]

FAVOURITES = 300  # of each member, from which a fair list is drawn
_HALF_RANK, _HEAD_START, _AVERSION = 22.0, 2.0, 7.0


class GroupScores:
    """Combines members' rows of scores into one row per group. Members may arrive a tile at a time."""

    def __init__(self, strategy: Strategy, n_groups: int, n_items: int, device: torch.device) -> None:
        self.averages = strategy != "least_misery"
        self._combined = torch.full((n_groups, n_items), 0.0 if self.averages else torch.inf, device=device)
        self._sizes = torch.zeros(n_groups, 1, device=device)
        self._of_others: GroupScores | None = None  # without the members who own each item

    def add(
        self, groups: Tensor, scores: Tensor, weights: Tensor | None = None, is_owned: Tensor | None = None
    ) -> None:
        """Take in one row of `scores` for each entry of `groups`. One that `is_owned` may only help."""
        weights = torch.ones_like(scores[:, :1]) if weights is None else weights[:, None]
        self._add(groups, scores, weights)
        if is_owned is not None:
            if self._of_others is None:
                strategy: Strategy = "average" if self.averages else "least_misery"
                self._of_others = GroupScores(strategy, len(self._sizes), scores.shape[1], scores.device)
                self._of_others._sizes = torch.zeros_like(self._combined)
            neutral = 0 if self.averages else torch.inf
            self._of_others._add(groups, scores.masked_fill(is_owned, neutral), weights * ~is_owned)

    def _add(self, groups: Tensor, scores: Tensor, weights: Tensor) -> None:
        self._sizes.index_add_(0, groups, weights)
        if self.averages:
            self._combined.index_add_(0, groups, scores * weights)
        else:
            self._combined.scatter_reduce_(0, groups[:, None].expand_as(scores), scores, "amin")

    def result(self) -> Tensor:
        of_all = self._combined / self._sizes if self.averages else self._combined
        if (others := self._of_others) is None:
            return of_all
        return of_all.maximum(others.result()).where(others._sizes > 0, of_all)


def fair_lists(
    average: Tensor, groups: Tensor, favourites: Tensor, weights: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Fill each group's list a place at a time, for whoever has had least so far. Returns gains and items.

    An item is worth 1 / (1 + (rank / 22)^2) to a member who has it at that rank among their `favourites`.
    Each pick most raises the weighted sum of a steeply concave function of the members' totals. The
    `average` scores, groups x items, break ties, and are -inf for an item that may not be listed.
    """
    ranks = torch.arange(favourites.shape[1], device=average.device)
    worth = (favourites != NONE) / (1 + (ranks / _HALF_RANK) ** 2)
    cells = (groups[:, None] * average.shape[1] + favourites.clamp(min=0)).flatten()
    tie_breaks = 1e-7 * average.argsort(1).argsort(1) / average.shape[1]
    base = tie_breaks.masked_fill(average.isneginf(), -torch.inf)
    totals = torch.zeros_like(weights)
    picks = []
    for _ in range(min(k, average.shape[1])):
        had = (_HEAD_START + totals)[:, None]
        gains = weights[:, None] * (had ** (1 - _AVERSION) - (had + worth) ** (1 - _AVERSION))
        picks.append(top_k(base.flatten().index_add(0, cells, gains.flatten()).view_as(base), 1))
        base.scatter_(1, picks[-1][1].clamp(min=0), -torch.inf)
        totals += (worth * (favourites == picks[-1][1][groups])).sum(1)
    scores, items = zip(*picks, strict=True)
    return torch.cat(scores, dim=1), torch.cat(items, dim=1)
