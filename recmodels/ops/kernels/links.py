"""Triton kernels that multiply histories by item-to-item matrices, and that sum the squashed products.

An entry of such a matrix is a link from a source item to a target item. A history is a sparse row of a user's
items, and a weighting gives each of them a weight, for example by recency. A product is one weighting of the
histories times one matrix. To squash a value v is to take sign(v) log(1 + gain |v|).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recmodels.ops.kernels import LAUNCH_OPTIONS
from recmodels.ops.link_features import LinkLayout, layout_tensors
from recmodels.ops.sparse import SparseRows

# These sizes are empirical. Larger ones need fewer steps or programs, and leave more lanes idle.
_LINKS_PER_STEP = 128
_COLUMNS_PER_PROGRAM = 1024


@triton.jit(
    do_not_specialize=["first_product", "n_products", "n_entries", "n_items"],
    do_not_specialize_on_alignment=["entry_rows", "sources", "weightings"],
)
def products_kernel(
    entry_rows: tl.tensor,
    sources: tl.tensor,
    weightings: tl.tensor,
    link_offsets: tl.tensor,
    targets: tl.tensor,
    link_weights: tl.tensor,
    product_table: tl.tensor,
    sums: tl.tensor,
    first_product: tl.tensor,
    n_products: tl.tensor,
    n_entries: tl.tensor,
    n_items: tl.tensor,
    LINKS: tl.constexpr,
) -> None:
    """Add the products of weighted histories with one CSR matrix to the (n_rows, n_products, n_items) `sums`.

    `entry_rows` and `sources` are (n_entries,), with the row and the item of each entry of the histories.
    `weightings` is (n_weightings, n_entries), and the (n_products, 2) `product_table` has each product's
    weighting in its second column. Program (e, p) adds the links of entry e to product `first_product` + p,
    so that a long history is spread over many programs.
    """
    entry = tl.program_id(0)
    product = first_product + tl.program_id(1)
    entry_weight = tl.load(weightings + tl.load(product_table + 2 * product + 1) * n_entries + entry)
    if entry_weight != 0:
        row_sums = sums + (tl.load(entry_rows + entry) * n_products + product) * n_items
        source = tl.load(sources + entry)
        start = tl.load(link_offsets + source)
        stop = tl.load(link_offsets + source + 1)
        while start < stop:
            links = start + tl.arange(0, LINKS)
            is_link = links < stop
            terms = entry_weight * tl.load(link_weights + links, is_link, 0.0)
            tl.atomic_add(row_sums + tl.load(targets + links, is_link, 0), terms, is_link, sem="relaxed")
            start += LINKS


def products(layout: LinkLayout, histories: SparseRows, weightings: Tensor, *matrices: SparseRows) -> Tensor:
    """Return the (n_rows, n_products, n_items) products that the `layout` lists.

    It gives each as the indices of a matrix and of a weighting. There is one launch for each matrix, so it
    must list each matrix's products consecutively.
    """
    n_products = len(layout.products)
    n_items = matrices[0].n_columns
    sums = weightings.new_zeros(histories.n_rows, n_products, n_items)
    if not histories.n_entries:
        return sums
    entries = histories.entry_rows(), histories.columns.contiguous(), weightings.contiguous()
    product_table, _, _ = layout_tensors(layout, sums.device)
    matrix_of_product = [matrix for matrix, _ in layout.products]
    with torch.cuda.device_of(sums):
        for index, matrix in enumerate(matrices):
            if matrix.n_entries:
                first_product = matrix_of_product.index(index)
                products_kernel[histories.n_entries, matrix_of_product.count(index)](
                    *entries, *matrix.parts(), product_table, sums,
                    first_product, n_products, histories.n_entries, n_items,
                    LINKS=_LINKS_PER_STEP, num_warps=1, **LAUNCH_OPTIONS,
                )  # fmt: skip
    return sums


@triton.jit(
    do_not_specialize=["n_channels", "n_terms", "n_columns"],
    do_not_specialize_on_alignment=["gains", "weights"],
)
def add_squashed_kernel(
    total: tl.tensor,
    values: tl.tensor,
    channels: tl.tensor,
    gains: tl.tensor,
    weights: tl.tensor,
    n_channels: tl.tensor,
    n_terms: tl.tensor,
    n_columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Add sum_t weights[r, t] sign(v) log(1 + gains[r, t] |v|) to total[r], with v = values[r, channels[t]].

    `total` is (n_rows, n_columns), `values` is (n_rows, n_channels, n_columns), and `gains` and `weights` are
    (n_rows, n_terms). Program (r, j) takes the j-th group of COLUMNS columns of row r.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < n_columns
    sums = tl.load(total + row * n_columns + columns, is_column, 0.0)
    term = 0
    while term < n_terms:
        gain = tl.load(gains + row * n_terms + term)
        if gain != 0:
            scores = tl.load(
                values + (row * n_channels + tl.load(channels + term)) * n_columns + columns, is_column, 0.0
            )
            logs = tl.log(1 + gain * tl.abs(scores))
            sums += tl.load(weights + row * n_terms + term) * tl.where(scores < 0, -logs, logs)
        term += 1
    tl.store(total + row * n_columns + columns, sums, is_column)


def add_squashed(total: Tensor, values: Tensor, channels: Tensor, gains: Tensor, weights: Tensor) -> Tensor:
    """Launch `add_squashed_kernel`, which changes `total` in place, and return `total`."""
    n_rows, n_channels, n_columns = values.shape
    with torch.cuda.device_of(total):
        add_squashed_kernel[n_rows, triton.cdiv(n_columns, _COLUMNS_PER_PROGRAM)](
            total, values.contiguous(), channels, gains.contiguous(), weights.contiguous(),
            n_channels, len(channels), n_columns, COLUMNS=_COLUMNS_PER_PROGRAM, **LAUNCH_OPTIONS,
        )  # fmt: skip
    return total
