"""The users for an item: those who are active, and whose next picks are likely to include it."""

from collections.abc import Callable

import torch
from torch import Tensor

from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE, largest, top_k
from recmodels.ranking.chain import CANDIDATES, Lists
from recmodels.ranking.features import log_intensity, log_liked, unchanged
from recmodels.ranking.query import Query
from recmodels.ranking.rules import Rules
from recmodels.ranking.sources import ModelSource, ScoresLogOdds

_BYTES_PER_SCORE = 1024


def audiences(
    source: ModelSource, query: Query, activity: Tensor, items: Tensor, rules: Rules, n_items: int, k: int
) -> Lists:
    """For each of `items`, the k rows of `query` with the highest activity * P(the item | a pick).

    A model's scores order one user's items, and say nothing from user to user. So each user's are made to
    sum to 1 over what the `rules` allow, and `activity` says how many picks the user makes.
    """
    as_logits: Callable[[Tensor], Tensor] = log_liked if source.scores_ratings else log_intensity
    if isinstance(source.model, ScoresLogOdds) and not source.scores_ratings:
        as_logits = unchanged

    def best_of(tile: slice) -> tuple[Tensor, Tensor]:
        part = query[tile]
        scores = source.scores(part)
        estimates = as_logits(scores.estimates())
        is_banned = rules.apply(torch.zeros_like(estimates), part, tile).isneginf()
        estimates.masked_fill_(is_banned, -torch.inf)
        log_totals = estimates.logsumexp(1)
        if source.reranks:  # the best candidates show how far the estimates are off
            estimated, candidates = largest(estimates, CANDIDATES, in_order=False)
            true = scores.at(candidates).masked_fill_(estimated.isneginf(), -torch.inf)
            log_totals += true.logsumexp(1) - estimated.logsumexp(1)
        logits = (
            as_logits(scores.at(items.expand(len(part), -1))) + (activity[tile].log() - log_totals)[:, None]
        )
        best, rows = top_k(logits.masked_fill_(is_banned[:, items], -torch.inf).T.contiguous(), k)
        return best, (rows + tile.start).masked_fill_(rows == NONE, NONE)

    device = items.device
    parts = list(tiles(len(query), 32 * n_items + _BYTES_PER_SCORE * (len(items) + CANDIDATES), device))
    found = torch.zeros(len(items), 0, device=device), items.new_zeros(len(items), 0)
    for start in range(0, len(parts), 16):  # so that memory does not grow with the users
        scores, rows = (
            torch.cat(own, dim=1)
            for own in zip(found, *map_tiles(best_of, parts[start : start + 16], device), strict=True)
        )
        best, places = scores.topk(min(k, scores.shape[1]), dim=1)
        found = best, rows.gather(1, places)
    return Lists(found[0].exp(), found[1])
