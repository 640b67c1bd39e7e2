"""The features that a ranker combines, and the transforms that turn a model's scores into logits.

A query is a user or a history for which items are ranked. An item's exposure is how likely the user is to
choose it at all, as scored by a click model, which is a model of implicit feedback.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# P(liked) is the chance that a rating beats the mean rating, under normal noise with this standard deviation.
# It is in units of standardized ratings, and was chosen empirically.
RATING_NOISE = 0.8
MIN_LIKED = 1e-20  # keeps the logarithm finite
# Items with no evidence of exposure keep this much, so that they are still ordered by P(liked).
MIN_EXPOSURE = 1e-6


class CandidateFeatures(Protocol):
    """A set of features for a batch of queries, with a value for each feature, query and item.

    That whole tensor is never built. Candidate generation needs only a weighted sum of the features for every
    item, and reranking needs each feature only at the candidates.
    """

    @property
    def n_features(self) -> int: ...

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add the weighted sum of the features to the (n_queries, n_items) `total`.

        `weights` is (n_queries, n_features). The sum only chooses candidates, so it may be approximate.
        """

    def at(self, items: Tensor) -> Tensor:
        """Return the (n_features, n_queries, n_candidates) values at (n_queries, n_candidates) `items`."""


@dataclass(frozen=True)
class JoinedFeatures:
    """Several sets of features, one after another."""

    parts: Sequence[CandidateFeatures]

    @property
    def n_features(self) -> int:
        return sum(part.n_features for part in self.parts)

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        widths = [part.n_features for part in self.parts]
        for part, part_weights in zip(self.parts, weights.split_with_sizes(widths, dim=1), strict=True):
            part.add_weighted(total, part_weights)

    def at(self, items: Tensor) -> Tensor:
        return torch.cat([part.at(items) for part in self.parts])


@dataclass(frozen=True)
class ItemFeatures:
    """Features that are the same for every query, such as an item's popularity."""

    values: Tensor  # (n_features, n_items)

    @property
    def n_features(self) -> int:
        return self.values.shape[0]

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        total.addmm_(weights, self.values)

    def at(self, items: Tensor) -> Tensor:
        return self.values.index_select(1, items.flatten()).view(self.n_features, *items.shape)


@dataclass(frozen=True)
class QueryFeatures:
    """Features that are the same for every item, such as the length of a history.

    They cannot change a linear ranker's order, but a network can use them as context.
    """

    values: Tensor  # (n_features, n_queries)

    @property
    def n_features(self) -> int:
        return self.values.shape[0]

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        pass

    def at(self, items: Tensor) -> Tensor:
        return self.values[..., None].expand(-1, *items.shape)


@dataclass(frozen=True)
class DenseFeature:
    """A single feature that is already computed for every query and item."""

    values: Tensor  # (n_queries, n_items)
    n_features = 1

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        total.addcmul_(weights, self.values)

    def at(self, items: Tensor) -> Tensor:
        return self.values.gather(1, items)[None]


def unchanged(scores: Tensor) -> Tensor:
    return scores


def log_liked(ratings: Tensor) -> Tensor:
    """Return log P(liked) = log Phi(rating / RATING_NOISE), overwriting the standardized `ratings`."""
    return ratings.mul_(-(0.5**0.5) / RATING_NOISE).erfc_().mul_(0.5).clamp_(min=MIN_LIKED).log_()


def log_intensity(intensities: Tensor) -> Tensor:
    """Return the logarithm of a click model's non-negative scores, overwriting them."""
    return intensities.clamp_(min=MIN_EXPOSURE).log_()
