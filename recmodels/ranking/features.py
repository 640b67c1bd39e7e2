"""Features: what the sources' scores become before they are weighted and added."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# P(liked) is the chance that a rating beats the mean, given this much (standardized) noise.
RATING_NOISE = 0.8
MIN_LIKED = 1e-20  # keeps the logarithm finite
# Items with no evidence of exposure keep this much, so that they are still ordered by P(liked).
MIN_EXPOSURE = 1e-6


class Features(Protocol):
    """What one source says of a batch of queries: some columns for each query and item."""

    @property
    def n_features(self) -> int: ...

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add their sum under the (n_queries, n_features) `weights` to the (n_queries, n_items) `total`.

        This only chooses candidates, so a cheaper approximation will do.
        """

    def at(self, items: Tensor) -> Tensor:
        """(n_features, n_queries, n_candidates), for each query's row of `items`."""


@dataclass(frozen=True)
class JoinedFeatures:
    """Those of several sources, one after another."""

    parts: Sequence[Features]

    @property
    def n_features(self) -> int:
        return sum(part.n_features for part in self.parts)

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        widths = [part.n_features for part in self.parts]
        for part, own in zip(self.parts, weights.split_with_sizes(widths, dim=1), strict=True):
            part.add_weighted(total, own)

    def at(self, items: Tensor) -> Tensor:
        return torch.cat([part.at(items) for part in self.parts])


@dataclass(frozen=True)
class ItemFeatures:
    """Those that are the same for every query."""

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
    """Those that are the same for every item. They order nothing, but tell a network whom it serves."""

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
    """One that is known for every query and item."""

    values: Tensor  # (n_queries, n_items)
    n_features = 1

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        total.addcmul_(weights, self.values)

    def at(self, items: Tensor) -> Tensor:
        return self.values.gather(1, items)[None]


def unchanged(scores: Tensor) -> Tensor:
    return scores


def log_liked(ratings: Tensor) -> Tensor:
    """log P(liked), from standardized ratings, which it overwrites."""
    return ratings.mul_(-(0.5**0.5) / RATING_NOISE).erfc_().mul_(0.5).clamp_(min=MIN_LIKED).log_()


def log_intensity(intensities: Tensor) -> Tensor:
    """Overwrites its argument."""
    return intensities.clamp_(min=MIN_EXPOSURE).log_()
