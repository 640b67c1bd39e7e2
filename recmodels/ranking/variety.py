"""Lists that are not all alike: caps on the items that share a value, and a penalty on likeness."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE
from recmodels.ranking.chain import Lists

_POOL = 100  # the best items that a list is picked from; or four times its length, if that is more
_POOL_GROWTH = 8  # for a list that the caps leave short


@dataclass(frozen=True)
class Caps:
    values: Tensor  # (n_items, any number): the values that each item has, and then the last value
    limits: Tensor  # the most items of a list that may have each value. The last has no limit


@dataclass(frozen=True)
class Variety:
    """Each pick is the item that the caps allow with the highest maximal marginal relevance:

    (1 - diversity) * (1 - rank / 100)  -  diversity * its highest cosine to an earlier pick
    """

    caps: Caps | None = None
    diversity: float = 0.0
    vectors: Tensor | None = None  # of length 1, if there is any diversity

    def lists(self, best: Callable[[int, Tensor], Lists], rows: Tensor, k: int, n_items: int) -> Lists:
        """`best` gives the plain lists of some length, for some of the `rows`."""
        k, depth = min(k, n_items), max(_POOL, 4 * k)
        found = Lists(
            torch.full((len(rows), k), -torch.inf, device=rows.device), rows.new_full((len(rows), k), NONE)
        )
        places = torch.arange(len(rows), device=rows.device)
        while len(places):
            is_open = []
            for tile in tiles(len(places), 32 * min(depth, n_items), rows.device):
                pool = best(depth, rows[places[tile]])
                picks = Lists.joined(self._picked(pool, part, k) for part in self._tiles(pool))
                found.scores[places[tile]], found.items[places[tile]] = picks
                is_open.append((picks.items[:, -1] == NONE) & (pool.items[:, -1] != NONE) & (depth < n_items))
            places = places[torch.cat(is_open)]
            depth *= _POOL_GROWTH
        return found

    def _tiles(self, pool: Lists) -> list[slice]:
        n_rows, depth = pool.items.shape
        width = (0 if self.vectors is None else self.vectors.shape[1]) + (
            self.caps.values.shape[1] if self.caps else 0
        )
        n_values = len(self.caps.limits) if self.caps else 0
        return list(tiles(n_rows, 32 * depth * (width + 1) + 8 * n_values, pool.items.device))

    def _picked(self, pool: Lists, tile: slice, k: int) -> tuple[Tensor, Tensor]:
        scores, items = pool.scores[tile], pool.items[tile]
        rows = torch.arange(len(items), device=items.device)
        ranks = torch.arange(1, items.shape[1] + 1, device=items.device)
        # The rank still breaks ties at full diversity.
        relevance = max(1 - self.diversity, 1e-4) * (1 - ranks / _POOL)
        is_out, likeness = items == NONE, torch.zeros_like(scores)
        vectors = None if self.vectors is None else self.vectors[items]
        if self.caps:
            values, room = self.caps.values[items], self.caps.limits.repeat(len(items), 1)
        places, is_made = [], []
        for _ in range(k):
            gain, place = (relevance - self.diversity * likeness).masked_fill(is_out, -torch.inf).max(1)
            places.append(place)
            is_made.append(gain.isfinite())
            is_out.scatter_(1, place[:, None], True)
            if vectors is not None:
                likeness = likeness.maximum((vectors @ vectors[rows, place, :, None])[..., 0])
            if self.caps:
                room.scatter_add_(1, values[rows, place], -torch.ones_like(values[:, 0]))
                is_out |= (room.gather(1, values.flatten(1)) <= 0).view_as(values).any(2)
        chosen, is_missing = torch.stack(places, dim=1), ~torch.stack(is_made, dim=1)
        return scores.gather(1, chosen).masked_fill(is_missing, -torch.inf), items.gather(
            1, chosen
        ).masked_fill(is_missing, NONE)
