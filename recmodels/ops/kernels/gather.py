"""Kernels that gather a dense row per sparse entry and reduce it at once, so that it never reaches memory.

A popular item has a thousand times the entries of a typical one, so a program per row would leave the GPU
waiting for a few. The entries are therefore also cut at every multiple of `CHUNK`. A first launch sums, for
each cut, the stretch from there to the next cut or the end of the row. A second sums each row up to its
first cut, and adds those carries. There are no atomics, so results repeat exactly.

Tables are padded to whole quads of four floats, which a thread reads with one instruction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.kernels import MOST_LANES, OPTIONS, lanes_for
from recmodels.ops.sparse import SparseRows

CHUNK = 1024


@triton.jit(do_not_specialize=["quads"], do_not_specialize_on_alignment=["columns", "values"])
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
    quads: tl.tensor,
    CARRIES: tl.constexpr,
    WITH_GRAM: tl.constexpr,
    CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
    BORDER: tl.constexpr,
) -> None:
    # A border is the last column. It is a scalar per entry, so the lanes hold only the others.
    program, last = tl.program_id(0), width - 1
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

    terms, edge_terms = tl.zeros((ENTRIES, LANES), tl.float32), tl.zeros((ENTRIES, LANES), tl.float32)
    last_terms, corner_terms = tl.zeros((ENTRIES, 1), tl.float32), tl.zeros((ENTRIES, 1), tl.float32)
    gram = tl.zeros((LANES, LANES), tl.float32)
    first = start
    while first < stop:
        entries = first + tl.arange(0, ENTRIES)[:, None]
        inside = entries < stop
        rows = table + tl.load(columns + entries, inside, 0).to(tl.int64) * (4 * quads)
        x = tl.load(rows + lanes[None, :], inside & (lanes < 4 * quads)[None, :], 0.0)
        weights = tl.load(values + entries, inside, 0.0)
        terms += x * weights
        if WITH_GRAM:
            # Plain TF32 keeps three digits, too few to factorize the result or to read errors from it.
            gram = tl.dot(tl.trans(x), x, gram, input_precision="tf32x3")
        if BORDER:
            x_last = tl.load(rows + last, inside, 0.0)
            last_terms += x_last * weights
            if WITH_GRAM:
                edge_terms += x * x_last
                corner_terms += x_last * x_last
        first += ENTRIES
    total, edge = tl.sum(terms, axis=0), tl.sum(edge_terms, axis=0)
    last_total, corner = tl.sum(last_terms), tl.sum(corner_terms)

    if CARRIES:
        sums, grams = carried_sums, carried_grams
    else:
        cut = tl.cdiv(start, CHUNK).to(tl.int64)
        while cut * CHUNK < row_end:
            total += tl.load(carried_sums + cut * width + lanes, in_width, 0.0)
            if WITH_GRAM:
                gram += tl.load(carried_grams + cut * width * width + cells, in_square, 0.0)
            if BORDER:
                last_total += tl.load(carried_sums + cut * width + last)
                if WITH_GRAM:
                    edge += tl.load(carried_grams + (cut * width + last) * width + lanes)
                    corner += tl.load(carried_grams + (cut * width + last) * width + last)
            cut += 1

    place = program.to(tl.int64) * width
    tl.store(sums + place + lanes, total, in_width)
    if WITH_GRAM:
        tl.store(grams + place * width + cells, gram, in_square)
    if BORDER:
        tl.store(sums + place + last, last_total, tl.program_id(1) == 0)
        if WITH_GRAM:
            tl.store(grams + (place + last) * width + lanes, edge)
            tl.store(grams + (place + lanes) * width + last, edge)
            tl.store(grams + (place + last) * width + last, corner)


def row_sums(matrix: SparseRows, table: Tensor, with_gram: bool = False) -> tuple[Tensor, ...]:
    """Per row, `sum value * x` and, if asked, `sum x x^T`, where x is an entry's row of `table`."""
    n_rows, width = matrix.n_rows, table.shape[1]
    cut_rows = matrix.planned(("cuts", CHUNK), lambda: _cut_rows(matrix))
    side = width if with_gram else 0
    sums, carried_sums = table.new_empty(n_rows, width), table.new_empty(len(cut_rows), width)
    grams, carried_grams = table.new_empty(n_rows, side, side), table.new_empty(len(cut_rows), side, side)
    inputs = [tensor.contiguous() for tensor in (matrix.offsets, matrix.columns, matrix.values)]
    table, (lanes, has_border) = _in_quads(table), lanes_for(width)
    entries = 16 if with_gram and width > MOST_LANES else 32  # at a time; more would spill the registers
    with torch.cuda.device_of(table):
        for carries, programs in (True, len(cut_rows)), (False, n_rows):
            row_sums_kernel[programs, triton.cdiv(width - has_border, lanes)](
                *inputs, table, cut_rows, carried_sums, carried_grams, sums, grams,
                width, table.shape[1] // 4,
                CARRIES=carries, WITH_GRAM=with_gram, CHUNK=CHUNK, ENTRIES=entries, LANES=lanes,
                BORDER=has_border, num_warps=lanes // 16, **OPTIONS,
            )  # fmt: skip
    return (sums, grams) if with_gram else (sums,)


def _cut_rows(matrix: SparseRows) -> Tensor:
    cuts = torch.arange(0, matrix.n_entries, CHUNK, device=matrix.device, dtype=matrix.offsets.dtype)
    return torch.searchsorted(matrix.offsets, cuts, right=True, out_int32=True) - 1


@triton.jit(do_not_specialize=["n_pairs", "quads"])
def pair_dots_kernel(
    left: tl.tensor,
    left_rows: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    dots: tl.tensor,
    n_pairs: tl.tensor,
    quads: tl.tensor,
    PAIRS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    pairs, width = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS), 4 * quads
    inside = pairs < n_pairs
    left_starts = tl.load(left_rows + pairs, inside, 0).to(tl.int64) * width
    right_starts = tl.load(right_rows + pairs, inside, 0).to(tl.int64) * width
    products = tl.zeros((PAIRS, LANES), tl.float32)
    trip = 0
    while trip * LANES < width:
        lanes = trip * LANES + tl.arange(0, LANES)
        wanted = inside[:, None] & (lanes < width)[None, :]
        from_left = tl.load(left + left_starts[:, None] + lanes[None, :], wanted, 0.0)
        products += from_left * tl.load(right + right_starts[:, None] + lanes[None, :], wanted, 0.0)
        trip += 1
    tl.store(dots + pairs, tl.sum(products, axis=1), inside)


def pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    dots, left, right = left.new_empty(len(left_rows)), _in_quads(left), _in_quads(right)
    with torch.cuda.device_of(left):
        pair_dots_kernel[(triton.cdiv(len(dots), 128),)](
            left, left_rows.contiguous(), right, right_rows.contiguous(), dots, len(dots), left.shape[1] // 4,
            PAIRS=128, LANES=16, **OPTIONS,
        )  # fmt: skip
    return dots


def _in_quads(table: Tensor) -> Tensor:
    spare = -table.shape[1] % 4
    return (pad(table, (0, spare)) if spare else table).contiguous()
