"""A small Cholesky factorization, both triangular solves and the draw, with the matrix held in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recmodels.ops.kernels import OPTIONS, lanes_for


@triton.jit
def _load_square(
    cells: tl.tensor, STRIDE: tl.constexpr, SIDE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Each thread gets four neighbouring cells, aligned or not. Sums along a row then take few shuffles."""
    rows = tl.arange(0, LANES)[:, None]
    if STRIDE % 4 == 0:
        columns = tl.arange(0, LANES)[None, :]
        return tl.load(cells + rows * STRIDE + columns, (rows < SIDE) & (columns < SIDE), 0.0)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        quads = 4 * tl.arange(0, LANES // 4)[None, :]
        cells += rows * STRIDE + quads
        left = tl.where(rows < SIDE, SIDE - quads, 0)
        even = tl.join(tl.load(cells, left > 0, 0.0), tl.load(cells + 2, left > 2, 0.0))
        odd = tl.join(tl.load(cells + 1, left > 1, 0.0), tl.load(cells + 3, left > 3, 0.0))
        return tl.reshape(tl.join(even, odd), (LANES, LANES))


@triton.jit
def solve_and_draw_kernel(
    precisions: tl.tensor,
    right_sides: tl.tensor,
    noises: tl.tensor,
    means: tl.tensor,
    draws: tl.tensor,
    WIDTH: tl.constexpr,
    JITTER: tl.constexpr,
    LANES: tl.constexpr,
    BORDER: tl.constexpr,
) -> None:
    # A border is the first coordinate. It is eliminated on the way in, so the lanes hold only the others.
    lanes = tl.arange(0, LANES)
    rows, columns, inside = lanes[:, None], lanes[None, :], lanes < WIDTH - BORDER
    start = tl.program_id(0).to(tl.int64) * WIDTH
    place = start + BORDER
    matrix = _load_square(precisions + place * WIDTH + BORDER, WIDTH, WIDTH - BORDER, LANES)
    matrix = tl.where(rows == columns, matrix * (1 + JITTER), matrix)
    halfway = tl.load(right_sides + place + lanes, inside, 0.0)
    if BORDER:
        corner = tl.sqrt(tl.load(precisions + start * WIDTH) * (1 + JITTER))
        border = tl.load(precisions + start * WIDTH + 1 + lanes) / corner
        first = tl.load(right_sides + start) / corner
        matrix -= border[:, None] * border[None, :]
        halfway -= border * first

    # Column by column, `matrix` becomes L and `halfway` becomes L^-1 rhs.
    for k in range(WIDTH - BORDER):
        column = tl.sum(tl.where(columns == k, matrix, 0.0), axis=1)
        inverse_pivot = 1 / tl.sqrt(tl.sum(tl.where(lanes == k, column, 0.0)))
        column = tl.where(lanes >= k, column * inverse_pivot, 0.0)
        matrix = tl.where(columns == k, column[:, None], matrix - column[:, None] * column[None, :])
        solved = tl.sum(tl.where(lanes == k, halfway, 0.0)) * inverse_pivot
        halfway = tl.where(lanes == k, solved, halfway - column * solved)

    mean = halfway
    draw = halfway + tl.load(noises + place + lanes, inside, 0.0)
    for from_last in range(WIDTH - BORDER):
        k = WIDTH - BORDER - 1 - from_last
        row = tl.sum(tl.where(rows == k, matrix, 0.0), axis=0)
        pivot = tl.sum(tl.where(lanes == k, row, 0.0))
        mean_k = tl.sum(tl.where(lanes == k, mean, 0.0)) / pivot
        draw_k = tl.sum(tl.where(lanes == k, draw, 0.0)) / pivot
        mean = tl.where(lanes == k, mean_k, mean - row * mean_k)
        draw = tl.where(lanes == k, draw_k, draw - row * draw_k)
    tl.store(means + place + lanes, mean, inside)
    tl.store(draws + place + lanes, draw, inside)
    if BORDER:
        tl.store(means + start, (first - tl.sum(border * mean)) / corner)
        tl.store(draws + start, (first + tl.load(noises + start) - tl.sum(border * draw)) / corner)


def solve_and_draw(precision: Tensor, rhs: Tensor, noise: Tensor, jitter: float) -> tuple[Tensor, Tensor]:
    mean, draw = rhs.new_empty(rhs.shape), rhs.new_empty(rhs.shape)
    inputs = [tensor.contiguous() for tensor in (precision, rhs, noise)]
    n_rows, width = rhs.shape
    lanes, has_border = lanes_for(width)
    with torch.cuda.device_of(rhs):
        solve_and_draw_kernel[(n_rows,)](
            *inputs, mean, draw,
            WIDTH=width, JITTER=jitter, LANES=lanes, BORDER=int(has_border),
            num_warps=1 if lanes <= 32 else 4, **OPTIONS,
        )  # fmt: skip
    return mean, draw
