"""Features: what the sources' scores become before they are weighted and added."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from recmodels.ranking.query import Query

# P(liked) is the chance that a rating beats the mean, given this much (standardized) noise.
RATING_NOISE = 0.8
MIN_LIKED = 1e-20  # keeps the logarithm finite
# Items with no evidence of exposure keep this much, so that they are still ordered by P(liked).
MIN_EXPOSURE = 1e-6


class Features(Protocol):
    """Some named columns for each query and item, which a ranker weights."""

    @property
    def names(self) -> Sequence[str]: ...

    def features(self, query: Query) -> Tensor:
        """(len(names), len(query), n_items). The middle size is 1 if they are the same for everyone."""

    def add_weighted(self, total: Tensor, query: Query, weights: Tensor) -> None:
        """Add them to `total` under the (len(query), len(names)) `weights`, without holding all at once."""


def unchanged(scores: Tensor) -> Tensor:
    return scores


def log_liked(ratings: Tensor) -> Tensor:
    """log P(liked), from standardized ratings, which it overwrites."""
    return ratings.mul_(-(0.5**0.5) / RATING_NOISE).erfc_().mul_(0.5).clamp_(min=MIN_LIKED).log_()


def log_intensity(intensities: Tensor) -> Tensor:
    """Overwrites its argument."""
    return intensities.clamp_(min=MIN_EXPOSURE).log_()
