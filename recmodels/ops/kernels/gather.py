"""Kernels that gather a dense row per sparse entry and reduce it at once, so that it never reaches memory.

A popular item has a thousand times the entries of a typical one, so a program per row would leave the GPU
waiting for a few. The entries are therefore also cut at every multiple of `CHUNK`. A first launch sums, for
each cut, the stretch from there to the next cut or the end of the row. A second sums each row up to its
first cut, and adds those carries. There are no atomics, so results repeat exactly.

Tables are padded to whole quads of 16 bytes, which a thread reads with one instruction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.kernels import OPTIONS, lanes_for
from recmodels.ops.sparse import SparseRows

CHUNK = 1024


@triton.jit(do_not_specialize=["quads"], do_not_specialize_on_alignment=["columns", "values"])
def row_sums_kernel(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    cut_rows: tl.tensor,
    carries: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    quads: tl.tensor,
    CARRIES: tl.constexpr,
    QUAD: tl.constexpr,
    CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
    BORDER: tl.constexpr,
) -> None:
    # A border is the last column. It is a scalar per entry, so the lanes hold only the others.
    program, last = tl.program_id(0), width - 1
    lanes = tl.program_id(1) * LANES + tl.arange(0, LANES)
    in_width = lanes < width

    if CARRIES:
        start = program * CHUNK
        row_end = tl.load(offsets + tl.load(cut_rows + program) + 1)
        stop = tl.minimum(start + CHUNK, row_end)
    else:
        start = tl.load(offsets + program)
        row_end = tl.load(offsets + program + 1)
        stop = tl.minimum(tl.cdiv(start, CHUNK) * CHUNK, row_end)

    terms, last_terms = tl.zeros((ENTRIES, LANES), tl.float32), tl.zeros((ENTRIES, 1), tl.float32)
    first = start
    while first < stop:
        entries = first + tl.arange(0, ENTRIES)[:, None]
        inside = entries < stop
        rows = table + tl.load(columns + entries, inside, 0).to(tl.int64) * (QUAD * quads)
        weights = tl.load(values + entries, inside, 0.0)
        wanted = inside & (lanes < QUAD * quads)[None, :]
        terms += tl.load(rows + lanes[None, :], wanted, 0.0).to(tl.float32) * weights
        if BORDER:
            last_terms += tl.load(rows + last, inside, 0.0).to(tl.float32) * weights
        first += ENTRIES
    total, last_total = tl.sum(terms, axis=0), tl.sum(last_terms)

    if CARRIES:
        sums = carries
    else:
        cut = tl.cdiv(start, CHUNK).to(tl.int64)
        while cut * CHUNK < row_end:
            total += tl.load(carries + cut * width + lanes, in_width, 0.0)
            if BORDER:
                last_total += tl.load(carries + cut * width + last)
            cut += 1

    place = program.to(tl.int64) * width
    tl.store(sums + place + lanes, total, in_width)
    if BORDER:
        tl.store(sums + place + last, last_total, tl.program_id(1) == 0)


def row_sums(matrix: SparseRows, table: Tensor, halved: bool = False) -> Tensor:
    """Per row, `sum value * x`, where x is an entry's row of `table`: if `halved`, as bfloat16."""
    n_rows, width = matrix.n_rows, table.shape[1]
    cut_rows = matrix.planned(("cuts", CHUNK), lambda: _cut_rows(matrix))
    sums, carries = table.new_empty(n_rows, width), table.new_empty(len(cut_rows), width)
    inputs = [tensor.contiguous() for tensor in matrix.parts()]
    table, (lanes, has_border) = _in_quads(table.bfloat16() if halved else table), lanes_for(width)
    quad = 16 // table.element_size()
    with torch.cuda.device_of(table):
        for is_first, programs in (True, len(cut_rows)), (False, n_rows):
            row_sums_kernel[programs, triton.cdiv(width - has_border, lanes)](
                *inputs, table, cut_rows, carries, sums, width, table.shape[1] // quad,
                CARRIES=is_first, QUAD=quad, CHUNK=CHUNK, ENTRIES=32, LANES=lanes, BORDER=has_border,
                num_warps=max(1, lanes // (4 * quad)), **OPTIONS,
            )  # fmt: skip
    return sums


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
    spare = -table.shape[1] % (16 // table.element_size())
    return (pad(table, (0, spare)) if spare else table).contiguous()
