"""Finds an item's audience: the users who are expected to interact with it most.

A `Query` is a batch of users, and a tile is a slice of it that fits in memory. A source wraps a model, whose
scores have `estimates()` for every item and exact values `at` given items. The two differ only if the source
`reranks`, which means that exact scores cost too much to compute for every item.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE, largest, top_k
from recmodels.ranking.chain import N_CANDIDATES, Lists
from recmodels.ranking.features import log_intensity, log_liked, unchanged
from recmodels.ranking.query import Query
from recmodels.ranking.rules import Rules
from recmodels.ranking.sources import ModelSource, ScoresLogOdds

# These are estimates of one user's working memory, for each item and for each exact score.
_BYTES_PER_ITEM = 32
_BYTES_PER_SCORE = 1024
# The best users so far are merged after this many tiles, so that memory does not grow with the users.
_TILES_PER_MERGE = 16


def audiences(
    source: ModelSource, query: Query, activity: Tensor, items: Tensor, rules: Rules, n_items: int, k: int
) -> Lists:
    """Return, for each of `items`, the k rows of `query` with the highest activity * P(item | user).

    A model's scores order one user's items, and cannot be compared between users. A softmax over the items
    that the `rules` allow therefore turns them into probabilities. `activity`, of shape (len(query),), says
    how many interactions each user makes. The `items` of the returned lists are rows of the query,
    padded with `NONE` where too few users are allowed the item.
    """
    as_logits: Callable[[Tensor], Tensor]
    if source.scores_ratings:
        as_logits = log_liked  # the log probability that the rating is above the mean
    elif isinstance(source.model, ScoresLogOdds):
        as_logits = unchanged
    else:
        as_logits = log_intensity  # the logarithm of non-negative scores

    def best_of(tile: slice) -> tuple[Tensor, Tensor]:
        users = query[tile]
        scores = source.scores(users)
        estimates = as_logits(scores.estimates())
        # The rules set the scores of the items that they ban to -inf.
        is_banned = rules.apply(torch.zeros_like(estimates), users, tile).isneginf()
        estimates.masked_fill_(is_banned, -torch.inf)
        log_normalizers = estimates.logsumexp(1)
        if source.reranks:
            # The exact scores of the best candidates show how far the estimates are off.
            estimated, candidates = largest(estimates, N_CANDIDATES, in_order=False)
            exact = as_logits(scores.at(candidates)).masked_fill_(estimated.isneginf(), -torch.inf)
            log_normalizers += exact.logsumexp(1) - estimated.logsumexp(1)
        logits = as_logits(scores.at(items.expand(len(users), -1)))
        logits = logits + (activity[tile].log() - log_normalizers)[:, None]
        logits.masked_fill_(is_banned[:, items], -torch.inf)
        best, rows = top_k(logits.T.contiguous(), k)
        return best, (rows + tile.start).masked_fill_(rows == NONE, NONE)

    device = items.device
    bytes_per_user = _BYTES_PER_ITEM * n_items + _BYTES_PER_SCORE * (len(items) + N_CANDIDATES)
    user_tiles = list(tiles(len(query), bytes_per_user, device))
    best_logits = torch.zeros(len(items), 0, device=device)
    best_rows = items.new_zeros(len(items), 0)
    for start in range(0, len(user_tiles), _TILES_PER_MERGE):
        found = map_tiles(best_of, user_tiles[start : start + _TILES_PER_MERGE], device)
        logits = torch.cat([best_logits, *(tile_logits for tile_logits, _ in found)], dim=1)
        rows = torch.cat([best_rows, *(tile_rows for _, tile_rows in found)], dim=1)
        del found
        best_logits, positions = logits.topk(min(k, logits.shape[1]), dim=1)
        best_rows = rows.gather(1, positions)
    return Lists(best_logits.exp(), best_rows)
