"""Kernels for histories times items x items matrices, and for the sum of their squashed products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recmodels.ops.kernels import OPTIONS
from recmodels.ops.links import LinkLayout, layout_tensors
from recmodels.ops.sparse import SparseRows

_LINKS = 128  # that a program adds at once
_COLUMNS = 1024  # of a row, for one program


@triton.jit(
    do_not_specialize=["first_product", "n_products", "n_entries", "n_items"],
    do_not_specialize_on_alignment=["entry_rows", "sources", "weightings"],
)
def products_kernel(
    entry_rows: tl.tensor,
    sources: tl.tensor,
    weightings: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    layout: tl.tensor,
    sums: tl.tensor,
    first_product: tl.tensor,
    n_products: tl.tensor,
    n_entries: tl.tensor,
    n_items: tl.tensor,
    LINKS: tl.constexpr,
) -> None:
    # A program takes one entry of a history, so a long history keeps no program busy for long.
    entry = tl.program_id(0)
    product = first_product + tl.program_id(1)
    factor = tl.load(weightings + tl.load(layout + 2 * product + 1) * n_entries + entry)
    if factor != 0:
        row_sums = sums + (tl.load(entry_rows + entry) * n_products + product) * n_items
        source = tl.load(sources + entry)
        start = tl.load(offsets + source)
        stop = tl.load(offsets + source + 1)
        while start < stop:
            links = start + tl.arange(0, LINKS)
            inside = links < stop
            terms = factor * tl.load(weights + links, inside, 0.0)
            tl.atomic_add(row_sums + tl.load(targets + links, inside, 0), terms, inside, sem="relaxed")
            start += LINKS


def products(layout: LinkLayout, histories: SparseRows, weightings: Tensor, *matrices: SparseRows) -> Tensor:
    """(n_rows, n_products, n_items), with one launch for each matrix. Its products must be consecutive."""
    n_products, n_items = len(layout.products), matrices[0].n_columns
    sums = weightings.new_zeros(histories.n_rows, n_products, n_items)
    if not histories.n_entries:
        return sums
    inputs = histories.entry_rows(), histories.columns.contiguous(), weightings.contiguous()
    table = layout_tensors(layout, sums.device)[0]
    owners = [matrix for matrix, _ in layout.products]
    with torch.cuda.device_of(sums):
        for number, matrix in enumerate(matrices):
            if matrix.n_entries:
                products_kernel[histories.n_entries, owners.count(number)](
                    *inputs, *matrix.parts(), table, sums,
                    owners.index(number), n_products, histories.n_entries, n_items,
                    LINKS=_LINKS, num_warps=1, **OPTIONS,
                )  # fmt: skip
    return sums


@triton.jit(
    do_not_specialize=["n_planes", "n_terms", "n_columns"],
    do_not_specialize_on_alignment=["gains", "weights"],
)
def add_squashed_kernel(
    total: tl.tensor,
    values: tl.tensor,
    planes: tl.tensor,
    gains: tl.tensor,
    weights: tl.tensor,
    n_planes: tl.tensor,
    n_terms: tl.tensor,
    n_columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < n_columns
    sums = tl.load(total + row * n_columns + columns, inside, 0.0)
    term = 0
    while term < n_terms:
        gain = tl.load(gains + row * n_terms + term)
        if gain != 0:
            plane = tl.load(
                values + (row * n_planes + tl.load(planes + term)) * n_columns + columns, inside, 0.0
            )
            logs = tl.log(1 + gain * tl.abs(plane))
            sums += tl.load(weights + row * n_terms + term) * tl.where(plane < 0, -logs, logs)
        term += 1
    tl.store(total + row * n_columns + columns, sums, inside)


def add_squashed(total: Tensor, values: Tensor, planes: Tensor, gains: Tensor, weights: Tensor) -> Tensor:
    """See `ops.squashing.add_squashed`."""
    n_rows, n_planes, n_columns = values.shape
    with torch.cuda.device_of(total):
        add_squashed_kernel[n_rows, triton.cdiv(n_columns, _COLUMNS)](
            total, values.contiguous(), planes, gains.contiguous(), weights.contiguous(),
            n_planes, len(planes), n_columns, COLUMNS=_COLUMNS, **OPTIONS,
        )  # fmt: skip
    return total
