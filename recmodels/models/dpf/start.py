"""Where Poisson factorization starts: topics of items that the same people pick at about the same time.

From a random start, tastes that differ only in their timing look alike for so long that the walks die out.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.cluster.kmeans import kmeans
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.subspace import left_singular_vectors

MOST_TOPICS = 24
_MARGIN = 1.02
_SHARPNESS = 2.5
_ITERATIONS = 8


def item_topics(items: Tensor, visits: Tensor, n_items: int, rank: int | None) -> Tensor:
    """(items, rank) log-shares of topics, given which visit (a user in a stretch of time) had which item.

    With no `rank`, there is a topic for each direction that is stronger than any in the same data shuffled.
    """
    visit_ids, visits = visits.unique(return_inverse=True)
    shape = n_items, len(visit_ids)
    pairs = (items * shape[1] + visits).unique()
    items, visits = pairs // shape[1], pairs % shape[1]
    # The first direction is popularity, and the last one marks the level of the noise.
    directions, strengths = _spectrum(items, visits, shape, (rank or MOST_TOPICS) + 2)
    if rank is None:
        shuffled = items[random.permutation(len(items), items.device)]
        chance = _spectrum(shuffled, visits, shape, MOST_TOPICS + 2)[1][1]
        rank = min(MOST_TOPICS, max(1, int((strengths > _MARGIN * chance).sum())))
    places = normalize((directions * (strengths - strengths[rank + 1]))[:, 1 : rank + 1], dim=1)
    topics = kmeans(places, min(rank, n_items), iterations=10).centres
    topics = torch.cat(
        [topics, normalize(random.normal(rank - len(topics), rank, device=items.device), dim=1)]
    )
    return (_SHARPNESS * places @ topics.T).log_softmax(1)


def _spectrum(items: Tensor, visits: Tensor, shape: tuple[int, int], count: int) -> tuple[Tensor, Tensor]:
    """Item vectors and squared singular values, with degrees damped so that rare items do not lead."""

    def damped(owners: Tensor) -> Tensor:
        degrees = torch.bincount(owners).float()
        return (degrees + degrees.mean()).rsqrt()[owners]

    pairs = (items * shape[1] + visits).unique()
    items, visits = pairs // shape[1], pairs % shape[1]
    matrix = SparseRows.from_pairs(items, visits, damped(items) * damped(visits), shape)
    directions = left_singular_vectors(matrix, count, _ITERATIONS)
    return directions, (matrix.transposed() @ directions).square().sum(0)
