"""The two kinds of visible unit.

A unit's state has a leading axis of channels: one for a real unit, one per rating level for a softmax unit.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.errors import require
from recmodels.ops import random
from recmodels.ops.state import VaryingDims, buffer, zeros

MOST_LEVELS = 25

# A unit's noise is set a little above what the baseline leaves unexplained, which keeps the chain stable.
_HEADROOM = 1.15
_LEAST_SPREAD = 0.1


class Units(nn.Module, ABC):
    def __init__(self) -> None:
        super().__init__()
        self.spread = buffer(torch.ones(()))

    @property
    def channels(self) -> int:
        return 1

    def fit(self, ratings: Tensor, baseline: Tensor) -> None:
        self.spread = (ratings - baseline).square().mean().sqrt().clamp(min=_LEAST_SPREAD)

    @abstractmethod
    def encode(self, ratings: Tensor) -> Tensor:
        """The states that stand for these ratings."""

    @abstractmethod
    def decode(self, means: Tensor) -> Tensor:
        """The expected rating of units with these mean states."""

    @abstractmethod
    def resting_input(self, baseline: Tensor) -> Tensor:
        """The input under which a unit predicts the baseline."""

    @abstractmethod
    def mean(self, inputs: Tensor) -> Tensor:
        """The mean state, given a unit's whole input."""

    @abstractmethod
    def noise(self, count: int, like: Tensor) -> Tensor:
        """The random numbers with which `sample` draws `count` units."""

    @abstractmethod
    def sample(self, means: Tensor, noise: Tensor) -> Tensor: ...


class RealUnits(Units):
    """v ~ Normal(input, 1), where v is the rating in units of the noise."""

    def __init__(self, noisy: bool) -> None:
        super().__init__()
        self.noisy = noisy

    def fit(self, ratings: Tensor, baseline: Tensor) -> None:
        super().fit(ratings, baseline)
        self.spread = self.spread * _HEADROOM

    def encode(self, ratings: Tensor) -> Tensor:
        return ratings[None] / self.spread

    def decode(self, means: Tensor) -> Tensor:
        return means[0] * self.spread

    def resting_input(self, baseline: Tensor) -> Tensor:
        return self.encode(baseline)

    def mean(self, inputs: Tensor) -> Tensor:
        return inputs

    def noise(self, count: int, like: Tensor) -> Tensor:
        return random.normal_like(like.new_empty(count)) if self.noisy else like.new_zeros(count)

    def sample(self, means: Tensor, noise: Tensor) -> Tensor:
        return means + noise


class SoftmaxUnits(Units):
    """P(v = level k) is proportional to exp(input_k), over the levels in the training data."""

    varying_dims: ClassVar[VaryingDims] = {"levels": (0,), "log_shares": (0,)}

    def __init__(self) -> None:
        super().__init__()
        self.levels, self.log_shares = zeros(1), zeros(1)

    @property
    def channels(self) -> int:
        return len(self.levels)

    def fit(self, ratings: Tensor, baseline: Tensor) -> None:
        levels, counts = ratings.unique(return_counts=True)
        require(
            len(levels) <= MOST_LEVELS,
            f"Softmax units take at most {MOST_LEVELS} rating levels, and these ratings have {len(levels):,} "
            "distinct values. For continuous ratings use model=r_crbm, or set model.visible=gaussian.",
        )
        super().fit(ratings, baseline)
        self.levels, self.log_shares = levels, (counts / len(ratings)).log().to(levels.dtype)

    def calibrate(self, baseline: Tensor) -> None:
        """Find the `resting_line` whose mean is nearest to the baseline, with the levels' shares kept.

        The line that normal noise gives is far too steep for a rare level that lies far from the mean.
        """
        levels, sample = self.levels[:, None], baseline.sort().values[:: len(baseline) // 4096 + 1]
        precisions = torch.logspace(-2, 0.5, 26, device=levels.device)[:, None, None]
        intercepts = self.log_shares[:, None].repeat(len(precisions), 1, 1)
        for _ in range(20):  # iterative scaling, for each precision at once
            chances = (intercepts + precisions * levels * sample).softmax(dim=1)
            intercepts += self.log_shares[:, None] - chances.mean(dim=2, keepdim=True).clamp(min=1e-20).log()
        best = (
            ((chances * levels).sum(dim=1) - sample.clamp(levels[0], levels[-1])).square().sum(dim=1).argmin()
        )
        self.spread = precisions[best, 0, 0].rsqrt()
        self.log_shares = (intercepts[best] - levels.square() * (1 - precisions[best]) / 2)[:, 0]

    def encode(self, ratings: Tensor) -> Tensor:
        """One-hot at the nearest level, since a new user's rating may fall between two."""
        edges = pad((self.levels[1:] + self.levels[:-1]) / 2, (1, 0), value=-torch.inf)
        return _last_reached(ratings >= edges[:, None], ratings.dtype)

    def decode(self, means: Tensor) -> Tensor:
        return torch.tensordot(self.levels, means, dims=1)

    def resting_input(self, baseline: Tensor) -> Tensor:
        intercepts, slopes = (part.view(-1, *[1] * baseline.dim()) for part in self.resting_line())
        return intercepts + slopes * baseline  # PyTorch 2.6 cannot export this as an addcmul to ONNX

    def resting_line(self) -> tuple[Tensor, Tensor]:
        """Each level's resting input as a line in the baseline.

        It reweights the levels' shares by Normal(baseline, spread^2) over the ratings' own Normal(0, 1).
        """
        precision = self.spread**-2
        return self.log_shares + self.levels.square() * (1 - precision) / 2, self.levels * precision

    def mean(self, inputs: Tensor) -> Tensor:
        return inputs.softmax(dim=0)

    def noise(self, count: int, like: Tensor) -> Tensor:
        return random.uniform_like(like.new_empty(count))

    def sample(self, means: Tensor, noise: Tensor) -> Tensor:
        edges = torch.cat([torch.zeros_like(means[:1]), means[:-1].cumsum(dim=0)])
        return _last_reached(noise >= edges, means.dtype)


def _last_reached(reached: Tensor, dtype: torch.dtype) -> Tensor:
    """One-hot at the last true channel, where the true ones all come first."""
    # PyTorch 2.6 cannot pad a batch with no entries.
    return (reached ^ torch.cat([reached[1:], torch.zeros_like(reached[:1])])).to(dtype)
