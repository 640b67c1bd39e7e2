"""The ranker: how features add up to a score."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from recmodels.ops import random
from recmodels.ops.host_copies import host_copy
from recmodels.ops.state import buffer, zeros
from recmodels.ops.tiles import in_tiles
from recmodels.ranking.features import Features

_HIDDEN_UNITS = 64, 32
_MOST_DEVIATIONS = 8.0  # from a feature's mean; the network never met anything further out
_BYTES_PER_CANDIDATE = 8192  # several times its activations, so that a tile's stay in the cache


class Network(nn.Module):
    """Two layers of ReLU units over standardized features. It starts at 0 everywhere."""

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.means = zeros(n_features)
        self.scales = buffer(torch.ones(n_features))
        widths = list(pairwise([n_features, *_HIDDEN_UNITS]))
        self.weights = nn.ParameterList(random.normal(out, inputs) / inputs**0.5 for inputs, out in widths)
        self.biases = nn.ParameterList(torch.zeros(out) for _, out in widths)
        self.output = nn.Parameter(torch.zeros(_HIDDEN_UNITS[-1]))

    def standardize_like(self, features: Tensor) -> None:
        """`features` is (n_candidates, n_features). One that is mostly 0 keeps its own scale."""
        deviations, means = torch.std_mean(features, dim=0, correction=0)
        self.means.copy_(means)
        self.scales.copy_(1 / deviations.maximum(features.abs().amax(0) / _MOST_DEVIATIONS).clamp(min=1e-6))
        self.scales.masked_fill_(deviations == 0, 0)

    def forward(self, features: Tensor) -> Tensor:
        """From (..., n_features) to (...)."""
        units = (features - self.means).mul_(self.scales).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            units = nn.functional.linear(units, weight, bias).relu_()
        return units @ self.output


class Ranker(nn.Module):
    """score = w . features + trust * network(features), where w = w_0 + w_1 log(n / typical n) for n items.

    An empty history has weights of its own, for the last features: those that are the same for everyone.
    """

    def __init__(self, names: list[str], newcomer_names: list[str]) -> None:
        super().__init__()
        self.names = names
        self.newcomer_names = newcomer_names
        self.of_users = nn.Parameter(torch.zeros(2, len(names)))  # w_0 and w_1
        self.of_newcomers = nn.Parameter(torch.zeros(1, len(newcomer_names)))
        self.log_lengths = zeros(3)  # the least, mean and greatest log n that w_1 was learned from
        self.network = Network(len(names))
        self.trust = zeros()  # from 0 to 1

    def context(self, lengths: Tensor) -> Tensor:
        """(n_users, 2): 1 and log(n / typical n), with n kept to the range that there is evidence for."""
        relative = self._relative_lengths(lengths)
        return torch.stack([torch.ones_like(relative), relative], dim=1)

    def _relative_lengths(self, lengths: Tensor) -> Tensor:
        lowest, mean, highest = host_copy(self.log_lengths).tolist()
        return lengths.log().clamp_(lowest, highest).sub_(mean)

    def weights(self, lengths: Tensor) -> Tensor:
        """(n_users, n_features), for histories of these lengths."""
        levels, slopes = self.of_users.unbind()
        of_users = levels.addr(self._relative_lengths(lengths), slopes)
        if lengths.is_cpu and lengths.all():
            return of_users
        of_newcomers = nn.functional.pad(self.of_newcomers, (len(self.names) - len(self.newcomer_names), 0))
        return of_users.where(lengths[:, None] > 0, of_newcomers)

    def forward(self, features: Tensor, lengths: Tensor, weights: Tensor | None = None) -> Tensor:
        """(n_users, n_candidates) scores, from (n_users, n_candidates, n_features) `features`.

        A caller who has the `weights` of these `lengths` already may pass them.
        """
        weights = self.weights(lengths) if weights is None else weights
        scores = weights[:, None].bmm(features.mT)[:, 0]
        if not (trust := float(host_copy(self.trust))):
            return scores
        corrections = in_tiles(self.network, _BYTES_PER_CANDIDATE, features.flatten(0, 1))
        return scores.addcmul(corrections.view_as(scores), lengths[:, None] > 0, value=trust)

    def scores(self, features: Features, lengths: Tensor, n_items: int) -> "RankedScores":
        return RankedScores(self, features, lengths, self.weights(lengths), n_items)


@dataclass(frozen=True)
class RankedScores:
    """A ranker's `Scores` for a batch of queries. Its linear part chooses the candidates."""

    ranker: Ranker
    features: Features
    lengths: Tensor  # of the histories
    weights: Tensor  # of the linear part, for each query
    n_items: int

    def estimates(self) -> Tensor:
        return weighted_sum(self.features, self.weights, self.n_items)

    def at(self, items: Tensor) -> Tensor:
        def of_columns(columns: Tensor) -> Tensor:
            features = self.features.at(columns.T.contiguous()).movedim(0, 2)
            return self.ranker.forward(features, self.lengths, self.weights).T

        return in_tiles(of_columns, 16 * self.weights.numel(), items.T).T


def weighted_sum(features: Features, weights: Tensor, n_items: int) -> Tensor:
    """(n_queries, n_items), under a row of `weights` for each query."""
    total = weights.new_zeros(weights.shape[0], n_items)
    features.add_weighted(total, weights)
    return total
