"""Kernels that reduce each block of `left @ right.T` as soon as it is made, so that it never reaches memory.

A program owns some rows and walks over the columns. There are no atomics, so results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.distances import Gaps
from recmodels.ops.kernels import OPTIONS

# Rows, columns and coordinates at a time. More would not fit in the registers.
BLOCK, COLUMNS, LANES = 64, 32, 16


@triton.jit
def _block(
    left: tl.tensor, right: tl.tensor, top: tl.tensor, first: tl.tensor, trips: tl.tensor,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    width, lanes = trips * LANES, tl.arange(0, LANES)[None, :]
    left += (top + tl.arange(0, BLOCK)).to(tl.int64)[:, None] * width + lanes
    right += (first + tl.arange(0, COLUMNS)).to(tl.int64)[:, None] * width + lanes
    gaps = tl.zeros((BLOCK, COLUMNS), tl.float32)
    trip = 0
    while trip < trips:
        own, others = tl.load(left + trip * LANES), tl.load(right + trip * LANES)
        # Plain TF32 keeps three digits, and a short distance is the difference of two long ones.
        gaps = tl.dot(own, tl.trans(others), gaps, input_precision="tf32x3")
        trip += 1
    return gaps


@triton.jit(do_not_specialize=["n", "trips"])
def densities_kernel(
    left: tl.tensor,
    right: tl.tensor,
    sums: tl.tensor,
    n: tl.tensor,
    trips: tl.tensor,
    limit: tl.tensor,
    SQUARE: tl.constexpr,
    GAUSSIAN: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    top = tl.program_id(0) * BLOCK
    rows = top + tl.arange(0, BLOCK)
    terms = tl.zeros((BLOCK, COLUMNS), tl.float32)
    first = 0
    while first < n:
        columns = first + tl.arange(0, COLUMNS)
        gaps = _block(left, right, top, first, trips, BLOCK, COLUMNS, LANES)
        squares = gaps * gaps if SQUARE else tl.maximum(gaps, 0.0)
        counted = (squares < limit * limit) & (columns < n)[None, :] & (rows[:, None] != columns[None, :])
        terms += tl.where(counted, tl.exp(-squares) if GAUSSIAN else 1.0, 0.0)
        first += COLUMNS
    tl.store(sums + rows, tl.sum(terms, axis=1), rows < n)


def densities(gaps: Gaps, limit: float, power: int = 2, gaussian: bool = True) -> Tensor:
    sums, left, right = gaps.left.new_empty(len(gaps)), _in_blocks(gaps.left), _in_blocks(gaps.right)
    with torch.cuda.device_of(left):
        densities_kernel[(len(left) // BLOCK,)](
            left, right, sums, len(gaps), left.shape[1] // LANES, limit,
            SQUARE=power == 1, GAUSSIAN=gaussian, BLOCK=BLOCK, COLUMNS=COLUMNS, LANES=LANES, **OPTIONS,
        )  # fmt: skip
    return sums


@triton.jit(do_not_specialize=["n", "trips"])
def nearest_earlier_kernel(
    left: tl.tensor,
    right: tl.tensor,
    least: tl.tensor,
    nearest: tl.tensor,
    n: tl.tensor,
    trips: tl.tensor,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    # The last rows have the most work, so they go first.
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK
    rows = top + tl.arange(0, BLOCK)
    best = tl.full((BLOCK, COLUMNS), float("inf"), tl.float32)
    best_columns = tl.zeros((BLOCK, COLUMNS), tl.int32)
    first = 0
    while first < top + BLOCK:
        columns = first + tl.arange(0, COLUMNS)
        gaps = _block(left, right, top, first, trips, BLOCK, COLUMNS, LANES)
        better = (gaps < best) & (columns[None, :] < rows[:, None])
        best = tl.where(better, gaps, best)
        best_columns = tl.where(better, columns[None, :], best_columns)
        first += COLUMNS
    lowest = tl.min(best, axis=1)
    tl.store(least + rows, lowest, rows < n)
    tl.store(nearest + rows, tl.min(tl.where(best == lowest[:, None], best_columns, n), axis=1), rows < n)


def nearest_earlier(gaps: Gaps) -> tuple[Tensor, Tensor]:
    least, left, right = gaps.left.new_empty(len(gaps)), _in_blocks(gaps.left), _in_blocks(gaps.right)
    nearest = torch.empty_like(least, dtype=torch.int32)
    with torch.cuda.device_of(left):
        nearest_earlier_kernel[(len(left) // BLOCK,)](
            left, right, least, nearest, len(gaps), left.shape[1] // LANES,
            BLOCK=BLOCK, COLUMNS=COLUMNS, LANES=LANES, **OPTIONS,
        )  # fmt: skip
    return least, nearest.long()


def _in_blocks(points: Tensor) -> Tensor:
    """Padded with zeros, so that every load is whole and aligned."""
    return pad(points, (0, -points.shape[1] % LANES, 0, -len(points) % BLOCK)).contiguous()
