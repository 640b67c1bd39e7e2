"""Explains a listed item by leave-one-out: it names the history's items that its score depends on most.

A `Query` has one row for each list, and its `histories` are a CSR matrix of those rows by items. A `Chain`
makes the lists, and its `order` returns the scores by which it orders given items. Its `bytes_per_query` is
the working memory that it needs for one row.
"""

from dataclasses import replace

import torch
from torch import Tensor

from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import uneven_tiles
from recmodels.ops.top_k import NONE
from recmodels.ranking.chain import Chain, ScoreTerm
from recmodels.ranking.query import Query
from recmodels.ranking.sources import ScoresNewcomers

# These are estimates of working memory, by which the work is cut into tiles (slices of rows) that fit.
_BYTES_PER_SCORE_DROP = 64
_BYTES_PER_COPIED_ENTRY = 32


def contributors(chain: Chain, query: Query, items: Tensor, count: int) -> Tensor:
    """Return, for each listed item, the `count` items of the history without which its score drops most.

    `items` is (len(query), k), and the result is (len(query), k, count). It has `NONE` where too few items
    of the history raise the score.
    """
    assert query.histories is not None
    chain = replace(chain, terms=[_with_comparable_fallback(term) for term in chain.terms])
    found = items.new_full((*items.shape, count), NONE)
    lengths = query.histories.degrees()
    ranks = torch.arange(count, device=items.device)
    bytes_per_row = lengths * items.shape[1] * _BYTES_PER_SCORE_DROP + chain.bytes_per_query
    for tile in uneven_tiles(bytes_per_row, bytes_per_size=1, device=items.device):
        part = query[tile]
        histories = part.histories
        if histories is None or not histories.n_entries:
            continue
        # Two stable sorts put the largest drops first within each history.
        drops = _score_drops(chain, part, items[tile].clamp(min=0))
        drops, by_drop = drops.sort(dim=0, descending=True, stable=True)
        by_history = histories.entry_rows()[by_drop].argsort(dim=0, stable=True)
        first_entries = (histories.offsets[:-1, None] + ranks).clamp(max=histories.n_entries - 1)
        chosen = by_history[first_entries.flatten()]
        named = histories.columns[by_drop.gather(0, chosen)]
        named = named.masked_fill(drops.gather(0, chosen) <= 0, NONE)
        is_past_end = ranks >= lengths[tile, None]
        found[tile] = named.unflatten(0, (-1, count)).masked_fill(is_past_end[..., None], NONE).mT
    return found


def _with_comparable_fallback(term: ScoreTerm) -> ScoreTerm:
    """Return one model's term of the chain, changed so that it scores an empty history in the model's units.

    A model of clicks that has no scores of its own for newcomers falls back on the items' popularity. That is
    in other units, so removing a history's only item could seem to raise a score. Such a model gets 0
    instead, which means no interest.
    """
    source = term.source
    if source.scores_ratings or isinstance(source.model, ScoresNewcomers):
        return term
    zeros = torch.zeros_like(source.newcomer_scores())
    return replace(term, source=replace(source, newcomer_scores=lambda: zeros))


def _score_drops(chain: Chain, query: Query, items: Tensor) -> Tensor:
    """Return (n_entries, k): how far the scores of a row's `items` drop without each entry of its history."""
    histories = query.histories
    assert histories is not None
    rows = histories.entry_rows()
    positions = torch.arange(len(rows), device=items.device) - histories.offsets[rows]

    def scores_without(entries: slice) -> Tensor:
        # Each entry gets its own copy of its history, from which it is removed.
        copies = query[rows[entries]]
        assert copies.histories is not None
        is_kept = torch.ones_like(copies.histories.columns, dtype=torch.bool)
        is_kept.index_fill_(0, copies.histories.offsets[:-1] + positions[entries], False)
        shorter = copies.histories.where(is_kept)
        # A row whose history is now empty is not known, and gets the fallback scores.
        query_without = replace(copies, histories=shorter, is_known=shorter.degrees() > 0)
        return chain.order(query_without, items[rows[entries]])

    bytes_per_entry = _BYTES_PER_COPIED_ENTRY * histories.degrees()[rows] + chain.bytes_per_query
    entry_tiles = uneven_tiles(bytes_per_entry, bytes_per_size=1, device=items.device)
    return chain.order(query, items)[rows] - torch.cat(map_tiles(scores_without, entry_tiles, items.device))
