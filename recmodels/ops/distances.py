"""Reductions over all pairs of points, which never hold more than one block of distances.

They are the two passes of density-peak clustering. Each has a PyTorch form here, and a Triton GPU kernel.
"""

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

# `_row_minima` searches a row in strips of this many columns, so a block's side is a multiple of it.
_STRIP_WIDTH = 32
# This is far more than a pair needs, so that a block stays in the cache between operations.
_BYTES_PER_PAIR = 256
# exp(-60) adds nothing to a density, and exp is slow where it underflows.
_MAX_EXPONENT = 60.0


@dataclass(frozen=True)
class FactoredDistances:
    """The distances between all pairs of n points, held as two thin matrices.

    `left @ right.T` is the (n, n) matrix of distance ** `power`. Its entries are called powered distances.
    """

    left: Tensor  # (n, k)
    right: Tensor  # (n, k)
    power: int

    @classmethod
    def between(cls, points: Tensor, metric: Metric) -> FactoredDistances:
        """Factor the distances between the rows of the (n, width) `points`."""
        if metric not in get_args(Metric):
            raise unknown_name("metric", metric, get_args(Metric))
        ones = points.new_ones(len(points), 1)
        if metric == "cosine":
            # d = -a.b + 1, for unit vectors a and b.
            unit = normalize(points, dim=1)
            return cls(left=torch.cat([-unit, ones], 1), right=torch.cat([unit, ones], 1), power=1)
        # d^2 = -2 a.b + |a|^2 + |b|^2. Far from the origin these terms would cancel and lose digits.
        centred = points - points.mean(0)
        squared_norms = centred.square().sum(1, keepdim=True)
        left = torch.cat([-2 * centred, squared_norms, ones], 1)
        right = torch.cat([centred, ones, squared_norms], 1)
        return cls(left, right, power=2)

    def __len__(self) -> int:
        return len(self.left)

    def __getitem__(self, indices: Tensor) -> FactoredDistances:
        """Select or reorder the points."""
        return replace(self, left=self.left[indices], right=self.right[indices])

    def to(self, device: torch.device) -> FactoredDistances:
        return replace(self, left=self.left.to(device), right=self.right.to(device))

    def block(self, rows: slice, columns: slice) -> Tensor:
        """Return the (rows, columns) block of powered distances."""
        return self.left[rows] @ self.right[columns].T

    def root(self, powered: Tensor) -> Tensor:
        """Turn powered distances into distances."""
        return powered.clamp(min=0) ** (1 / self.power)

    def lower_blocks(self) -> Iterator[tuple[slice, slice]]:
        """Yield the rows and columns of each square block on or below the diagonal."""
        max_side = math.isqrt(budget(self.left.device) // _BYTES_PER_PAIR)  # The budget is in bytes.
        side = max(1, max_side // _STRIP_WIDTH) * _STRIP_WIDTH
        for first_row in range(0, len(self), side):
            for first_column in range(0, first_row + 1, side):
                yield slice(first_row, first_row + side), slice(first_column, first_column + side)


def densities(distances: FactoredDistances, cutoff: float, reach: float, density: Density) -> Tensor:
    """Return each point's local density, (n,), from the other points that are nearer than `reach`.

    A "gaussian" density is the sum of exp(-(d / cutoff)^2), and a "count" is the number with d < cutoff.
    """
    if density not in get_args(Density):
        raise unknown_name("density", density, get_args(Density))
    # From here on, distances are measured in units of the cutoff.
    max_limit = 1.0 if density == "count" else math.sqrt(_MAX_EXPONENT)
    limit = min(reach / cutoff, max_limit)
    options: dict[str, Any] = {"power": distances.power, "gaussian": density == "gaussian"}
    compute = _DENSITIES if _DENSITIES.runs_on(distances.left, **options) else _densities
    scaled = replace(distances, left=distances.left / cutoff**distances.power)
    return compute(scaled, limit, **options)


def _densities(distances: FactoredDistances, limit: float, power: int = 2, gaussian: bool = True) -> Tensor:
    """For each point, sum exp(-d^2), or 1 if not `gaussian`, over the other points with d < `limit`."""
    negated = replace(distances, left=-distances.left)
    sums = torch.zeros(len(distances), dtype=torch.float64, device=distances.left.device)
    for rows, columns in distances.lower_blocks():
        weights = negated.block(rows, columns)  # -d ** power
        if gaussian:
            if power == 1:
                weights.mul_(weights).neg_()
            weights.clamp_(-_MAX_EXPONENT - 1, 0).exp_()
            torch.threshold_(weights, math.exp(-(limit**2)), 0)
        else:
            weights.gt_(-(limit**power))
        if rows == columns:
            weights.fill_diagonal_(0)
        else:
            sums[columns] += weights.sum(0)  # This stands for the mirrored block above the diagonal.
        sums[rows] += weights.sum(1)
    return sums.to(distances.left.dtype)


def nearest_earlier(distances: FactoredDistances) -> tuple[Tensor, Tensor]:
    """For each point, find the nearest point of lower index. Return its distance and its index, both (n,).

    The first point has none, so it gets an infinite distance and the index 0.
    """
    compute = _NEAREST_EARLIER if _NEAREST_EARLIER.runs_on(distances.left) else _nearest_earlier
    minima, nearest = compute(distances)
    return distances.root(minima), nearest


def _nearest_earlier(distances: FactoredDistances) -> tuple[Tensor, Tensor]:
    minima = torch.full_like(distances.left[:, 0], math.inf)
    nearest = torch.zeros_like(minima, dtype=torch.int64)
    for rows, columns in distances.lower_blocks():
        block = distances.block(rows, columns)
        if rows == columns:
            block += torch.full_like(block, math.inf).triu_()  # Rule out the point itself and later ones.
        block_minima, block_nearest = _row_minima(block)
        is_nearer = block_minima < minima[rows]
        nearest[rows] = torch.where(is_nearer, block_nearest + columns.start, nearest[rows])
        minima[rows] = torch.minimum(block_minima, minima[rows])
    return minima, nearest


def _row_minima(block: Tensor) -> tuple[Tensor, Tensor]:
    """Return `block.min(1)`, but faster.

    `amin` is vectorized and `min` is not, so `amin` finds each row's best strip and `min` searches only that.
    """
    n_padding = -block.shape[1] % _STRIP_WIDTH
    if n_padding:
        block = pad(block, (0, n_padding), value=math.inf)
    strips = block.unflatten(1, (-1, _STRIP_WIDTH))
    best_strips = strips.amin(2).argmin(1)
    rows = torch.arange(len(block), device=block.device)
    minima, within_strip = strips[rows, best_strips].min(1)
    return minima, best_strips * _STRIP_WIDTH + within_strip


def _example(n_rows: int, width: int, generator: torch.Generator) -> FactoredDistances:
    """Make the input on which a kernel is compared with its PyTorch form.

    The powered distances are multiples of 1/16, which are exact, so rounding decides no tie and no limit.
    """
    n_points = n_rows + 64  # This is more than one of a kernel's blocks.
    # Two points then share fewer than four ones on average, whatever the width.
    fraction_of_ones = 2 / math.sqrt(width + 8)
    points = (torch.rand(n_points, width, generator=generator) < fraction_of_ones).float()
    return FactoredDistances(points / 16, points, power=2)


_EXAMPLE_LIMIT = 0.7  # This is the `limit` of `_densities`. Its square is no multiple of 1/16.
# A `Kernel` takes a label, the Triton form as "module.function", the PyTorch form and a maker of test inputs.
# Its `runs_on` says whether the Triton form can take a tensor, and agrees with the PyTorch form on that test.
_DENSITIES = Kernel(
    "densities", "pairs.densities", _densities, lambda *sizes: (_example(*sizes), _EXAMPLE_LIMIT)
)
_NEAREST_EARLIER = Kernel(
    "nearest denser points", "pairs.nearest_earlier", _nearest_earlier, lambda *sizes: (_example(*sizes),)
)
