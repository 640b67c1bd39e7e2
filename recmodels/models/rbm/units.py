"""The two kinds of visible unit in an RBM: real-valued, and a softmax over the rating levels.

A unit's input, mean and state have a leading dimension of channels. A real unit has one channel, and a
softmax unit has one for each rating level. The baseline is the rating that a unit predicts before the hidden
units add their input, as from user and item biases. Ratings and baselines are standardized.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.errors import require
from recmodels.ops import random
from recmodels.ops.state import VaryingDims, buffer, zeros

# Each level has its own weight matrix, so this bounds a softmax's time and memory.
_MAX_LEVELS = 25
# A real unit's noise is set a little above the baseline's RMSE, which keeps the Gibbs chain stable.
# The factor was chosen empirically.
_NOISE_MARGIN = 1.15
# Ratings are divided by the spread, so it must not reach 0 where the baseline is perfect.
_MIN_SPREAD = 0.1
# Calibration looks at about this many quantiles of the baseline, and scales the intercepts this many times.
_N_CALIBRATION_QUANTILES = 4096
_N_CALIBRATION_ROUNDS = 20


class VisibleUnits(nn.Module, ABC):
    """Converts between ratings and the states of visible units, and samples those states.

    The buffer `spread` is the standard deviation that a rating is taken to have around its baseline.
    """

    def __init__(self) -> None:
        super().__init__()
        self.spread = buffer(torch.ones(()))

    @property
    def n_channels(self) -> int:
        return 1

    def fit(self, ratings: Tensor, baseline: Tensor) -> None:
        """Set `spread` from the (n,) training ratings and the baseline's (n,) predictions of them."""
        rmse = (ratings - baseline).square().mean().sqrt()
        self.spread = rmse.clamp(min=_MIN_SPREAD)

    @abstractmethod
    def encode(self, ratings: Tensor) -> Tensor:
        """Return the (n_channels, n) states that stand for (n,) ratings."""

    @abstractmethod
    def decode(self, means: Tensor) -> Tensor:
        """Return the (...) expected ratings of units whose mean states are (n_channels, ...)."""

    @abstractmethod
    def baseline_input(self, baseline: Tensor) -> Tensor:
        """Return the (n_channels, ...) inputs under which units predict the (...) baseline."""

    @abstractmethod
    def mean(self, inputs: Tensor) -> Tensor:
        """Return the (n_channels, ...) mean states of units, given their total inputs of the same shape."""

    @abstractmethod
    def noise(self, n: int, like: Tensor) -> Tensor:
        """Draw the (n,) random numbers that `sample` needs, with the dtype and the device of `like`."""

    @abstractmethod
    def sample(self, means: Tensor, noise: Tensor) -> Tensor:
        """Return (n_channels, n) random states with these `means`, using the (n,) numbers from `noise`."""


class RealUnits(VisibleUnits):
    """Units with v ~ Normal(input, 1), where v = rating / spread. Unless `noisy`, v is the input itself."""

    def __init__(self, noisy: bool) -> None:
        super().__init__()
        self.noisy = noisy

    def fit(self, ratings: Tensor, baseline: Tensor) -> None:
        super().fit(ratings, baseline)
        self.spread = self.spread * _NOISE_MARGIN

    def encode(self, ratings: Tensor) -> Tensor:
        return ratings[None] / self.spread

    def decode(self, means: Tensor) -> Tensor:
        return means[0] * self.spread

    def baseline_input(self, baseline: Tensor) -> Tensor:
        return self.encode(baseline)

    def mean(self, inputs: Tensor) -> Tensor:
        return inputs

    def noise(self, n: int, like: Tensor) -> Tensor:
        return random.normal_like(like.new_empty(n)) if self.noisy else like.new_zeros(n)

    def sample(self, means: Tensor, noise: Tensor) -> Tensor:
        return means + noise


