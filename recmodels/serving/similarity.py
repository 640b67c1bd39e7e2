"""Measures how alike items are. Every measure is a cosine, so it is symmetric and at most 1."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.data.catalogue import Catalogue
from recmodels.data.events import has_usable_times, lexical_order, run_starts
from recmodels.models.capabilities import ComparesItems, HasItemRows, item_vectors
from recmodels.ops import random
from recmodels.ops.memory import CPU
from recmodels.ops.sparse import SparseRows
from recmodels.ops.sparse_products import dense_product

SimilarBy = Literal["model", "baskets"]

_PROJECTION_WIDTH = 256  # A wider random projection gives more exact cosines, and takes more memory.
_MIN_NORM = 1e-12  # This avoids dividing by zero. It is the default of PyTorch's `normalize`.


class Similarity(Protocol):
    def __call__(self, items: Tensor) -> Tensor:
        """Return a new (n, n_items) tensor with the similarity of each of `items` (n,) to every item."""


@dataclass(frozen=True)
class CosineSimilarity:
    """The cosine between items that have a row in each of several matrices.

    An item's vector is its rows joined end to end. Each row is first scaled to length 1, so that all the
    matrices count equally.

    Attributes:
        dense: The dense matrices, each (n_items, width), with rows of length 1.
        sparse: The sparse matrices with rows of length 1, each paired with its transpose.
        inverse_norms: (n_items,) 1 over the length of each joined vector. That length is the square root of
            the number of matrices in which the item's row is not empty.
    """

    dense: list[Tensor]
    sparse: list[tuple[SparseRows, SparseRows]]
    inverse_norms: Tensor

    @classmethod
    def from_matrices(cls, matrices: list[Tensor | SparseRows]) -> "CosineSimilarity":
        dense = [normalize(matrix.detach(), dim=1) for matrix in matrices if isinstance(matrix, Tensor)]
        sparse = [_normalize_rows(matrix) for matrix in matrices if isinstance(matrix, SparseRows)]
        # A sparse row's degree is its number of entries.
        has_row = [matrix.any(1) for matrix in dense] + [matrix.degrees() > 0 for matrix in sparse]
        inverse_norms = torch.stack(has_row).sum(0).clamp(min=1).rsqrt()
        return cls(dense, [(matrix, matrix.transposed()) for matrix in sparse], inverse_norms)

    def __call__(self, items: Tensor) -> Tensor:
        products = self.inverse_norms.new_zeros(len(items), len(self.inverse_norms))
        for matrix in self.dense:
            products.addmm_(matrix[items], matrix.T)
        for rows, transposed in self.sparse:
            products += dense_product(rows[items], transposed)
        return products.mul_(self.inverse_norms).mul_(self.inverse_norms[items, None]).clamp_(-1, 1)


def _normalize_rows(matrix: SparseRows) -> SparseRows:
    norms = matrix.row_sums(matrix.values.square()).sqrt().clamp(min=_MIN_NORM)
    return matrix.with_values(matrix.values / matrix.at_entries(norms))


def model_similarity(model: object) -> Similarity | None:
    """Return the similarity of items as `model` represents them, or None if it has no way to compare them."""
    if isinstance(model, ComparesItems):
        return lambda items: torch.stack([model.item_affinities(item) for item in items.tolist()])
    if isinstance(model, HasItemRows):
        return CosineSimilarity.from_matrices(model.item_rows())
    vectors = item_vectors(model)
    return None if vectors is None else CosineSimilarity.from_matrices([vectors])


def basket_similarity(catalogue: Catalogue) -> Similarity:
    """Return the similarity n_ij / sqrt(n_i n_j), where n counts the baskets that hold the items.

    A basket is one user's events at one time, or all of them if the data has no times. Only training events
    count, and only those of the kinds that are predicted (the targets), such as purchases. Two items that
    are never in the same basket get -inf, so that they are not listed.
    """
    events = catalogue.log.kinds.targets_of(catalogue.log.learned().events)
    basket_keys = [events.users]
    if events.times is not None and has_usable_times(events):
        basket_keys.append(events.times)
    order = lexical_order(*basket_keys)
    baskets = run_starts(*(key[order] for key in basket_keys)).cumsum(0) - 1
    n_baskets = int(baskets[-1]) + 1
    cells = (events.items[order].long() * n_baskets + baskets).unique()
    shape = len(catalogue.items), n_baskets
    baskets_by_item = SparseRows.from_pairs(cells // n_baskets, cells % n_baskets, None, shape)
    cosine = CosineSimilarity.from_matrices([baskets_by_item.to(catalogue.device)])

    def similarity(items: Tensor) -> Tensor:
        scores = cosine(items)
        return scores.masked_fill_(scores == 0, -torch.inf)

    return similarity


def unit_vectors(models: list[object], catalogue: Catalogue) -> Tensor:
    """Return (n_items, width) vectors of length 1, by which a diversified list compares items.

    They are the item vectors of the first model that has any. Failing that, they are a random projection of
    the items' columns in the binary users x items matrix of interactions.
    """
    for model in models:
        vectors = item_vectors(model)
        if vectors is not None:
            return normalize(vectors.detach(), dim=1)
    with random.seeded("sketch", device=CPU):  # A fixed key gives the same projection every time.
        projection = random.normal(catalogue.seen.n_rows, _PROJECTION_WIDTH)
    return normalize(catalogue.seen.binarized().transposed() @ projection.to(catalogue.device), dim=1)
