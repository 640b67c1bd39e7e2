"""The ordered-probit likelihood (Albert and Chib 1993), for data in which most ratings are equal.

Normal noise would take the few other ratings for huge errors, and either ignore them or fit each one.
Ratings here are standardized: centred on the training mean and divided by the standard deviation.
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

# These four were chosen empirically. More rounds and more levels are more exact, and slower.
FOLD_IN_ROUNDS = 12  # New ratings are folded in by this many rounds of expectation-maximization.
_MAX_EXACT_LEVELS = 16  # With more distinct ratings than this, those in one quantile bin become one level.
_N_QUANTILE_BINS = 64
_LATENT_STD = 1.2  # A latent value varies by the noise, whose std is 1, and by the uncertainty of its score.

_MIN_PROBABILITY = 1e-7  # This keeps the inverse of the normal CDF finite in float32.
_MIN_MASS = 1e-6  # This keeps a divisor above 0.
_BELOW_ANY_SCORE = -1e9


class Probit(nn.Module):
    """Maps scores to ratings. A rating is levels[k] if its latent value is above exactly k of the cuts.

    The latent value is the score plus Normal(0, 1) noise.

    Attributes:
        levels: (n_levels,), the mean standardized rating of each level, ascending.
        cuts: (n_levels - 1,), the latent values at which one level ends and the next begins.
        tops: (n_levels - 1,), the highest rating in each level but the last.
    """

    # These dimensions depend on the data, so `store` and loading a saved model resize them.
    varying_dims: ClassVar[VaryingDims] = {"levels": (0,), "cuts": (0,), "tops": (0,)}

    def __init__(self) -> None:
        super().__init__()
        self.levels = zeros(1)
        self.cuts = zeros(0)
        self.tops = zeros(0)

    def fit(self, ratings: Tensor) -> None:
        """Find the levels of the (n,) ratings, and fix the cuts at the normal quantiles of their counts."""
        distinct, counts = ratings.unique(return_counts=True)
        level_of_value = torch.arange(len(distinct), device=ratings.device)
        if len(distinct) > _MAX_EXACT_LEVELS:
            middle_ranks = counts.cumsum(0) - counts // 2
            level_of_value = middle_ranks * _N_QUANTILE_BINS // len(ratings)
        _, values_per_level = level_of_value.unique_consecutive(return_counts=True)
        last_values = values_per_level.cumsum(0) - 1
        # These are the count and the sum of the ratings below each level, and then of all ratings.
        counts_below = pad(counts.double().cumsum(0)[last_values], (1, 0))
        sums_below = pad((counts * distinct).double().cumsum(0)[last_values], (1, 0))
        store(self.levels, sums_below.diff() / counts_below.diff())
        store(self.tops, distinct[last_values[:-1]])
        store(self.cuts, _LATENT_STD * ndtri(counts_below[1:-1] / len(ratings)))

    def forward(self, scores: Tensor, power: int = 1) -> Tensor:
        """Return the expectation of rating ** `power` for each of the `scores`, which may have any shape."""
        levels = self.levels**power
        expected = torch.zeros_like(scores) + levels[0]
        for step, cut in zip(levels.diff(), self.cuts, strict=True):
            # PyTorch 2.6 cannot export an addcmul that broadcasts to ONNX.
            expected = expected + step * ndtr((scores - cut) / _LATENT_STD)
        return expected

    def deviation(self, scores: Tensor) -> Tensor:
        """Return the standard deviation of the rating for each of the `scores`."""
        variance = self(scores, power=2) - self(scores).square()
        return variance.clamp(min=0).sqrt()

    def draw(self, ratings: SparseRows, scores: Tensor, uniform: Tensor | None = None) -> SparseRows:
        """Draw each rating's latent value from a normal around its score, truncated to the rating's level.

        `scores` and `uniform` are (n_entries,). The latter supplies the random numbers, if it is given.
        """
        if uniform is None:
            uniform = random.uniform_like(scores)
        lower, upper = self._noise_bounds(ratings, scores)
        probabilities = torch.lerp(ndtr(lower), ndtr(upper), uniform)
        probabilities.clamp_(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return ratings.with_values(scores + ndtri(probabilities).clamp_(lower, upper))

    def expect(self, ratings: SparseRows, scores: Tensor) -> SparseRows:
        """Return the mean of each latent value that `draw` would draw."""
        lower, upper = self._noise_bounds(ratings, scores)
        # A truncated standard normal has the mean (pdf(lower) - pdf(upper)) / (cdf(upper) - cdf(lower)).
        density_gaps = ((-lower.square() / 2).exp() - (-upper.square() / 2).exp()) / (2 * torch.pi) ** 0.5
        mean_noise = density_gaps / (ndtr(upper) - ndtr(lower)).clamp(min=_MIN_MASS)
        return ratings.with_values(scores + mean_noise.clamp_(lower, upper))

    def _noise_bounds(self, ratings: SparseRows, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest noise with which each score gives its rating."""
        level = torch.bucketize(ratings.values, self.tops)
        lower = pad(self.cuts, (1, 0), value=-torch.inf)[level] - scores
        upper = pad(self.cuts, (0, 1), value=torch.inf)[level] - scores
        return lower, upper

    def formula(self, score: str) -> str:
        """Return the text of a formula for the expected rating, given that of the `score`.

        In the text, "levels" is the name under which models export the result of `table`.
        """
        return f"the sum over the rows of levels of step * normal_cdf(({score} - cut) / spread)"

    def table(self, scale: Scale) -> Table:
        """Return the columns to export: each level's cut, and its step up from the rating of the one before.

        Steps are in the ratings' original units. The first is from 0, and every score is above its cut.
        """
        ratings = scale.unstandardize(self.levels).float()
        cuts = pad(self.cuts, (1, 0), value=_BELOW_ANY_SCORE)
        return {
            "step": pad(ratings, (1, 0)).diff(),
            "cut": cuts,
            "spread": torch.full_like(cuts, _LATENT_STD),
        }


def as_ratings(scores: Tensor, probit: Probit | None) -> Tensor:
    """Return the expected standardized ratings. Without a probit, those are the scores themselves."""
    return probit(scores) if probit else scores