class SoftmaxUnits(VisibleUnits):
    """Units with P(v = level k) proportional to exp(input_k), over the distinct ratings in the training data.

    Attributes:
        levels: (n_levels,), the distinct ratings in ascending order.
        log_shares: (n_levels,), the log of the fraction of ratings at each level, until `calibrate` moves it.
    """

    # These dimensions of the buffers may change in size.
    varying_dims: ClassVar[VaryingDims] = {"levels": (0,), "log_shares": (0,)}

    def __init__(self) -> None:
        super().__init__()
        self.levels = zeros(1)
        self.log_shares = zeros(1)

    @property
    def n_channels(self) -> int:
        return len(self.levels)

    def fit(self, ratings: Tensor, baseline: Tensor) -> None:
        levels, counts = ratings.unique(return_counts=True)
        require(
            len(levels) <= _MAX_LEVELS,
            f"Softmax units take at most {_MAX_LEVELS} rating levels, and these ratings have {len(levels):,} "
            "distinct values. For continuous ratings use model=r_crbm, or set model.visible=gaussian.",
        )
        super().fit(ratings, baseline)
        self.levels = levels
        self.log_shares = (counts / len(ratings)).log().to(levels.dtype)

    def calibrate(self, baseline: Tensor) -> None:
        """Refit `baseline_line` to the (n,) training baselines, for data in which most ratings are equal.

        The line that normal noise gives is far too steep for a rare level that lies far from the mean. So
        this tries a grid of precisions. For each, iterative scaling finds the intercepts under which each
        level keeps its frequency. The precision whose expected ratings are nearest to the baseline wins.
        """
        # Tensors broadcast to (n_precisions, n_levels, n_quantiles).
        levels = self.levels[:, None]
        log_frequencies = self.log_shares[:, None]
        stride = len(baseline) // _N_CALIBRATION_QUANTILES + 1
        quantiles = baseline.sort().values[::stride]
        # The grid has ten precisions to a decade, from 0.01 to about 3.
        precisions = torch.logspace(-2, 0.5, 26, device=levels.device)[:, None, None]
        intercepts = log_frequencies.repeat(len(precisions), 1, 1)
        for _ in range(_N_CALIBRATION_ROUNDS):
            probabilities = (intercepts + precisions * levels * quantiles).softmax(dim=1)
            predicted_frequencies = probabilities.mean(dim=2, keepdim=True).clamp(min=1e-20)
            intercepts += log_frequencies - predicted_frequencies.log()

        expected_ratings = (probabilities * levels).sum(dim=1)
        errors = expected_ratings - quantiles.clamp(levels[0], levels[-1])
        best = errors.square().sum(dim=1).argmin()
        # Store the values from which `baseline_line` gets this precision and these intercepts back.
        self.spread = precisions[best, 0, 0].rsqrt()
        self.log_shares = (intercepts[best] - levels.square() * (1 - precisions[best]) / 2)[:, 0]

    def encode(self, ratings: Tensor) -> Tensor:
        """Return one-hot states at the nearest level, since a new user's rating may fall between two."""
        midpoints = (self.levels[1:] + self.levels[:-1]) / 2
        lower_bounds = pad(midpoints, (1, 0), value=-torch.inf)
        return _one_hot_at_last_true(ratings >= lower_bounds[:, None], ratings.dtype)

    def decode(self, means: Tensor) -> Tensor:
        return torch.tensordot(self.levels, means, dims=1)

    def baseline_input(self, baseline: Tensor) -> Tensor:
        intercepts, slopes = self.baseline_line()
        shape = (-1, *[1] * baseline.dim())
        # This is not an addcmul, which PyTorch 2.6 cannot export to ONNX.
        return intercepts.view(shape) + slopes.view(shape) * baseline

    def baseline_line(self) -> tuple[Tensor, Tensor]:
        """Return the (n_levels,) intercepts and slopes that give each level's input from the baseline.

        They reweight each level's frequency by the ratio of two densities at that level: that of
        Normal(baseline, spread^2), over that of Normal(0, 1), which stands for all standardized ratings.
        """
        precision = self.spread**-2
        intercepts = self.log_shares + self.levels.square() * (1 - precision) / 2
        slopes = self.levels * precision
        return intercepts, slopes

    def mean(self, inputs: Tensor) -> Tensor:
        return inputs.softmax(dim=0)

    def noise(self, n: int, like: Tensor) -> Tensor:
        return random.uniform_like(like.new_empty(n))

    def sample(self, means: Tensor, noise: Tensor) -> Tensor:
        lower_bounds = torch.cat([torch.zeros_like(means[:1]), means[:-1].cumsum(dim=0)])
        return _one_hot_at_last_true(noise >= lower_bounds, means.dtype)


def _one_hot_at_last_true(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Keep only the last true value in each column of an (n_levels, n) mask whose true values come first."""
    # This is not a `pad`, which fails in PyTorch 2.6 on a batch with no entries.
    return (mask ^ torch.cat([mask[1:], torch.zeros_like(mask[:1])])).to(dtype)
