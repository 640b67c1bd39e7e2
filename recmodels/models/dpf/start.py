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
_DISTINCT_TOPICS = 6
_MARGIN = 1.02
_SHARPNESS = 2.5
_ITERATIONS = 8
_LARGEST_COUNT = 2.0


def item_topics(
    items: Tensor, visits: Tensor, counts: Tensor, n_items: int, rank: int | None, finer: bool
) -> Tensor:
    """(items, rank) log-shares of topics, from each event's item, count and visit: a user in one era.

    With no `rank`, there is a topic for each direction that is stronger than any in the same data shuffled.
    Past the first few, topics shade into each other, and `finer` makes two for each direction.
    """
    visit_ids, visits = visits.unique(return_inverse=True)
    shape = n_items, len(visit_ids)
    items, visits, counts = _distinct(items, visits, counts, shape)
    shuffled = items[random.permutation(len(items), items.device)]

    def spectrum(weights: Tensor) -> tuple[int, Tensor, Tensor]:
        # The first direction is popularity, and the last one marks the level of the noise.
        directions, strengths = _spectrum(items, visits, weights, shape, max(rank or 0, MOST_TOPICS) + 2)
        chance = _spectrum(*_distinct(shuffled, visits, weights, shape), shape, MOST_TOPICS + 2)[1][1]
        return int((strengths > _MARGIN * chance).sum()), directions, strengths

    # Counts mostly add noise, but where people pick at random, only their counts show what they like.
    weightings = [torch.ones_like(counts), *([counts] if counts.min() < counts.max() else [])]
    found, directions, strengths = max(map(spectrum, weightings), key=lambda result: result[0])
    width = rank or min(MOST_TOPICS, max(1, found))
    rank = rank or width + finer * max(0, width - _DISTINCT_TOPICS)
    places = normalize((directions * (strengths - strengths[width + 1]))[:, 1 : width + 1], dim=1)
    topics = kmeans(places, min(rank, n_items), iterations=10).centres
    topics = torch.cat(
        [topics, normalize(random.normal(rank - len(topics), width, device=items.device), dim=1)]
    )
    return (_SHARPNESS * places @ topics.T).log_softmax(1)


def _distinct(
    items: Tensor, visits: Tensor, counts: Tensor, shape: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair once, with its largest count. The cap keeps a few huge counts from making the topics."""
    pairs, places = (items * shape[1] + visits).unique(return_inverse=True)
    largest = counts.new_zeros(len(pairs)).scatter_reduce_(0, places, counts, "amax")
    return pairs // shape[1], pairs % shape[1], largest.clamp_(max=_LARGEST_COUNT)


def _spectrum(
    items: Tensor, visits: Tensor, counts: Tensor, shape: tuple[int, int], count: int
) -> tuple[Tensor, Tensor]:
    """Item vectors and squared singular values, with degrees damped so that rare items do not lead."""

    def damped(owners: Tensor) -> Tensor:
        degrees = torch.bincount(owners).float()
        return (degrees + degrees.mean()).rsqrt()[owners]

    matrix = SparseRows.from_pairs(items, visits, counts * damped(items) * damped(visits), shape)
    directions = left_singular_vectors(matrix, count, _ITERATIONS)
    return directions, (matrix.transposed() @ directions).square().sum(0)
