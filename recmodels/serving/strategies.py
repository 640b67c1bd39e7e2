"""How the scores of a group's members become the group's score."""

from typing import Literal

import torch
from torch import Tensor

Strategy = Literal["average", "least_misery"]


class GroupScores:
    """Combines members' rows of scores into one row per group. Members may arrive a tile at a time."""

    def __init__(self, strategy: Strategy, n_groups: int, n_items: int, device: torch.device) -> None:
        self.averages = strategy == "average"
        self._combined = torch.full((n_groups, n_items), 0.0 if self.averages else torch.inf, device=device)
        self._sizes = torch.zeros(n_groups, 1, device=device)

    def add(self, groups: Tensor, scores: Tensor) -> None:
        """Take in one row of `scores` for each entry of `groups`."""
        self._sizes[:, 0] += torch.bincount(groups, minlength=len(self._sizes))
        if self.averages:
            self._combined.index_add_(0, groups, scores)
        else:
            self._combined.scatter_reduce_(0, groups[:, None].expand_as(scores), scores, "amin")

    def result(self) -> Tensor:
        return self._combined / self._sizes if self.averages else self._combined
