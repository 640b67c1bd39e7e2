"""A small Cholesky factorization, both triangular solves and the draw, with the matrix held in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor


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
) -> None:
    lanes = tl.arange(0, LANES)
    rows, columns, inside = lanes[:, None], lanes[None, :], lanes < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH
    matrix = tl.load(precisions + (place + rows) * WIDTH + columns, (rows < WIDTH) & (columns < WIDTH), 0.0)
    matrix = tl.where(rows == columns, matrix * (1 + JITTER), matrix)
    halfway = tl.load(right_sides + place + lanes, inside, 0.0)

    # Column by column, `matrix` becomes L and `halfway` becomes L^-1 rhs.
    for k in range(WIDTH):
        column = tl.sum(tl.where(columns == k, matrix, 0.0), axis=1)
        inverse_pivot = 1 / tl.sqrt(tl.sum(tl.where(lanes == k, column, 0.0)))
        column = tl.where(lanes >= k, column * inverse_pivot, 0.0)
        matrix = tl.where(columns == k, column[:, None], matrix - column[:, None] * column[None, :])
        solved = tl.sum(tl.where(lanes == k, halfway, 0.0)) * inverse_pivot
        halfway = tl.where(lanes == k, solved, halfway - column * solved)

    mean = halfway
    draw = halfway + tl.load(noises + place + lanes, inside, 0.0)
    for from_last in range(WIDTH):
        k = WIDTH - 1 - from_last
        row = tl.sum(tl.where(rows == k, matrix, 0.0), axis=0)
        pivot = tl.sum(tl.where(lanes == k, row, 0.0))
        mean_k = tl.sum(tl.where(lanes == k, mean, 0.0)) / pivot
        draw_k = tl.sum(tl.where(lanes == k, draw, 0.0)) / pivot
        mean = tl.where(lanes == k, mean_k, mean - row * mean_k)
        draw = tl.where(lanes == k, draw_k, draw - row * draw_k)
    tl.store(means + place + lanes, mean, inside)
    tl.store(draws + place + lanes, draw, inside)


def solve_and_draw(precision: Tensor, rhs: Tensor, noise: Tensor, jitter: float) -> tuple[Tensor, Tensor]:
    mean, draw = rhs.new_empty(rhs.shape), rhs.new_empty(rhs.shape)
    inputs = [tensor.contiguous() for tensor in (precision, rhs, noise)]
    n_rows, width = rhs.shape
    lanes = triton.next_power_of_2(width)
    with torch.cuda.device_of(rhs):
        solve_and_draw_kernel[(n_rows,)](
            *inputs, mean, draw, WIDTH=width, JITTER=jitter, LANES=lanes, num_warps=1 if lanes <= 32 else 4
        )
    return mean, draw
