"""Kernels that gather a dense row per sparse entry and reduce it at once, so that it never reaches memory.

A popular item has a thousand times the entries of a typical one, so a program per row would leave the GPU
waiting for a few. The entries are therefore also cut at every multiple of `CHUNK`. A first launch sums, for
each cut, the stretch from there to the next cut or the end of the row. A second sums each row up to its
first cut, and adds those carries. There are no atomics, so results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 1024


@triton.jit
def row_sums_kernel(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    cut_rows: tl.tensor,
    carried_sums: tl.tensor,
    carried_grams: tl.tensor,
    sums: tl.tensor,
    grams: tl.tensor,
    width: tl.tensor,
    CARRIES: tl.constexpr,
    WITH_GRAM: tl.constexpr,
    CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    lanes = tl.program_id(1) * LANES + tl.arange(0, LANES)
    in_width = lanes < width
    cells = lanes[:, None] * width + lanes[None, :]
    in_square = in_width[:, None] & in_width[None, :]

    if CARRIES:
        start = program * CHUNK
        row_end = tl.load(offsets + tl.load(cut_rows + program) + 1)
        stop = tl.minimum(start + CHUNK, row_end)
    else:
        start = tl.load(offsets + program)
        row_end = tl.load(offsets + program + 1)
        stop = tl.minimum(tl.cdiv(start, CHUNK) * CHUNK, row_end)

    terms = tl.zeros((ENTRIES, LANES), tl.float32)
    gram = tl.zeros((LANES, LANES), tl.float32)
    first = start
    while first < stop:
        entries = first + tl.arange(0, ENTRIES)
        inside = entries < stop
        rows = tl.load(columns + entries, inside, 0).to(tl.int64)
        x = tl.load(table + rows[:, None] * width + lanes[None, :], inside[:, None] & in_width[None, :], 0.0)
        terms += x * tl.load(values + entries, inside, 0.0)[:, None]
        if WITH_GRAM:
            # Plain TF32 keeps three digits, too few to factorize the result or to read errors from it.
            gram = tl.dot(tl.trans(x), x, gram, input_precision="tf32x3")
        first += ENTRIES
    total = tl.sum(terms, axis=0)

    place = program.to(tl.int64) * width
    if CARRIES:
        tl.store(carried_sums + place + lanes, total, in_width)
        if WITH_GRAM:
            tl.store(carried_grams + place * width + cells, gram, in_square)
    else:
        cut = tl.cdiv(start, CHUNK).to(tl.int64)
        while cut * CHUNK < row_end:
            total += tl.load(carried_sums + cut * width + lanes, in_width, 0.0)
            if WITH_GRAM:
                gram += tl.load(carried_grams + cut * width * width + cells, in_square, 0.0)
            cut += 1
        tl.store(sums + place + lanes, total, in_width)
        if WITH_GRAM:
            tl.store(grams + place * width + cells, gram, in_square)


def row_sums(
    offsets: Tensor, columns: Tensor, values: Tensor, table: Tensor, with_gram: bool
) -> tuple[Tensor, Tensor]:
    """Per row, `sum value * x` and (if asked, else empty) `sum x x^T`, with x an entry's row of `table`."""
    n_rows, width = len(offsets) - 1, table.shape[1]
    cuts = torch.arange(0, len(columns), CHUNK, device=table.device, dtype=offsets.dtype)
    cut_rows = torch.searchsorted(offsets, cuts, right=True, out_int32=True) - 1
    side = width if with_gram else 0
    sums, carried_sums = table.new_empty(n_rows, width), table.new_empty(len(cuts), width)
    grams, carried_grams = table.new_empty(n_rows, side, side), table.new_empty(len(cuts), side, side)
    inputs = [tensor.contiguous() for tensor in (offsets, columns, values, table)]
    lanes = min(max(16, triton.next_power_of_2(width)), 64)
    with torch.cuda.device_of(table):
        for carries, programs in (True, len(cuts)), (False, n_rows):
            row_sums_kernel[programs, triton.cdiv(width, lanes)](
                *inputs, cut_rows, carried_sums, carried_grams, sums, grams, width,
                CARRIES=carries, WITH_GRAM=with_gram, CHUNK=CHUNK, ENTRIES=32, LANES=lanes,
                num_warps=lanes // 16,
            )  # fmt: skip
    return sums, grams


@triton.jit
def pair_dots_kernel(
    left: tl.tensor,
    left_rows: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    dots: tl.tensor,
    n_pairs: tl.tensor,
    width: tl.tensor,
    PAIRS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    inside = pairs < n_pairs
    left_starts = tl.load(left_rows + pairs, inside, 0).to(tl.int64) * width
    right_starts = tl.load(right_rows + pairs, inside, 0).to(tl.int64) * width
    products = tl.zeros((PAIRS, LANES), tl.float32)
    first = 0
    while first < width:
        lanes = first + tl.arange(0, LANES)
        wanted = inside[:, None] & (lanes < width)[None, :]
        from_left = tl.load(left + left_starts[:, None] + lanes[None, :], wanted, 0.0)
        products += from_left * tl.load(right + right_starts[:, None] + lanes[None, :], wanted, 0.0)
        first += LANES
    tl.store(dots + pairs, tl.sum(products, axis=1), inside)


def pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    dots = left.new_empty(len(left_rows))
    inputs = [tensor.contiguous() for tensor in (left, left_rows, right, right_rows)]
    with torch.cuda.device_of(left):
        pair_dots_kernel[(triton.cdiv(len(dots), 64),)](
            *inputs, dots, len(dots), left.shape[1], PAIRS=64, LANES=32
        )
    return dots
