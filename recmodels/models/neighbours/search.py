"""Finds each row's nearest neighbours, in tiles: batches of rows that fit a memory budget.

The search ranks int64 keys. A key's upper 32 bits are those of a positive float32 similarity, which sort as
the number does, and its lower 32 bits are the complement of the neighbour's index. No two keys tie, so the
result is the same for any size of tile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles

Matrix = TypeVar("Matrix", SparseRows, Tensor)

_DEFAULT_LIST_LENGTH = 200  # This was chosen empirically: longer lists take more memory and barely help.
_MIN_SIMILARITY = 1e-6  # Anything less is a rounding error on a similarity of 0.
_INDEX_BITS = 32
_INDEX_MASK = 2**_INDEX_BITS - 1

# These are estimates of memory. The first is for the finished lists, and the others set the rows per tile.
_BYTES_PER_LIST_ENTRY = 32
_BYTES_PER_SIMILARITY = 40
_BYTES_PER_QUERY_COLUMN = 8
_BYTES_PER_KEPT_KEY = 16
_BYTES_PER_COORDINATE = 48


@dataclass(frozen=True)
class ClusterFilter:
    """Limits a search: a query is compared only with the candidates in the clusters that it searches."""

    candidate_labels: Tensor  # (n_candidates,): each candidate's cluster
    searched_clusters: Tensor  # (n_queries, any number), distinct within a row


def list_length(candidates: int | None, neighbours: int) -> int:
    """Return how many neighbours to keep for each row.

    Args:
        candidates: That number, if the user has set it.
        neighbours: How many of them one prediction uses, which are chosen among those that have a rating.
    """
    return max(_DEFAULT_LIST_LENGTH, neighbours) if candidates is None else candidates


def nearest_neighbours(
    measure: Callable[[Matrix, Matrix], tuple[Tensor, Tensor]],
    candidates: Matrix,
    n_neighbours: int,
    *,
    queries: Matrix | None = None,
    clusters: ClusterFilter | None = None,
) -> SparseRows:
    """List, for each query, the most similar candidates among those of positive similarity.

    Args:
        measure: Compares queries with candidates. It returns the ascending (n_matched,) indices of those that
            may be similar, and their float32 (n_matched, n_queries) similarities.
        candidates: The (n_candidates, width) rows that may be listed.
        n_neighbours: The maximum length of a list.
        queries: (n_queries, width) rows. By default they are the candidates, and none is its own neighbour.
        clusters: If given, each query is compared only with the candidates in some of the clusters.

    Returns:
        A sparse (n_queries, n_candidates) matrix of similarities. Each row has its most similar candidate
        first, so its columns are not in ascending order. Ties go to the lower index.
    """
    queries_are_candidates = queries is None
    if queries is None:
        queries = candidates
    n_queries = queries.shape[0]
    n_candidates, width = candidates.shape
    device = candidates.device
    n_neighbours = min(n_neighbours, n_candidates)
    n_bytes = _BYTES_PER_LIST_ENTRY * n_queries * n_neighbours
    require_memory(n_bytes, device, "The neighbour lists", "Ask for fewer neighbours.")
    if clusters is None:  # Put everything in one cluster.
        zeros = torch.zeros(max(n_queries, n_candidates), dtype=torch.int64, device=device)
        clusters = ClusterFilter(zeros[:n_candidates], zeros[:n_queries, None])

    best_keys = torch.zeros(n_queries, n_neighbours, dtype=torch.int64, device=device)
    for cluster in clusters.candidate_labels.unique().tolist():
        members = (clusters.candidate_labels == cluster).nonzero()[:, 0]
        cluster_queries = (clusters.searched_clusters == cluster).any(1).nonzero()[:, 0]
        member_rows = candidates[members]
        if not len(cluster_queries):
            continue
        bytes_per_query = (
            _BYTES_PER_SIMILARITY * len(members)
            + _BYTES_PER_QUERY_COLUMN * width
            + _BYTES_PER_KEPT_KEY * n_neighbours
        )
        for tile in tiles(len(cluster_queries), bytes_per_query, device):
            query_indices = cluster_queries[tile]
            matched, similarity = measure(queries[query_indices], member_rows)
            candidate_indices = members[matched]
            if queries_are_candidates:
                _clear_self_similarity(similarity, candidate_indices, query_indices)
            best_keys[query_indices] = _merge_keys(best_keys[query_indices], similarity, candidate_indices)
    return _lists_from_keys(best_keys, n_candidates)


def damped_by_distance(lists: SparseRows, query_points: Tensor, candidate_points: Tensor) -> SparseRows:
    """Divide each weight in `lists` by 1 + the distance between the query's point and the neighbour's.

    The points are the rows' coordinates in the space in which they were clustered.
    """
    rows = lists.entry_rows()
    distances = [
        (query_points[rows[tile]] - candidate_points[lists.columns[tile]]).norm(dim=1)
        for tile in tiles(lists.n_entries, _BYTES_PER_COORDINATE * query_points.shape[1], lists.device)
    ]
    return lists.with_values(lists.values / (1 + torch.cat(distances)))


def _clear_self_similarity(similarity: Tensor, candidate_indices: Tensor, query_indices: Tensor) -> None:
    """Write 0 into the (candidates, queries) `similarity` wherever a row was compared with itself."""
    rows = torch.searchsorted(candidate_indices, query_indices)
    columns = torch.isin(query_indices, candidate_indices).nonzero()[:, 0]
    similarity[rows[columns], columns] = 0


def _merge_keys(best_keys: Tensor, similarity: Tensor, candidate_indices: Tensor) -> Tensor:
    """Return the best of the (queries, k) `best_keys` and the keys of a (candidates, queries) similarity."""
    n_queries, n_kept = best_keys.shape
    keys = best_keys.new_empty(n_queries, n_kept + len(candidate_indices))
    keys[:, :n_kept] = best_keys
    torch.threshold_(similarity, _MIN_SIMILARITY, 0)
    new_keys = keys[:, n_kept:]
    new_keys.copy_(similarity.view(torch.int32).T)
    # This shifts the similarities' bits up and adds the indices, in one pass.
    torch.add(_INDEX_MASK - candidate_indices, new_keys, alpha=2**_INDEX_BITS, out=new_keys)
    return keys.topk(n_kept).values


def _lists_from_keys(keys: Tensor, n_candidates: int) -> SparseRows:
    is_positive = keys > _INDEX_MASK
    keys = keys[is_positive]
    columns = _INDEX_MASK - (keys & _INDEX_MASK)
    similarities = (keys >> _INDEX_BITS).int().view(torch.float32)
    return SparseRows(offsets_of(is_positive.sum(1)), columns.int(), similarities, n_candidates)
