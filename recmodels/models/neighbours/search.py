"""Finding each row's nearest neighbours, a tile at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles

Matrix = TypeVar("Matrix", SparseRows, Tensor)

CANDIDATES = 200  # neighbours that the models keep by default; more barely help
_INDEX_BITS = 2**32 - 1
_WEAKEST = 1e-6  # anything less is a rounding error on a similarity of 0


@dataclass(frozen=True)
class Clusters:
    """Limits a search: a query is compared only with the candidates at home in a cluster that it probes."""

    homes: Tensor  # (candidates,)
    probes: Tensor  # (queries, any number), distinct within a row


def nearest(
    measure: Callable[[Matrix, Matrix], tuple[Tensor, Tensor]],
    candidates: Matrix,
    count: int,
    *,
    queries: Matrix | None = None,
    clusters: Clusters | None = None,
) -> SparseRows:
    """For each query, up to `count` candidates of positive similarity, with the most alike first.

    So the columns of the result are not in ascending order. Ties go to the lower index. Without `queries`,
    the candidates are the queries, and none is its own neighbour.
    """
    own = queries is None
    queries = candidates if queries is None else queries
    n_queries, (n_candidates, width), device = queries.shape[0], candidates.shape, candidates.device
    count = min(count, n_candidates)
    require_memory(32 * n_queries * count, device, "The neighbour lists", "Ask for fewer neighbours.")
    if clusters is None:
        zeros = torch.zeros(max(n_queries, n_candidates), dtype=torch.int64, device=device)
        clusters = Clusters(zeros[:n_candidates], zeros[:n_queries, None])

    best = torch.zeros(n_queries, count, dtype=torch.int64, device=device)
    for cluster in clusters.homes.unique().tolist():
        members = (clusters.homes == cluster).nonzero()[:, 0]
        askers = (clusters.probes == cluster).any(1).nonzero()[:, 0]
        member_rows = candidates[members]
        if not len(askers):
            continue
        for tile in tiles(len(askers), 40 * len(members) + 8 * width + 16 * count, device):
            asking = askers[tile]
            touched, similarity = measure(queries[asking], member_rows)
            found = members[touched]
            if own:
                places = torch.searchsorted(found, asking)
                listed = torch.isin(asking, found).nonzero()[:, 0]
                similarity[places[listed], listed] = 0
            best[asking] = _merged(best[asking], similarity, found)
    return _lists(best, n_candidates)


def damped_by_distance(lists: SparseRows, places: Tensor, neighbour_places: Tensor) -> SparseRows:
    """Divide each weight by 1 + the distance between the row and its neighbour."""
    rows = lists.entry_rows()
    distances = [
        (places[rows[tile]] - neighbour_places[lists.columns[tile]]).norm(dim=1)
        for tile in tiles(lists.n_entries, 48 * places.shape[1], lists.device)
    ]
    return lists.with_values(lists.values / (1 + torch.cat(distances)))


def _merged(best: Tensor, similarity: Tensor, found: Tensor) -> Tensor:
    """Rank by keys that hold a similarity's bits above its index, so that no two tie, whatever the tile."""
    count = best.shape[1]
    keys = best.new_empty(len(best), count + len(found))
    keys[:, :count] = best
    fresh = keys[:, count:].copy_(torch.threshold_(similarity, _WEAKEST, 0).view(torch.int32).T)
    torch.add(_INDEX_BITS - found, fresh, alpha=_INDEX_BITS + 1, out=fresh)
    return keys.topk(count).values


def _lists(keys: Tensor, n_candidates: int) -> SparseRows:
    alike = keys > _INDEX_BITS
    keys = keys[alike]
    columns, weights = _INDEX_BITS - (keys & _INDEX_BITS), (keys >> 32).int().view(torch.float32)
    return SparseRows(offsets_of(alike.sum(1)), columns.int(), weights, n_candidates)
