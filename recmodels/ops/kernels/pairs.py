"""Kernels that reduce each block of `left @ right.T` as soon as it is made, so that it never reaches memory.

A program owns some rows and walks over the columns. There are no atomics, so results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64


@triton.jit
def _load_rows(
    matrix: tl.tensor, rows: tl.tensor, n: tl.tensor, width: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    inside = (rows < n)[:, None] & (lanes < width)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * width + lanes[None, :], inside, 0.0)


@triton.jit
def densities_kernel(
    left: tl.tensor,
    right: tl.tensor,
    sums: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    SQUARE: tl.constexpr,
    GAUSSIAN: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own = _load_rows(left, rows, n, width, LANES)
    terms = tl.zeros((BLOCK, BLOCK), tl.float32)
    first = 0
    while first < n:
        columns = first + tl.arange(0, BLOCK)
        # Plain TF32 keeps three digits, and a short distance is the difference of two long ones.
        gaps = tl.dot(own, tl.trans(_load_rows(right, columns, n, width, LANES)), input_precision="tf32x3")
        squares = gaps * gaps if SQUARE else tl.maximum(gaps, 0.0)
        counted = (squares < limit * limit) & (columns < n)[None, :] & (rows[:, None] != columns[None, :])
        terms += tl.where(counted, tl.exp(-squares) if GAUSSIAN else 1.0, 0.0)
        first += BLOCK
    tl.store(sums + rows, tl.sum(terms, axis=1), rows < n)


def densities(left: Tensor, right: Tensor, power: int, limit: float, gaussian: bool) -> Tensor:
    """With d ** power = left @ right.T: the sum of exp(-d^2), or of 1, over other points with d < limit."""
    sums = left.new_empty(len(left))
    with torch.cuda.device_of(left):
        densities_kernel[(triton.cdiv(len(left), BLOCK),)](
            left.contiguous(), right.contiguous(), sums, *left.shape, limit,
            SQUARE=power == 1, GAUSSIAN=gaussian, BLOCK=BLOCK, LANES=_lanes(left),
        )  # fmt: skip
    return sums


@triton.jit
def nearest_earlier_kernel(
    left: tl.tensor,
    right: tl.tensor,
    least: tl.tensor,
    nearest: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    # The last rows have the most work, so they go first.
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK
    rows = top + tl.arange(0, BLOCK)
    own = _load_rows(left, rows, n, width, LANES)
    best = tl.full((BLOCK, BLOCK), float("inf"), tl.float32)
    best_columns = tl.zeros((BLOCK, BLOCK), tl.int32)
    first = 0
    while first <= top:
        columns = first + tl.arange(0, BLOCK)
        gaps = tl.dot(own, tl.trans(_load_rows(right, columns, n, width, LANES)), input_precision="tf32x3")
        better = (gaps < best) & (columns[None, :] < rows[:, None])
        best = tl.where(better, gaps, best)
        best_columns = tl.where(better, columns[None, :], best_columns)
        first += BLOCK
    lowest = tl.min(best, axis=1)
    tl.store(least + rows, lowest, rows < n)
    tl.store(nearest + rows, tl.min(tl.where(best == lowest[:, None], best_columns, n), axis=1), rows < n)


def nearest_earlier(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's least entry of `left @ right.T` below the diagonal, and the first column that has it."""
    least = left.new_empty(len(left))
    nearest = torch.empty_like(least, dtype=torch.int32)
    with torch.cuda.device_of(left):
        nearest_earlier_kernel[(triton.cdiv(len(left), BLOCK),)](
            left.contiguous(),
            right.contiguous(),
            least,
            nearest,
            *left.shape,
            BLOCK=BLOCK,
            LANES=_lanes(left),
        )
    return least, nearest.long()


def _lanes(left: Tensor) -> int:
    return max(16, triton.next_power_of_2(left.shape[1]))
