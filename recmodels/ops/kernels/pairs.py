"""Triton kernels for the two reductions over all pairs of points in density peaks clustering.

`left @ right.T` holds the distances d between the points, or their squares. Each block of it is reduced as
soon as it is computed, so it never reaches memory. A program owns some rows and walks over the columns. There
are no atomic operations, so results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.distances import FactoredDistances
from recmodels.ops.kernels import LAUNCH_OPTIONS

# A program handles this many rows, columns and coordinates at a time. More would not fit in the registers.
ROWS = 64
COLUMNS = 32
LANES = 16  # the coordinates in one chunk of a row of `left` or `right`


@triton.jit
def _block(
    left: tl.tensor,
    right: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    n_chunks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Return a (ROWS, COLUMNS) block of `left @ right.T`. A row of either is `n_chunks` * LANES wide."""
    width = n_chunks * LANES
    lanes = tl.arange(0, LANES)[None, :]
    left += (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None] * width + lanes
    right += (first_column + tl.arange(0, COLUMNS)).to(tl.int64)[:, None] * width + lanes
    block = tl.zeros((ROWS, COLUMNS), tl.float32)
    chunk = 0
    while chunk < n_chunks:
        left_chunk = tl.load(left + chunk * LANES)
        right_chunk = tl.load(right + chunk * LANES)
        # Plain TF32 keeps only three digits, too few for close points, where |a|^2 - 2 a.b + |b|^2 cancels.
        block = tl.dot(left_chunk, tl.trans(right_chunk), block, input_precision="tf32x3")
        chunk += 1
    return block


@triton.jit(do_not_specialize=["n_points", "n_chunks"])
def densities_kernel(
    left: tl.tensor,
    right: tl.tensor,
    sums: tl.tensor,
    n_points: tl.tensor,
    n_chunks: tl.tensor,
    limit: tl.tensor,
    NEEDS_SQUARING: tl.constexpr,
    GAUSSIAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fill the (n_points,) `sums` with each point's density, from the other points with d < `limit`.

    A point adds exp(-d^2) if GAUSSIAN, and otherwise 1. `left` and `right` are (padded n_points, n_chunks *
    LANES), and their product is d if NEEDS_SQUARING, and otherwise d^2.
    """
    first_row = tl.program_id(0) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    terms = tl.zeros((ROWS, COLUMNS), tl.float32)
    first_column = 0
    while first_column < n_points:
        columns = first_column + tl.arange(0, COLUMNS)
        block = _block(left, right, first_row, first_column, n_chunks, ROWS, COLUMNS, LANES)
        squares = block * block if NEEDS_SQUARING else tl.maximum(block, 0.0)
        is_near = (squares < limit * limit) & (columns < n_points)[None, :]
        is_counted = is_near & (rows[:, None] != columns[None, :])
        terms += tl.where(is_counted, tl.exp(-squares) if GAUSSIAN else 1.0, 0.0)
        first_column += COLUMNS
    tl.store(sums + rows, tl.sum(terms, axis=1), rows < n_points)


def densities(distances: FactoredDistances, limit: float, power: int = 2, gaussian: bool = True) -> Tensor:
    """For each point, sum exp(-d^2), or 1 if not `gaussian`, over the other points with d < `limit`.

    `power` is 1 if `left @ right.T` holds d, and 2 if it holds d^2.
    """
    sums = distances.left.new_empty(len(distances))
    left = _padded(distances.left)
    right = _padded(distances.right)
    with torch.cuda.device_of(left):
        densities_kernel[(len(left) // ROWS,)](
            left, right, sums, len(distances), left.shape[1] // LANES, limit,
            NEEDS_SQUARING=power == 1, GAUSSIAN=gaussian,
            ROWS=ROWS, COLUMNS=COLUMNS, LANES=LANES, **LAUNCH_OPTIONS,
        )  # fmt: skip
    return sums


@triton.jit(do_not_specialize=["n_points", "n_chunks"])
def nearest_earlier_kernel(
    left: tl.tensor,
    right: tl.tensor,
    minima: tl.tensor,
    nearest: tl.tensor,
    n_points: tl.tensor,
    n_chunks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fill `minima` and `nearest` with each row's minimum left of the diagonal, and its column.

    Both are (n_points,). The matrix is `left @ right.T`, for two (padded n_points, n_chunks * LANES) tables.
    """
    # The last rows have the most work, so they go first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    best = tl.full((ROWS, COLUMNS), float("inf"), tl.float32)
    best_columns = tl.zeros((ROWS, COLUMNS), tl.int32)
    first_column = 0
    while first_column < first_row + ROWS:
        columns = first_column + tl.arange(0, COLUMNS)
        block = _block(left, right, first_row, first_column, n_chunks, ROWS, COLUMNS, LANES)
        is_better = (block < best) & (columns[None, :] < rows[:, None])
        best = tl.where(is_better, block, best)
        best_columns = tl.where(is_better, columns[None, :], best_columns)
        first_column += COLUMNS
    row_minima = tl.min(best, axis=1)
    tl.store(minima + rows, row_minima, rows < n_points)
    # Of the columns that tie for the minimum, the lowest wins.
    tied_columns = tl.where(best == row_minima[:, None], best_columns, n_points)
    tl.store(nearest + rows, tl.min(tied_columns, axis=1), rows < n_points)


def nearest_earlier(distances: FactoredDistances) -> tuple[Tensor, Tensor]:
    """Return each row's minimum of `left @ right.T` left of the diagonal, and its column, both (n,)."""
    minima = distances.left.new_empty(len(distances))
    left = _padded(distances.left)
    right = _padded(distances.right)
    nearest = torch.empty_like(minima, dtype=torch.int32)
    with torch.cuda.device_of(left):
        nearest_earlier_kernel[(len(left) // ROWS,)](
            left, right, minima, nearest, len(distances), left.shape[1] // LANES,
            ROWS=ROWS, COLUMNS=COLUMNS, LANES=LANES, **LAUNCH_OPTIONS,
        )  # fmt: skip
    return minima, nearest.long()


def _padded(points: Tensor) -> Tensor:
    """Pad with zeros to whole blocks, so that every load is whole and aligned."""
    return pad(points, (0, -points.shape[1] % LANES, 0, -len(points) % ROWS)).contiguous()
