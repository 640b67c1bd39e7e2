"""Why an item is listed: the entries of a history without which its score would fall most."""

from dataclasses import replace

import torch
from torch import Tensor

from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import uneven_tiles
from recmodels.ops.top_k import NONE
from recmodels.ranking.chain import Chain
from recmodels.ranking.query import Query


def contributors(chain: Chain, query: Query, items: Tensor, count: int) -> Tensor:
    """(len(query), items.shape[1], count) items of each row's history, or `NONE`, for each of its `items`."""
    assert query.histories is not None
    found = items.new_full((*items.shape, count), NONE)
    degrees = query.histories.degrees()
    places = torch.arange(count, device=items.device)
    for tile in uneven_tiles(degrees * items.shape[1] * 64 + chain.bytes_per_query, 1, items.device):
        part = query[tile]
        if (histories := part.histories) is None or not histories.n_entries:
            continue
        # The largest losses first, within each history.
        losses, order = _losses(chain, part, items[tile].clamp(min=0)).sort(
            dim=0, descending=True, stable=True
        )
        by_owner = histories.entry_rows()[order].argsort(dim=0, stable=True)
        firsts = by_owner[
            (histories.offsets[:-1, None] + places).clamp(max=histories.n_entries - 1).flatten()
        ]
        named = histories.columns[order.gather(0, firsts)].masked_fill(losses.gather(0, firsts) <= 0, NONE)
        is_past_end = places >= degrees[tile, None]
        found[tile] = named.unflatten(0, (-1, count)).masked_fill(is_past_end[..., None], NONE).mT
    return found


def _losses(chain: Chain, query: Query, items: Tensor) -> Tensor:
    """For each entry of the histories, how far the scores of its row's `items` fall without it."""
    histories = query.histories
    assert histories is not None
    owners = histories.entry_rows()
    places = torch.arange(len(owners), device=items.device) - histories.offsets[owners]

    def without(entries: slice) -> Tensor:
        copies = query[owners[entries]]
        assert copies.histories is not None
        kept = torch.ones_like(copies.histories.columns, dtype=torch.bool)
        kept.index_fill_(0, copies.histories.offsets[:-1] + places[entries], False)
        shorter = copies.histories.where(kept)
        query_without = replace(copies, histories=shorter, is_known=shorter.degrees() > 0)
        return chain.order(query_without, items[owners[entries]])

    parts = uneven_tiles(32 * histories.degrees()[owners] + chain.bytes_per_query, 1, items.device)
    return chain.order(query, items)[owners] - torch.cat(map_tiles(without, parts, items.device))
