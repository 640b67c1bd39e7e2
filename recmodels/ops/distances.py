"""Reductions over all pairs of points, which never hold more than one block of distances."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from recmodels.errors import unknown_name
from recmodels.ops.kernels import Kernel
from recmodels.ops.tiles import budget

Metric = Literal["euclidean", "cosine"]
Density = Literal["gaussian", "count"]

_STRIP = 32
_NEGLIGIBLE = 60.0  # exp(-60) adds nothing to a density, and exp is slow where it underflows


@dataclass(frozen=True)
class Gaps:
    """All pairwise distances in factored form: `left @ right.T` is distance ** `power`."""

    left: Tensor
    right: Tensor
    power: int

    @classmethod
    def between(cls, points: Tensor, metric: Metric) -> Gaps:
        if metric not in get_args(Metric):
            raise unknown_name("metric", metric, get_args(Metric))
        ones = points.new_ones(len(points), 1)
        if metric == "cosine":
            unit = normalize(points, dim=1)
            return cls(torch.cat([-unit, ones], 1), torch.cat([unit, ones], 1), power=1)
        centred = points - points.mean(0)  # far from the origin, the expansion below would cancel
        squares = centred.square().sum(1, keepdim=True)
        return cls(
            torch.cat([-2 * centred, squares, ones], 1), torch.cat([centred, ones, squares], 1), power=2
        )

    def __len__(self) -> int:
        return len(self.left)

    def __getitem__(self, points: Tensor) -> Gaps:
        return replace(self, left=self.left[points], right=self.right[points])

    def to(self, device: torch.device) -> Gaps:
        return replace(self, left=self.left.to(device), right=self.right.to(device))

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self.left[rows] @ self.right[columns].T

    def distances(self, gaps: Tensor) -> Tensor:
        return gaps.clamp(min=0) ** (1 / self.power)

    def lower_blocks(self) -> Iterator[tuple[slice, slice]]:
        """Square blocks on and below the diagonal, small enough to stay in cache between operations."""
        side = max(_STRIP, math.isqrt(budget(self.left.device) // 256) // _STRIP * _STRIP)
        for top in range(0, len(self), side):
            for start in range(0, top + 1, side):
                yield slice(top, top + side), slice(start, start + side)


def densities(gaps: Gaps, cutoff: float, reach: float, density: Density) -> Tensor:
    """Over the other points within `reach`: the sum of exp(-(d / cutoff)^2), or the count of d < cutoff."""
    if density not in get_args(Density):
        raise unknown_name("density", density, get_args(Density))
    limit = min(reach / cutoff, 1.0 if density == "count" else math.sqrt(_NEGLIGIBLE))
    options: dict[str, Any] = {"power": gaps.power, "gaussian": density == "gaussian"}
    form = _DENSITIES if _DENSITIES.runs_on(gaps.left, **options) else _densities
    return form(replace(gaps, left=gaps.left / cutoff**gaps.power), limit, **options)


def _densities(gaps: Gaps, limit: float, power: int = 2, gaussian: bool = True) -> Tensor:
    """With d ** power in `gaps`: the sum of exp(-d^2), or of 1, over the other points with d < limit."""
    negated = replace(gaps, left=-gaps.left)
    sums = torch.zeros(len(gaps), dtype=torch.float64, device=gaps.left.device)
    for rows, columns in gaps.lower_blocks():
        weights = negated.block(rows, columns)
        if gaussian:
            if power == 1:
                weights.mul_(weights).neg_()
            torch.threshold_(weights.clamp_(-_NEGLIGIBLE - 1, 0).exp_(), math.exp(-(limit**2)), 0)
        else:
            weights.gt_(-(limit**power))
        if rows == columns:
            weights.fill_diagonal_(0)
        else:
            sums[columns] += weights.sum(0)
        sums[rows] += weights.sum(1)
    return sums.to(gaps.left.dtype)


def nearest_earlier(gaps: Gaps) -> tuple[Tensor, Tensor]:
    """Each point's distance to the nearest one before it, and that one. The first gets infinity and 0."""
    least, nearest = (_NEAREST_EARLIER if _NEAREST_EARLIER.runs_on(gaps.left) else _nearest_earlier)(gaps)
    return gaps.distances(least), nearest


def _nearest_earlier(gaps: Gaps) -> tuple[Tensor, Tensor]:
    least = torch.full_like(gaps.left[:, 0], math.inf)
    nearest = torch.zeros_like(least, dtype=torch.int64)
    for rows, columns in gaps.lower_blocks():
        block = gaps.block(rows, columns)
        if rows == columns:
            block += torch.full_like(block, math.inf).triu_()
        gap, column = _row_minima(block)
        nearest[rows] = torch.where(gap < least[rows], column + columns.start, nearest[rows])
        least[rows] = torch.minimum(gap, least[rows])
    return least, nearest


def _row_minima(block: Tensor) -> tuple[Tensor, Tensor]:
    """A faster `block.min(1)`: `amin` is vectorized and `min` is not, so only one strip is searched."""
    if spare := -block.shape[1] % _STRIP:
        block = pad(block, (0, spare), value=math.inf)
    strips = block.unflatten(1, (-1, _STRIP))
    best = strips.amin(2).argmin(1)
    least, within = strips[torch.arange(len(block), device=block.device), best].min(1)
    return least, best * _STRIP + within


def _example(n_rows: int, width: int, generator: torch.Generator) -> Gaps:
    """Gaps in sixteenths, which are exact, so that rounding decides no tie and no limit."""
    points = (torch.rand(n_rows + 64, width, generator=generator) < 2 / math.sqrt(width + 8)).float()
    return Gaps(points / 16, points, power=2)


_DENSITIES = Kernel("densities", "pairs.densities", _densities, lambda *sizes: (_example(*sizes), 0.7))
_NEAREST_EARLIER = Kernel(
    "nearest denser points", "pairs.nearest_earlier", _nearest_earlier, lambda *sizes: (_example(*sizes),)
)
