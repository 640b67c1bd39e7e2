"""The ranker turns a candidate's features into its score, by linear weights plus a small neural network."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from recmodels.ops import random
from recmodels.ops.host_copies import host_copy
from recmodels.ops.state import buffer, zeros
from recmodels.ops.tiles import in_tiles
from recmodels.ranking.features import CandidateFeatures

_HIDDEN_UNITS = 64, 32  # chosen empirically; wider layers cost time in every request
# A standardized feature is clipped to this size, since training showed the network nothing further out.
_MAX_STANDARDIZED = 8.0
_MIN_DEVIATION = 1e-6
# Candidates are scored in tiles, which are chunks that fit a memory budget at these estimated costs. The
# first is several times the size of a candidate's activations, so that those of a tile stay in the cache.
_BYTES_PER_CANDIDATE = 8192
_BYTES_PER_FEATURE_VALUE = 16  # the working memory for one feature of one candidate of one query


class CorrectionNetwork(nn.Module):
    """A perceptron with two hidden ReLU layers over standardized features. Its output starts at 0."""

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.means = zeros(n_features)  # `zeros` makes a buffer, not a parameter.
        self.scales = buffer(torch.ones(n_features))
        layers = list(pairwise([n_features, *_HIDDEN_UNITS]))
        self.weights = nn.ParameterList(random.normal(n_out, n_in) / n_in**0.5 for n_in, n_out in layers)
        self.biases = nn.ParameterList(torch.zeros(n_out) for _, n_out in layers)
        self.output = nn.Parameter(torch.zeros(_HIDDEN_UNITS[-1]))

    def standardize_like(self, features: Tensor) -> None:
        """Set the inputs' means and scales from (n_candidates, n_features) examples."""
        deviations, means = torch.std_mean(features, dim=0, correction=0)
        self.means.copy_(means)
        # A feature that is mostly 0 has a tiny deviation, by which all its other values would be clipped.
        spreads = deviations.maximum(features.abs().amax(0) / _MAX_STANDARDIZED)
        self.scales.copy_(1 / spreads.clamp(min=_MIN_DEVIATION))
        self.scales.masked_fill_(deviations == 0, 0)

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., n_features) features to (...) corrections of the scores."""
        units = (features - self.means).mul_(self.scales).clamp_(-_MAX_STANDARDIZED, _MAX_STANDARDIZED)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            units = nn.functional.linear(units, weight, bias).relu_()
        return units @ self.output


class Ranker(nn.Module):
    """Scores a candidate from its features, for a user who has n items in their history:

        score = w . features + trust * network(features),   where w = w_0 + w_1 log(n / typical n)

    A newcomer is a user with an empty history. Newcomers get no network, and have weights of their own.

    Args:
        names: The names of all features, in order.
        newcomer_names: The last of those names, whose features depend only on the item. Newcomers have
            weights for these alone.
    """

    def __init__(self, names: list[str], newcomer_names: list[str]) -> None:
        super().__init__()
        self.names = names
        self.newcomer_names = newcomer_names
        self.of_users = nn.Parameter(torch.zeros(2, len(names)))  # w_0 and w_1
        self.of_newcomers = nn.Parameter(torch.zeros(1, len(newcomer_names)))
        self.log_lengths = zeros(3)  # the minimum, mean and maximum of the log n that w_1 was learned from
        self.network = CorrectionNetwork(len(names))
        self.trust = zeros()  # the network's weight, from 0 to 1

    def context(self, lengths: Tensor) -> Tensor:
        """Return the (n_users, 2) multipliers of w_0 and w_1, which are 1 and log(n / typical n).

        n is clipped to the range that training saw, and the typical n is the geometric mean there.
        """
        relative = self._relative_lengths(lengths)
        return torch.stack([torch.ones_like(relative), relative], dim=1)

    def _relative_lengths(self, lengths: Tensor) -> Tensor:
        lowest, mean, highest = host_copy(self.log_lengths).tolist()
        return lengths.log().clamp_(lowest, highest).sub_(mean)

    def weights(self, lengths: Tensor) -> Tensor:
        """Return the (n_users, n_features) linear weights for histories of these lengths."""
        intercepts, slopes = self.of_users.unbind()
        of_users = intercepts.addr(self._relative_lengths(lengths), slopes)
        if lengths.is_cpu and lengths.all():  # on a GPU, this check would wait for the device
            return of_users
        of_newcomers = nn.functional.pad(self.of_newcomers, (len(self.names) - len(self.newcomer_names), 0))
        return of_users.where(lengths[:, None] > 0, of_newcomers)

    def forward(self, features: Tensor, lengths: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return (n_users, n_candidates) scores from (n_users, n_candidates, n_features) `features`.

        A caller who has the `weights` of these `lengths` already may pass them.
        """
        weights = self.weights(lengths) if weights is None else weights
        scores = weights[:, None].bmm(features.mT)[:, 0]
        trust = float(host_copy(self.trust))
        if not trust:
            return scores
        corrections = in_tiles(self.network, _BYTES_PER_CANDIDATE, features.flatten(0, 1))
        return scores.addcmul(corrections.view_as(scores), lengths[:, None] > 0, value=trust)

    def scores(self, features: CandidateFeatures, lengths: Tensor, n_items: int) -> "RankedScores":
        return RankedScores(self, features, lengths, self.weights(lengths), n_items)


@dataclass(frozen=True)
class RankedScores:
    """A ranker's scores for a batch of queries, computed on demand. A query is one user's history."""

    ranker: Ranker
    features: CandidateFeatures
    lengths: Tensor  # (n_queries,): the number of items in each history
    weights: Tensor  # (n_queries, n_features): the linear weights
    n_items: int

    def estimates(self) -> Tensor:
        """Return the linear part of all scores, (n_queries, n_items), by which candidates are chosen."""
        return weighted_sum(self.features, self.weights, self.n_items)

    def at(self, items: Tensor) -> Tensor:
        """Return the full scores of the (n_queries, n_candidates) `items`, in the same shape."""

        def of_columns(columns: Tensor) -> Tensor:
            # The features come as (n_features, n_queries, n_candidates), and the ranker takes them last.
            features = self.features.at(columns.T.contiguous()).movedim(0, 2)
            return self.ranker.forward(features, self.lengths, self.weights).T

        # The tiles divide the candidates, since the features are those of the whole batch of queries.
        return in_tiles(of_columns, _BYTES_PER_FEATURE_VALUE * self.weights.numel(), items.T).T


def weighted_sum(features: CandidateFeatures, weights: Tensor, n_items: int) -> Tensor:
    """Return the (n_queries, n_items) sum of the features under (n_queries, n_features) `weights`."""
    total = weights.new_zeros(weights.shape[0], n_items)
    features.add_weighted(total, weights)
    return total
