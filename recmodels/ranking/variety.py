"""Diversifies lists, by caps on the items that have an attribute's value and by a penalty on similarity."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE
from recmodels.ranking.chain import Lists

# A list of k items is chosen from a pool of the best 100, or of the best 4 k if that is more. If the caps
# leave it short, it is chosen again from a pool 8 times as deep. These were chosen empirically, and trade
# the choice of items against time.
_MIN_POOL = 100
_POOL_PER_LISTED_ITEM = 4
_POOL_GROWTH = 8
_MIN_RELEVANCE_WEIGHT = 1e-4  # lets the rank break ties even at full diversity
# These are estimates of working memory.
_BYTES_PER_POOL_ELEMENT = 32
_BYTES_PER_LIMIT = 8


@dataclass(frozen=True)
class Caps:
    """Limits on how many items of a list may have the same value of an attribute, such as one genre."""

    values: Tensor  # (n_items, any width): the indices of each item's values, padded with the last index
    limits: Tensor  # (n_values,): the cap of each value. The last is the padding's, and never binds


@dataclass(frozen=True)
class Variety:
    """Reranks greedily by maximal marginal relevance. Each step adds the allowed item with the highest

    (1 - diversity) * (1 - its rank by score / 100)  -  diversity * its highest cosine to a listed item
    """

    caps: Caps | None = None
    diversity: float = 0.0
    vectors: Tensor | None = None  # (n_items, width) unit vectors, which are needed if diversity is above 0

    def lists(self, best: Callable[[int, Tensor], Lists], rows: Tensor, k: int, n_items: int) -> Lists:
        """Return a varied list for each of `rows`, which are indices into a batch of users.

        `best(depth, some_rows)` gives the scores and the indices of their `depth` best items, in order.
        A list that has too few items is padded with the item `NONE`.
        """
        depth = max(_MIN_POOL, _POOL_PER_LISTED_ITEM * k)
        k = min(k, n_items)
        scores = torch.full((len(rows), k), -torch.inf, device=rows.device)
        items = rows.new_full((len(rows), k), NONE)
        pending = torch.arange(len(rows), device=rows.device)
        while len(pending):
            needs_deeper_pool = []
            for tile in tiles(len(pending), _BYTES_PER_POOL_ELEMENT * min(depth, n_items), rows.device):
                pool = best(depth, rows[pending[tile]])
                chosen = Lists.joined(self._choose(pool, part, k) for part in self._tiles(pool))
                scores[pending[tile]] = chosen.scores
                items[pending[tile]] = chosen.items
                is_short = chosen.items[:, -1] == NONE
                has_more_items = (pool.items[:, -1] != NONE) & (depth < n_items)
                needs_deeper_pool.append(is_short & has_more_items)
            pending = pending[torch.cat(needs_deeper_pool)]
            depth *= _POOL_GROWTH
        return Lists(scores, items)

    def _tiles(self, pool: Lists) -> list[slice]:
        """Split the pool's rows into slices that `_choose` can handle within the memory budget."""
        n_rows, depth = pool.items.shape
        vector_width = 0 if self.vectors is None else self.vectors.shape[1]
        values_per_item = self.caps.values.shape[1] if self.caps else 0
        n_limits = len(self.caps.limits) if self.caps else 0
        pool_bytes = _BYTES_PER_POOL_ELEMENT * depth * (vector_width + values_per_item + 1)
        return list(tiles(n_rows, pool_bytes + _BYTES_PER_LIMIT * n_limits, pool.items.device))

    def _choose(self, pool: Lists, tile: slice, k: int) -> tuple[Tensor, Tensor]:
        """Return the scores and the items of the `k` choices from each of these rows of the pool."""
        scores = pool.scores[tile]
        items = pool.items[tile]
        rows = torch.arange(len(items), device=items.device)
        ranks = torch.arange(1, items.shape[1] + 1, device=items.device)
        relevance = max(1 - self.diversity, _MIN_RELEVANCE_WEIGHT) * (1 - ranks / _MIN_POOL)
        is_excluded = items == NONE
        max_cosines = torch.zeros_like(scores)
        vectors = None if self.vectors is None else self.vectors[items]
        if self.caps:
            values = self.caps.values[items]
            remaining = self.caps.limits.repeat(len(items), 1)
        positions = []
        is_filled = []
        for _ in range(k):
            marginal_relevance = relevance - self.diversity * max_cosines
            best, position = marginal_relevance.masked_fill(is_excluded, -torch.inf).max(1)
            positions.append(position)
            is_filled.append(best.isfinite())
            is_excluded.scatter_(1, position[:, None], True)
            if vectors is not None:
                cosines = (vectors @ vectors[rows, position, :, None])[..., 0]
                max_cosines = max_cosines.maximum(cosines)
            if self.caps:
                remaining.scatter_add_(1, values[rows, position], -torch.ones_like(values[:, 0]))
                is_used_up = remaining.gather(1, values.flatten(1)) <= 0
                is_excluded |= is_used_up.view_as(values).any(2)
        chosen = torch.stack(positions, dim=1)
        is_missing = ~torch.stack(is_filled, dim=1)
        return (
            scores.gather(1, chosen).masked_fill(is_missing, -torch.inf),
            items.gather(1, chosen).masked_fill(is_missing, NONE),
        )
