"""The spectral initialization of dynamic Poisson factorization.

Each latent factor starts as a *topic*: items that the same users choose at the same time. In the model, the
factors drift over time as Gaussian random walks. From a random start, tastes that differ only in their timing
look alike for so long that the learned step size of those walks falls to nothing.

A *context* here is one user during one stretch of time. Items are embedded by the singular vectors, or
*directions*, of the items x contexts matrix, and k-means on the embeddings gives the topics.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.cluster.kmeans import kmeans
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.subspace import left_singular_vectors

# These constants are empirical.
MAX_DIRECTIONS = 24  # This bounds a rank that is read from the data, and so the cost of training.
_N_DISTINCT_TOPICS = 6  # With `finer`, each direction past this many gets two topics.
_NOISE_MARGIN = 1.02  # A direction counts if it is this much stronger than the noise.
_SOFTMAX_SCALE = 2.5  # A larger one ties each item more firmly to its nearest topic.
_MAX_COUNT = 2.0  # This keeps a few huge counts from deciding the topics.
_SUBSPACE_ITERATIONS = 8
_KMEANS_ITERATIONS = 10

# Besides the useful directions, the first is popularity and the last marks the level of the noise.
_EXTRA_DIRECTIONS = 2


class _Spectrum(NamedTuple):
    directions: Tensor  # (n_items, n) left singular vectors, the strongest first
    strengths: Tensor  # (n,) squared singular values


def item_topics(
    items: Tensor, contexts: Tensor, counts: Tensor, n_items: int, rank: int | None, finer: bool
) -> Tensor:
    """Return (n_items, rank) logs of the fraction of each item that belongs to each topic.

    Args:
        items: (n_events,) The item of each event.
        contexts: (n_events,) An id for the user and the stretch of time of each event.
        counts: (n_events,) The count that each event stands for.
        n_items: The number of items.
        rank: The number of topics. With None, there is one for each direction that is stronger than any in
            the same data shuffled.
        finer: Without a `rank`, make two topics for each direction past the first few.
    """
    context_ids, contexts = contexts.unique(return_inverse=True)
    shape = (n_items, len(context_ids))
    items, contexts, counts = _distinct_pairs(items, contexts, counts, shape)
    shuffled_items = items[random.permutation(len(items), items.device)]
    n_directions = max(rank or 0, MAX_DIRECTIONS) + _EXTRA_DIRECTIONS

    def analyse(weights: Tensor) -> tuple[int, _Spectrum]:
        """Return the number of directions that stand above the noise, and the spectrum."""
        spectrum = _spectrum(items, contexts, weights, shape, n_directions)
        shuffled = _distinct_pairs(shuffled_items, contexts, weights, shape)
        noise = _spectrum(*shuffled, shape, MAX_DIRECTIONS + _EXTRA_DIRECTIONS).strengths[1]
        return int((spectrum.strengths > _NOISE_MARGIN * noise).sum()), spectrum

    # Counts mostly add noise, but where users choose at random, only their counts show what they like.
    weightings = [torch.ones_like(counts)]
    if counts.min() < counts.max():
        weightings.append(counts)
    n_significant, (directions, strengths) = max(map(analyse, weightings), key=lambda result: result[0])

    width = rank or min(MAX_DIRECTIONS, max(1, n_significant))
    if rank is None:
        rank = width + max(0, width - _N_DISTINCT_TOPICS) if finer else width
    above_noise = strengths - strengths[width + 1]
    embeddings = normalize((directions * above_noise)[:, 1 : width + 1], dim=1)
    centres = kmeans(embeddings, min(rank, n_items), iterations=_KMEANS_ITERATIONS).centres
    # With fewer items than topics, the other centres are random.
    random_centres = random.normal(rank - len(centres), width, device=items.device)
    centres = torch.cat([centres, normalize(random_centres, dim=1)])
    return (_SOFTMAX_SCALE * embeddings @ centres.T).log_softmax(1)


def _distinct_pairs(
    items: Tensor, contexts: Tensor, counts: Tensor, shape: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each (item, context) pair once, with its largest count, capped at `_MAX_COUNT`."""
    n_contexts = shape[1]
    pairs, pair_of_event = (items * n_contexts + contexts).unique(return_inverse=True)
    largest = counts.new_zeros(len(pairs)).scatter_reduce_(0, pair_of_event, counts, "amax")
    return pairs // n_contexts, pairs % n_contexts, largest.clamp_(max=_MAX_COUNT)


def _spectrum(
    items: Tensor, contexts: Tensor, counts: Tensor, shape: tuple[int, int], n_directions: int
) -> _Spectrum:
    """Decompose the items x contexts matrix, after normalizing it by its degrees."""

    def degree_weights(indices: Tensor) -> Tensor:
        degrees = torch.bincount(indices).float()
        # Adding the mean degree keeps rare items from dominating the singular vectors.
        return (degrees + degrees.mean()).rsqrt()[indices]

    matrix = SparseRows.from_pairs(
        items, contexts, counts * degree_weights(items) * degree_weights(contexts), shape
    )
    directions = left_singular_vectors(matrix, n_directions, _SUBSPACE_ITERATIONS)
    strengths = (matrix.transposed() @ directions).square().sum(0)
    return _Spectrum(directions, strengths)
