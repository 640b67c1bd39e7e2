"""The ordered-probit likelihood (Albert and Chib 1993), for ratings of which most are equal.

Normal noise takes the few other ratings for huge errors, and either ignores them or fits each one.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.special import ndtr, ndtri

from recmodels.data.indexed import Scale
from recmodels.models.base import Table
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import VaryingDims, store, zeros

FOLD_IN_ROUNDS = 12  # of expectation-maximization
_MOST_LEVELS = 16
_SPREAD = 1.2  # of latent values: the noise, and what is not known of the scores


class Probit(nn.Module):
    """A rating is levels[k] when its latent value, the score plus Normal(0, 1), lies past exactly k cuts."""

    varying_dims: ClassVar[VaryingDims] = {"levels": (0,), "cuts": (0,), "tops": (0,)}

    def __init__(self) -> None:
        super().__init__()
        self.levels, self.cuts = zeros(1), zeros(0)
        self.tops = zeros(0)  # the highest rating of each level but the last

    def fit(self, ratings: Tensor) -> None:
        """The cuts are fixed at the ratings' quantiles. Many distinct ratings share levels."""
        distinct, counts = ratings.unique(return_counts=True)
        level = torch.arange(len(distinct), device=ratings.device)
        if len(distinct) > _MOST_LEVELS:
            level = (counts.cumsum(0) - counts // 2) * 4 * _MOST_LEVELS // len(ratings)
        ends = level.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
        below, sums = (pad(part.double().cumsum(0)[ends], (1, 0)) for part in (counts, counts * distinct))
        store(self.levels, sums.diff() / below.diff())
        store(self.tops, distinct[ends[:-1]])
        store(self.cuts, _SPREAD * ndtri(below[1:-1] / len(ratings)))

    def forward(self, scores: Tensor, power: int = 1) -> Tensor:
        """The expected rating, or the expectation of its `power`."""
        levels = self.levels**power
        expected = torch.zeros_like(scores) + levels[0]
        for step, cut in zip(levels.diff(), self.cuts, strict=True):
            # PyTorch 2.6 cannot export an addcmul that broadcasts to ONNX.
            expected = expected + step * ndtr((scores - cut) / _SPREAD)
        return expected

    def deviation(self, scores: Tensor) -> Tensor:
        return (self(scores, power=2) - self(scores).square()).clamp(min=0).sqrt()

    def draw(self, ratings: SparseRows, scores: Tensor, uniform: Tensor | None = None) -> SparseRows:
        """Each rating's latent value: a normal around its score, truncated to the rating's level."""
        uniform = random.uniform_like(scores) if uniform is None else uniform
        lower, upper = self._margins(ratings, scores)
        chances = torch.lerp(ndtr(lower), ndtr(upper), uniform).clamp_(1e-7, 1 - 1e-7)
        return ratings.with_values(scores + ndtri(chances).clamp_(lower, upper))

    def expect(self, ratings: SparseRows, scores: Tensor) -> SparseRows:
        """The mean of `draw`."""
        lower, upper = self._margins(ratings, scores)
        heights = ((-lower.square() / 2).exp() - (-upper.square() / 2).exp()) / (2 * torch.pi) ** 0.5
        shifts = heights / (ndtr(upper) - ndtr(lower)).clamp(min=1e-6)
        return ratings.with_values(scores + shifts.clamp_(lower, upper))

    def _margins(self, ratings: SparseRows, scores: Tensor) -> tuple[Tensor, Tensor]:
        level = torch.bucketize(ratings.values, self.tops)
        return pad(self.cuts, (1, 0), value=-torch.inf)[level] - scores, pad(
            self.cuts, (0, 1), value=torch.inf
        )[level] - scores

    def formula(self, score: str) -> str:
        return f"the sum over the rows of levels of step * normal_cdf(({score} - cut) / spread)"

    def table(self, scale: Scale) -> Table:
        """The first step is the lowest rating, and its cut lies below any score."""
        ratings = scale.unstandardize(self.levels).float()
        cuts = pad(self.cuts, (1, 0), value=-1e9)
        return {
            "step": pad(ratings, (1, 0)).diff(),
            "cut": cuts,
            "spread": torch.full_like(cuts, _SPREAD),
        }


def as_ratings(scores: Tensor, probit: Probit | None) -> Tensor:
    return probit(scores) if probit else scores
