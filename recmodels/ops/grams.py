"""The normal equations of each row of a sparse matrix."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.packing import Packing
from recmodels.ops.sparse import SparseRows, bag_sums
from recmodels.ops.tiles import budget, tiles

_BUCKET_RATIO = 1.25  # padding adds at most a quarter to a row


def normal_equations(rows: SparseRows, features: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield (tile, G, h) for tiles of rows, where `G_r = sum x_c x_c^T` and `h_r = sum value_rc x_c`.

    The sums run over the row's entries, and `x_c` is `features[c]`. The caller may overwrite G and h.
    """
    width = features.shape[1]
    is_reused = rows.n_entries > len(features)
    by_products = is_reused and 2 * features.numel() * width <= budget(rows.device)
    grams = _grams_by_products(features) if by_products else partial(_grams_by_degree, features)
    for tile in tiles(rows.n_rows, 16 * width**2, rows.device):
        part = rows[tile]
        yield tile, grams(part), part @ features


def _grams_by_products(features: Tensor) -> Callable[[SparseRows], Tensor]:
    """With few enough columns, summing each one's precomputed x x^T beats multiplying."""
    packing = Packing(features.shape[1], features.device)
    products = packing.outer(features)
    return lambda rows: packing.unpack(bag_sums(rows.columns, rows.offsets, products))


def _grams_by_degree(features: Tensor, rows: SparseRows) -> Tensor:
    """Pad rows of like degree to one length, and multiply each such bucket as a batch."""
    width, device = features.shape[1], rows.device
    if rows.n_rows == 1:  # as in most requests
        gathered = features.index_select(0, rows.columns)
        return (gathered.T @ gathered)[None]
    grams = features.new_zeros(rows.n_rows, width, width)
    if not rows.n_entries:
        return grams
    padded = pad(features, (0, 0, 0, 1))
    degrees = rows.degrees()
    for length, bucket in rows.planned("buckets", lambda: _buckets(rows)):
        places = torch.arange(length, device=device, dtype=torch.int32)
        for tile in tiles(len(bucket), 64 * length * width, device):
            chosen = bucket[tile]
            entries = (rows.offsets[chosen, None] + places).clamp_(max=rows.n_entries - 1)
            columns = rows.columns[entries].masked_fill_(places >= degrees[chosen, None], len(features))
            gathered = padded.index_select(0, columns.flatten()).view(len(chosen), length, width)
            grams[chosen] = gathered.mT @ gathered
    return grams


def _buckets(rows: SparseRows) -> list[tuple[int, Tensor]]:
    """Each padded length, and the rows that have it."""
    degrees = rows.host_offsets().diff()
    numbers = (degrees.clamp(min=1).double().log() / math.log(_BUCKET_RATIO)).ceil()
    lengths, order = (_BUCKET_RATIO**numbers).ceil().long().maximum(degrees).sort(stable=True)
    distinct, sizes = lengths.unique_consecutive(return_counts=True)
    return list(zip(distinct.tolist(), order.to(rows.device).split(sizes.tolist()), strict=True))
