"""The strategies that aggregate the scores of a group's members into scores for the group."""

from typing import Literal

import torch
from torch import Tensor

from recmodels.ops.top_k import NONE, top_k

Strategy = Literal["average", "least_misery", "fair"]

# These four belong to the fair strategy, and were chosen empirically. They trade the satisfaction of the
# worst-off member against that of the average member.
N_FAVOURITES = 300  # a fair list is drawn from this many of each member's best items
_HALF_UTILITY_RANK = 22.0  # an item at this rank is worth half as much to a member as their best item
_BASE_UTILITY = 2.0  # every member starts with this, so that the gain of a first item is finite
_INEQUALITY_AVERSION = 7.0  # the higher it is, the more the worst-off member counts

_TIE_BREAK_SCALE = 1e-7


class GroupScores:
    """Combines members' rows of scores into one row per group. Members may arrive in several batches."""

    def __init__(self, strategy: Strategy, n_groups: int, n_items: int, device: torch.device) -> None:
        self.averages = strategy != "least_misery"
        self._combined = torch.full((n_groups, n_items), 0.0 if self.averages else torch.inf, device=device)
        self._weight_sums = torch.zeros(n_groups, 1, device=device)
        # This leaves out, for each item, the members who already have it.
        self._of_non_owners: GroupScores | None = None

    def add(
        self, groups: Tensor, scores: Tensor, weights: Tensor | None = None, is_owned: Tensor | None = None
    ) -> None:
        """Add some members to their groups.

        Args:
            groups: (n_members,), each member's group.
            scores: (n_members, n_items).
            weights: (n_members,), each member's weight in an average. The default is 1.
            is_owned: (n_members, n_items), whether the member already has the item. Such a score may raise
                the group's score, but never lowers it.
        """
        weights = torch.ones_like(scores[:, :1]) if weights is None else weights[:, None]
        self._add(groups, scores, weights)
        if is_owned is not None:
            if self._of_non_owners is None:
                strategy: Strategy = "average" if self.averages else "least_misery"
                n_groups, n_items = self._combined.shape
                self._of_non_owners = GroupScores(strategy, n_groups, n_items, scores.device)
                # The members who count now differ from item to item.
                self._of_non_owners._weight_sums = torch.zeros_like(self._combined)
            neutral = 0 if self.averages else torch.inf
            self._of_non_owners._add(groups, scores.masked_fill(is_owned, neutral), weights * ~is_owned)

    def _add(self, groups: Tensor, scores: Tensor, weights: Tensor) -> None:
        self._weight_sums.index_add_(0, groups, weights)
        if self.averages:
            self._combined.index_add_(0, groups, scores * weights)
        else:
            self._combined.scatter_reduce_(0, groups[:, None].expand_as(scores), scores, "amin")

    def result(self) -> Tensor:
        """Return the (n_groups, n_items) scores of the groups."""
        of_all = self._combined / self._weight_sums if self.averages else self._combined
        others = self._of_non_owners
        if others is None:
            return of_all
        return of_all.maximum(others.result()).where(others._weight_sums > 0, of_all)


def fair_lists(
    average: Tensor, groups: Tensor, favourites: Tensor, weights: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Build each group's list greedily, favouring the members whom it has served least so far.

    An item has the utility 1 / (1 + (rank / 22)^2) for a member who has it at that rank among their
    favourites. Each step adds the item that most raises the group's welfare, which is the weighted sum of a
    steeply concave function of each member's total utility.

    Args:
        average: (n_groups, n_items), the mean scores. They break ties, and -inf bans an item.
        groups: (n_members,), each member's group.
        favourites: (n_members, n_favourites), each member's best items in order, padded with `NONE`.
        weights: (n_members,), each member's weight in the welfare.
        k: The length of a list.

    Returns:
        Each listed item's gain in welfare, and the items. Both are (n_groups, k).
    """
    ranks = torch.arange(favourites.shape[1], device=average.device)
    utilities = (favourites != NONE) / (1 + (ranks / _HALF_UTILITY_RANK) ** 2)
    cells = (groups[:, None] * average.shape[1] + favourites.clamp(min=0)).flatten()
    tie_breaks = _TIE_BREAK_SCALE * average.argsort(1).argsort(1) / average.shape[1]
    base = tie_breaks.masked_fill(average.isneginf(), -torch.inf)
    totals = torch.zeros_like(weights)
    power = 1 - _INEQUALITY_AVERSION
    listed_gains = []
    listed_items = []
    for _ in range(min(k, average.shape[1])):
        so_far = (_BASE_UTILITY + totals)[:, None]
        member_gains = weights[:, None] * (so_far**power - (so_far + utilities) ** power)
        gain, item = top_k(base.flatten().index_add(0, cells, member_gains.flatten()).view_as(base), 1)
        listed_gains.append(gain)
        listed_items.append(item)
        base.scatter_(1, item.clamp(min=0), -torch.inf)
        totals += (utilities * (favourites == item[groups])).sum(1)
    return torch.cat(listed_gains, dim=1), torch.cat(listed_items, dim=1)
