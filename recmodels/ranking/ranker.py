"""The ranker: how features add up to a score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recmodels.ops.state import zeros
from recmodels.ranking.features import Features
from recmodels.ranking.query import Query


class LinearRanker(nn.Module):
    """A history of n items weights the features by w_0 + w_1 log(n / typical n).

    An empty history has weights of its own, for the last features: those that are the same for everyone.
    """

    def __init__(self, names: list[str], newcomer_names: list[str]) -> None:
        super().__init__()
        self.names = names
        self.newcomer_names = newcomer_names
        self.of_users = nn.Parameter(torch.zeros(2, len(names)))  # w_0 and w_1
        self.of_newcomers = nn.Parameter(torch.zeros(1, len(newcomer_names)))
        self.log_lengths = zeros(3)  # the least, mean and greatest log n that w_1 was learned from
        self.cut = zeros(dtype=torch.int64)  # that the weights are for, as a place in `Cut`

    def context(self, lengths: Tensor) -> Tensor:
        """(n_users, 2): 1 and log(n / typical n), with n kept to the range that there is evidence for."""
        least, mean, greatest = self.log_lengths
        relative = lengths.log().clamp(least, greatest) - mean
        return torch.stack([torch.ones_like(relative), relative], dim=1)

    def weights(self, lengths: Tensor) -> Tensor:
        """(n_users, n_features), for histories of these lengths."""
        of_newcomers = nn.functional.pad(self.of_newcomers, (len(self.names) - len(self.newcomer_names), 0))
        return torch.where(lengths[:, None] > 0, self.context(lengths) @ self.of_users, of_newcomers)

    def forward(self, features: Sequence[Features], query: Query) -> Tensor:
        """(len(query), n_items) scores, for a query with histories."""
        assert query.histories is not None
        weights = self.weights(query.histories.degrees())
        total = weights.new_zeros(query.histories.shape)
        shares = weights.split([len(some.names) for some in features], dim=1)
        for some, own_weights in zip(features, shares, strict=True):
            some.add_weighted(total, query, own_weights)
        return total
