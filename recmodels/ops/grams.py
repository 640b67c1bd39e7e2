"""Builds the normal equations of a separate least-squares problem for each row of a sparse matrix.

A tile is a run of rows whose work fits in the device's memory `budget`. A row's degree counts its entries.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.packing import Packing
from recmodels.ops.sparse import SparseRows, bag_sums
from recmodels.ops.tiles import budget, tiles

# Rows are padded to a power of this, so padding adds about a quarter at most to a row's length.
_BUCKET_RATIO = 1.25
# These are generous estimates of working memory. They set the heights of the tiles.
_BYTES_PER_GRAM_CELL = 16
_BYTES_PER_GATHERED_VALUE = 64


def normal_equations(rows: SparseRows, features: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield (tile, G, h) for tiles of rows, where `G_r = sum x_c x_c^T` and `h_r = sum value_rc x_c`.

    The sums run over the entries of row r, and `x_c` is row c of the (n_columns, width) `features`.
    G is (rows in the tile, width, width) and h is (rows in the tile, width). The caller may overwrite both.
    """
    width = features.shape[1]
    columns_repeat = rows.n_entries > len(features)
    outer_product_bytes = 2 * features.numel() * width  # Half of each product is kept, in float32.
    if columns_repeat and outer_product_bytes <= budget(rows.device):
        grams_of = _grams_from_outer_products(features)
    else:
        grams_of = partial(_grams_from_buckets, features)
    for tile in tiles(rows.n_rows, _BYTES_PER_GRAM_CELL * width**2, rows.device):
        tile_rows = rows[tile]
        yield tile, grams_of(tile_rows), tile_rows @ features


def _grams_from_outer_products(features: Tensor) -> Callable[[SparseRows], Tensor]:
    """Return a function that sums precomputed x x^T. With few enough columns, that beats multiplying."""
    packing = Packing(features.shape[1], features.device)
    products = packing.outer(features)  # Each is packed as its upper triangle.
    # For each row, `bag_sums` adds up the products at its columns, as `embedding_bag` would.
    return lambda rows: packing.unpack(bag_sums(rows.columns, rows.offsets, products))


def _grams_from_buckets(features: Tensor, rows: SparseRows) -> Tensor:
    """Pad rows of similar degree to one length, and multiply each such bucket as a batch."""
    width = features.shape[1]
    device = rows.device
    if rows.n_rows == 1:  # Most requests to a served model have one row.
        gathered = features.index_select(0, rows.columns)
        return (gathered.T @ gathered)[None]
    grams = features.new_zeros(rows.n_rows, width, width)
    if not rows.n_entries:
        return grams
    # The padding points at an extra row of zeros, which adds nothing to a Gram matrix.
    padded_features = pad(features, (0, 0, 0, 1))
    degrees = rows.degrees()
    for length, bucket in rows.cached("buckets", lambda: _buckets(rows)):
        positions = torch.arange(length, device=device, dtype=torch.int32)
        for tile in tiles(len(bucket), _BYTES_PER_GATHERED_VALUE * length * width, device):
            tile_rows = bucket[tile]
            entries = (rows.offsets[tile_rows, None] + positions).clamp_(max=rows.n_entries - 1)
            is_padding = positions >= degrees[tile_rows, None]
            columns = rows.columns[entries].masked_fill_(is_padding, len(features))
            gathered = padded_features.index_select(0, columns.flatten()).view(len(tile_rows), length, width)
            grams[tile_rows] = gathered.mT @ gathered
    return grams


def _buckets(rows: SparseRows) -> list[tuple[int, Tensor]]:
    """Return each padded length, with the indices of the rows that are padded to it."""
    degrees = rows.host_offsets().diff()
    exponents = (degrees.clamp(min=1).double().log() / math.log(_BUCKET_RATIO)).ceil()
    lengths = (_BUCKET_RATIO**exponents).ceil().long().maximum(degrees)
    lengths, order = lengths.sort(stable=True)
    distinct_lengths, sizes = lengths.unique_consecutive(return_counts=True)
    buckets = order.to(rows.device).split(sizes.tolist())
    return list(zip(distinct_lengths.tolist(), buckets, strict=True))
