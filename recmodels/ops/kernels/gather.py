"""Triton kernels that gather a table's row for each sparse entry, and reduce it without storing it.

A popular item has a thousand times the entries of a typical one, so one program for each row would leave the
GPU waiting for a few. The entries are therefore also cut at every multiple of `CHUNK`. A first launch sums
the entries from each cut to the next cut or to the end of its row. A second sums each row up to its first
cut, and adds those partial sums. There are no atomic operations, so results repeat exactly.

A table's rows are padded to whole packets of 16 bytes, each of which a thread reads with one instruction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.kernels import LAUNCH_OPTIONS, lanes_for
from recmodels.ops.sparse import SparseRows

_PACKET_BYTES = 16
# These sizes are empirical. Larger ones need fewer programs or steps, and balance the load less well.
CHUNK = 1024
_ENTRIES_PER_STEP = 32
_PACKETS_PER_WARP = 4
_PAIRS_PER_PROGRAM = 128
_LANES_PER_PAIR = 16


@triton.jit(do_not_specialize=["n_packets"], do_not_specialize_on_alignment=["columns", "values"])
def row_sums_kernel(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    cut_rows: tl.tensor,
    partial_sums: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    n_packets: tl.tensor,
    IS_FIRST_LAUNCH: tl.constexpr,
    PACKET: tl.constexpr,
    CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
    HAS_EXTRA_COLUMN: tl.constexpr,
) -> None:
    """Multiply a CSR matrix by the (n_columns, n_packets * PACKET) `table`, of which `width` columns count.

    In the first launch, program (i, j) takes cut i, which lies in the row `cut_rows[i]`, and writes to the
    (n_cuts, width) `partial_sums`. In the second it takes row i, and writes to the (n_rows, width) `sums`.
    It covers the j-th group of LANES columns, and reads ENTRIES entries in a step. LANES is a power of two.
    With HAS_EXTRA_COLUMN, one column is left over, as with rank 32 plus a bias, and is summed as a scalar.
    """
    program = tl.program_id(0)
    last_column = width - 1
    lanes = tl.program_id(1) * LANES + tl.arange(0, LANES)
    in_width = lanes < width

    if IS_FIRST_LAUNCH:
        start = program * CHUNK
        row_end = tl.load(offsets + tl.load(cut_rows + program) + 1)
        stop = tl.minimum(start + CHUNK, row_end)
    else:
        start = tl.load(offsets + program)
        row_end = tl.load(offsets + program + 1)
        stop = tl.minimum(tl.cdiv(start, CHUNK) * CHUNK, row_end)

    terms = tl.zeros((ENTRIES, LANES), tl.float32)
    extra_terms = tl.zeros((ENTRIES, 1), tl.float32)
    first_entry = start
    while first_entry < stop:
        entries = first_entry + tl.arange(0, ENTRIES)[:, None]
        is_entry = entries < stop
        table_rows = table + tl.load(columns + entries, is_entry, 0).to(tl.int64) * (PACKET * n_packets)
        weights = tl.load(values + entries, is_entry, 0.0)
        mask = is_entry & (lanes < PACKET * n_packets)[None, :]
        terms += tl.load(table_rows + lanes[None, :], mask, 0.0).to(tl.float32) * weights
        if HAS_EXTRA_COLUMN:
            extra_terms += tl.load(table_rows + last_column, is_entry, 0.0).to(tl.float32) * weights
        first_entry += ENTRIES
    total = tl.sum(terms, axis=0)
    extra_total = tl.sum(extra_terms)

    if IS_FIRST_LAUNCH:
        sums = partial_sums
    else:
        cut = tl.cdiv(start, CHUNK).to(tl.int64)
        while cut * CHUNK < row_end:
            total += tl.load(partial_sums + cut * width + lanes, in_width, 0.0)
            if HAS_EXTRA_COLUMN:
                extra_total += tl.load(partial_sums + cut * width + last_column)
            cut += 1

    output_offset = program.to(tl.int64) * width
    tl.store(sums + output_offset + lanes, total, in_width)
    if HAS_EXTRA_COLUMN:
        tl.store(sums + output_offset + last_column, extra_total, tl.program_id(1) == 0)


def row_sums(matrix: SparseRows, table: Tensor, as_bfloat16: bool = False) -> Tensor:
    """Return `matrix @ table`, (n_rows, width). With `as_bfloat16`, the table is read at that precision."""
    width = table.shape[1]
    cut_rows = matrix.cached(("cuts", CHUNK), lambda: _cut_rows(matrix))
    sums = table.new_empty(matrix.n_rows, width)
    partial_sums = table.new_empty(len(cut_rows), width)
    csr = [tensor.contiguous() for tensor in matrix.parts()]  # These are offsets, columns and values.
    table = _padded_to_packets(table.bfloat16() if as_bfloat16 else table)
    packet_size = _PACKET_BYTES // table.element_size()
    n_lanes, has_extra_column = lanes_for(width)
    n_lane_groups = triton.cdiv(width - has_extra_column, n_lanes)
    n_warps = max(1, n_lanes // (_PACKETS_PER_WARP * packet_size))
    with torch.cuda.device_of(table):
        for is_first_launch, n_programs in (True, len(cut_rows)), (False, matrix.n_rows):
            row_sums_kernel[n_programs, n_lane_groups](
                *csr, table, cut_rows, partial_sums, sums, width, table.shape[1] // packet_size,
                IS_FIRST_LAUNCH=is_first_launch, PACKET=packet_size, CHUNK=CHUNK, ENTRIES=_ENTRIES_PER_STEP,
                LANES=n_lanes, HAS_EXTRA_COLUMN=has_extra_column, num_warps=n_warps, **LAUNCH_OPTIONS,
            )  # fmt: skip
    return sums


def _cut_rows(matrix: SparseRows) -> Tensor:
    """Return the row of every `CHUNK`-th entry."""
    cuts = torch.arange(0, matrix.n_entries, CHUNK, device=matrix.device, dtype=matrix.offsets.dtype)
    return torch.searchsorted(matrix.offsets, cuts, right=True, out_int32=True) - 1


@triton.jit(do_not_specialize=["n_pairs", "n_packets"])
def pair_dots_kernel(
    left: tl.tensor,
    left_rows: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    dots: tl.tensor,
    n_pairs: tl.tensor,
    n_packets: tl.tensor,
    PAIRS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Set `dots[n]` to the dot product of `left[left_rows[n]]` and `right[right_rows[n]]`, for n < n_pairs.

    Both tables are `n_packets` packets wide, of four floats each. A program takes PAIRS pairs.
    """
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    width = 4 * n_packets
    is_pair = pairs < n_pairs
    left_starts = tl.load(left_rows + pairs, is_pair, 0).to(tl.int64) * width
    right_starts = tl.load(right_rows + pairs, is_pair, 0).to(tl.int64) * width
    products = tl.zeros((PAIRS, LANES), tl.float32)
    lane_group = 0
    while lane_group * LANES < width:
        lanes = lane_group * LANES + tl.arange(0, LANES)
        mask = is_pair[:, None] & (lanes < width)[None, :]
        left_values = tl.load(left + left_starts[:, None] + lanes[None, :], mask, 0.0)
        products += left_values * tl.load(right + right_starts[:, None] + lanes[None, :], mask, 0.0)
        lane_group += 1
    tl.store(dots + pairs, tl.sum(products, axis=1), is_pair)


def pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    """Return the dot product of `left[left_rows[n]]` and `right[right_rows[n]]` for each n, (n_pairs,)."""
    n_pairs = len(left_rows)
    dots = left.new_empty(n_pairs)
    left = _padded_to_packets(left)
    right = _padded_to_packets(right)
    n_packets = left.shape[1] // (_PACKET_BYTES // torch.float32.itemsize)
    with torch.cuda.device_of(left):
        pair_dots_kernel[(triton.cdiv(n_pairs, _PAIRS_PER_PROGRAM),)](
            left, left_rows.contiguous(), right, right_rows.contiguous(), dots, n_pairs, n_packets,
            PAIRS=_PAIRS_PER_PROGRAM, LANES=_LANES_PER_PAIR, **LAUNCH_OPTIONS,
        )  # fmt: skip
    return dots


def _padded_to_packets(table: Tensor) -> Tensor:
    packet_size = _PACKET_BYTES // table.element_size()
    n_padding = -table.shape[1] % packet_size
    if n_padding:
        table = pad(table, (0, n_padding))
    return table.contiguous()
