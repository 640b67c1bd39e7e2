"""How the signals add up to a score."""

from typing import get_args

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Cut
from recmodels.ops.state import zeros

# Where learning starts, and what stands when rows are too few: for random, temporal and per-user cuts.
# They are round numbers near the weights that are learned on real data.
_FIXED = {
    "faint_neighbours": (0.6, 0.1, 0.0),
    "neighbours": (0.5, 0.3, 0.0),
    "ease": (0.8, 0.5, 1.2),
    "taste": (0.3, 0.0, 0.4),
    "broad_taste": (0.3, 0.2, 0.4),
    "liked_ease": (0.2, 0.2, 0.3),
    "recent_neighbours": (0.0, 0.1, 0.7),
    "next": (0.0, 0.2, 0.8),
    "session": (0.8, 0.0, 0.0),
    "popularity": (0.05, 0.0, -0.3),
    "audience": (0.0, 0.0, 0.0),
    "quality": (0.8, 1.0, 0.5),
    "slow_trend": (0.0, 0.4, 0.2),
    "fast_trend": (0.0, 0.5, 0.1),
}
_FIXED_FOR_NEWCOMERS = {
    "popularity": 0.1,
    "audience": 0.0,
    "quality": 1.2,
    "slow_trend": 0.6,
    "fast_trend": 0.3,
}


class Weights(nn.Module):
    """A history of n items weights the signals by w_0 + w_1 log(n / typical n); an empty one has its own."""

    def __init__(self, names: list[str], item_names: list[str]) -> None:
        super().__init__()
        self.names, self.item_names = names, item_names
        self.of_users = nn.Parameter(torch.zeros(2, len(names)))  # w_0 and w_1
        self.of_newcomers = nn.Parameter(torch.zeros(1, len(item_names)))
        self.log_lengths = zeros(3)  # the least, mean and greatest log n that w_1 was learned from
        self.cut = zeros(dtype=torch.int64)  # that they are for, as a place in `Cut`

    def fix(self, cut: Cut) -> None:
        """Take the fixed weights. Without times, popularity has the newcomers' share of the trends."""
        column = get_args(Cut).index(cut)
        self.cut.fill_(column)
        self.of_users.zero_()[0].copy_(torch.tensor([_FIXED[name][min(column, 2)] for name in self.names]))
        fixed = _FIXED_FOR_NEWCOMERS | ({} if "slow_trend" in self.names else {"popularity": 1.0})
        self.of_newcomers.copy_(torch.tensor([fixed[name] for name in self.item_names]))

    def context(self, lengths: Tensor) -> Tensor:
        """(n_users, 2): 1 and log(n / typical n), with n kept to the range that there is evidence for."""
        least, mean, greatest = self.log_lengths
        relative = lengths.log().clamp(least, greatest) - mean
        return torch.stack([torch.ones_like(relative), relative], dim=1)

    def forward(self, lengths: Tensor) -> Tensor:
        """(n_users, n_signals), for histories of these lengths. The signals of items come last."""
        before = self.of_users.shape[1] - self.of_newcomers.shape[1]
        of_newcomers = nn.functional.pad(self.of_newcomers, (before, 0))
        return torch.where(lengths[:, None] > 0, self.context(lengths) @ self.of_users, of_newcomers)
