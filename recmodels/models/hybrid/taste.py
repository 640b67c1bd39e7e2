"""Low-rank features: a history is projected on the leading singular vectors of the interaction matrix.

This is PureSVD on a matrix that is normalized by the users' and the items' degrees. It captures a user's
overall taste, and scores items that never occurred together with any item of the history. The features are
inputs of the hybrid model's ranker.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.indexed import UNKNOWN
from recmodels.models.cold_start import vectors_from_attributes
from recmodels.models.hybrid.links import GAIN, POPULARITY_POWER
from recmodels.ops.dense_products import all_dots
from recmodels.ops.rotation import nearest_rotation
from recmodels.ops.sparse import SparseRows
from recmodels.ops.squashing import MIN_RMS, add_squashed, squashed
from recmodels.ops.state import VaryingDims, store, zeros
from recmodels.ops.subspace import left_singular_vectors
from recmodels.ops.tiles import in_tiles

# All of these were chosen empirically.
# Subspace iteration takes this many steps from a random start, and from the vectors of a similar matrix.
_RANDOM_START_ITERATIONS = 8
_WARM_START_ITERATIONS = 3
# A fit starts from similar vectors only if items have this many users on average. On sparser data the
# iteration has not converged, so a warm start would give other vectors than the earlier fit did. The ranker
# is trained on the features of such earlier fits, which hold out some events.
_MIN_USERS_TO_START_WARM = 200
# The rank is at most the matrix's shorter side divided by this. Further singular vectors hold only noise.
ROWS_PER_SINGULAR_VECTOR = 8
_BROAD_RANK_FRACTION = 0.25
# Gathering a candidate's factors takes about as long as this many items take in a dense product.
_GATHER_COST = 8
# Factors are gathered in tiles, or batches that fit a memory budget. This overestimate keeps them small.
_BYTES_PER_GATHERED_FACTOR = 256


class Taste(nn.Module):
    """The features x A^-1 V V^T A, for some weightings x of a history.

    V holds the leading right singular vectors of R = D_u^-1/2 X D_i^-1/2, where X is the users x items
    clicks, and D_u and D_i hold their degrees. A = D_i^0.3 adjusts for popularity. The feature "taste" uses
    all of V, and "broad_taste" only its first quarter. Each is scaled to a root mean square of 1 over the
    items, and then squashed by the signed logarithm sign(v) log(1 + GAIN |v|), which damps outliers.

    The weighting "whole" gives each item of the history the weight 1. The name of any other weighting is a
    prefix of its features' names.

    Only two groups of items have factors: those that the caller marks as frequent, for having enough users,
    and those with no events whose factors are predicted from attributes.
    """

    # These dimensions of the buffers get their sizes from fitting or loading.
    varying_dims: ClassVar[VaryingDims] = {"items": (0,), "factors": (0, 1), "gram": (0, 1)}

    def __init__(self, n_items: int, weightings: list[str]) -> None:
        super().__init__()
        prefixes = ["" if weighting == "whole" else f"{weighting}_" for weighting in weightings]
        self.names = [prefix + name for prefix in prefixes for name in ("taste", "broad_taste")]
        self.items = zeros(0, dtype=torch.int64)  # the items that have factors, in ascending order
        self.factors = zeros(0, 0)  # (len(items), rank): A V
        self.row_of_item = zeros(n_items, dtype=torch.int64)  # its row of `factors`, or 0 if it has none
        self.has_factors = zeros(n_items, dtype=torch.bool)
        self.damping = zeros(n_items)  # A^-2, so that the features are (x * damping) factors factors^T
        # This is factors^T factors / n_items, over the items of training. It gives the root mean square of a
        # history's scores without computing them.
        self.gram = zeros(0, 0)

    @property
    def broad_rank(self) -> int:
        return math.ceil(self.factors.shape[1] * _BROAD_RANK_FRACTION)

    @property
    def is_complete(self) -> bool:
        """Whether every item has factors."""
        return self.items.shape == self.damping.shape

    def fit(
        self, by_item: SparseRows, is_frequent: Tensor, rank: int, start: "TasteStart | None" = None
    ) -> None:
        """Factorize the items x users clicks. From a `start`, that takes fewer iterations."""
        frequent = is_frequent.nonzero()[:, 0]
        shorter_side = min(len(frequent), by_item.n_columns)
        rank = min(rank, math.ceil(shorter_side / ROWS_PER_SINGULAR_VECTOR))
        if start is None or by_item.n_entries < _MIN_USERS_TO_START_WARM * len(frequent):
            factors = self._factorize(by_item, frequent, rank, _RANDOM_START_ITERATIONS)
        else:
            factors = self._factorize(
                by_item, frequent, rank, _WARM_START_ITERATIONS, start.vectors(frequent)[:, :rank]
            )
        self.keep(frequent, factors, by_item.n_rows)

    def update(self, by_item: SparseRows, is_frequent: Tensor, n_fitted: int) -> None:
        """Factorize again, from the present factors and in their coordinates.

        An item with no events keeps its factors. `n_fitted` is the size of the catalogue in training.
        """
        has_events = by_item.degrees() > 0
        items = ((is_frequent & has_events) | self.has_factors).nonzero()[:, 0]
        earlier = self.factors_of(items)
        start = earlier * (self.damping.sqrt() * has_events)[items, None]
        factors = self._factorize(by_item, items, earlier.shape[1], _WARM_START_ITERATIONS, start)
        factors = self._aligned(factors, earlier)
        self.keep(items, factors.where(has_events[items, None], earlier), n_fitted)

    def add_cold_items(self, attributes: SparseRows, counts: Tensor, n_fitted: int) -> None:
        """Predict factors from `attributes` for the items whose `counts` of users are 0."""
        is_predictable = (counts == 0) & (attributes.degrees() > 0)
        items = (is_predictable | self.has_factors).nonzero()[:, 0]
        factors = self.factors_of(items)
        counts = counts[items]
        if not counts.all():
            predicted = vectors_from_attributes(attributes[items], factors, counts)[0]
            self.keep(items, factors.where(counts[:, None] > 0, predicted), n_fitted)

    def align(self, earlier: Tensor) -> None:
        """Rotate the factors to be close to `earlier` factors of the same `items`. No feature changes."""
        earlier = pad(earlier, (0, self.factors.shape[1] - earlier.shape[1]))
        self.keep(self.items, self._aligned(self.factors, earlier), len(self.damping))

    def keep(self, items: Tensor, factors: Tensor, n_fitted: int) -> None:
        """Store these items' factors. The catalogue's first `n_fitted` items set the features' scale."""
        store(self.items, items)
        store(self.factors, factors)
        self.has_factors.zero_().index_fill_(0, items, True)
        self.row_of_item.zero_().index_copy_(0, items, torch.arange(len(items), device=items.device))
        # Items that joined the catalogue after training start with a damping of 0. This makes it 1.
        self.damping.masked_fill_(self.damping == 0, 1)
        of_fitted = factors[: int((items < n_fitted).sum())]
        store(self.gram, of_fitted.T @ of_fitted / n_fitted)

    def factors_of(self, items: Tensor) -> Tensor:
        """Return the (len(items), rank) factors, with zeros for an item that has none."""
        return self.factors[self.row_of_item[items]] * self.has_factors[items, None]

    def every_vector(self, clicks: SparseRows) -> Tensor:
        """Return (n_items, rank) vectors. An item with no factors gets the mean of its users' vectors."""
        if self.is_complete:
            return self.factors
        vectors = self.factors_of(torch.arange(len(self.damping), device=self.items.device))
        rare = (~self.has_factors).nonzero()[:, 0]
        user_vectors = self._projected(clicks, [1 / clicks.at_entries(clicks.degrees())])[:, 0]
        users_of_rare = clicks.binarized().transposed()[rare]
        means = (users_of_rare @ user_vectors).div_(users_of_rare.degrees().clamp(min=1)[:, None])
        return vectors.index_copy_(0, rare, means)

    def features(self, pairs: SparseRows, weightings: list[Tensor]) -> "_TasteFeatures":
        """Return the features of a batch of histories, or queries.

        `pairs` is their (n_queries, n_items) matrix, and each weighting has a weight for each of its entries.
        """
        projected = self._projected(pairs, weightings)
        masks = _axis_masks(projected.shape[2], self.broad_rank, projected.device)
        vectors = (projected[:, :, None] * masks).flatten(1, 2)
        mean_squares = (vectors @ self.gram).mul_(vectors).sum(2, keepdim=True)
        vectors.mul_(mean_squares.clamp_(min=MIN_RMS**2).rsqrt_())
        return _TasteFeatures(self, vectors)

    def _projected(self, pairs: SparseRows, weightings: list[Tensor]) -> Tensor:
        """Return x A^-1 V for each history and weighting, as (n_histories, len(weightings), rank)."""
        factors = self.factors
        rows = pairs.columns
        damping = self.damping.index_select(0, rows)
        if not self.is_complete:
            damping *= self.has_factors.index_select(0, rows)
            rows = self.row_of_item.index_select(0, rows).int()
        pattern = SparseRows(pairs.offsets, rows, damping, factors.shape[0])
        projections = [pattern.with_values(weighting * damping) @ factors for weighting in weightings]
        return torch.stack(projections, dim=1)

    def _factorize(
        self, by_item: SparseRows, items: Tensor, rank: int, iterations: int, start: Tensor | None = None
    ) -> Tensor:
        """Return the factors A V of `items`, and set `damping` to match them."""
        user_degrees = torch.bincount(by_item.columns)
        item_degrees = by_item.degrees().clamp(min=1).float()
        self.damping.copy_(item_degrees ** (-2 * POPULARITY_POWER))
        # This is R^T. `at_entries` repeats each row's value for each of its entries.
        matrix = by_item.with_values(
            by_item.at_entries(item_degrees).mul_(user_degrees.index_select(0, by_item.columns)).rsqrt_()
        )
        if len(items) < by_item.n_rows:
            matrix = matrix[items]
        vectors = left_singular_vectors(matrix, rank, iterations, start)
        return vectors * item_degrees[items, None] ** POPULARITY_POWER

    def _aligned(self, factors: Tensor, earlier: Tensor) -> Tensor:
        """Rotate `factors` towards `earlier`. The broad axes rotate separately, to preserve their span."""
        new_blocks = factors.tensor_split([self.broad_rank], dim=1)
        old_blocks = earlier.tensor_split([self.broad_rank], dim=1)
        rotated = [
            new @ nearest_rotation(new.T @ old) if new.numel() else new
            for new, old in zip(new_blocks, old_blocks, strict=True)
        ]
        return torch.cat(rotated, dim=1)


@dataclass(frozen=True)
class TasteStart:
    """A factorization of nearly the same events, from which the subspace iteration can start.

    It must not have seen any event that the new fit holds out.
    """

    taste: Taste
    # This has each item's index in `taste`, or `UNKNOWN`. It is None if the indices are the same.
    old_items: Tensor | None = None

    def vectors(self, items: Tensor) -> Tensor:
        """Return these items' rows of the singular vectors V, with zeros for an item that had none."""
        old = items if self.old_items is None else self.old_items[items]
        scales = self.taste.damping[old].sqrt() * (old != UNKNOWN)
        return self.taste.factors_of(old) * scales[:, None]


@cache
def _axis_masks(rank: int, broad_rank: int, device: torch.device) -> Tensor:
    """Return (2, rank): a mask of all the axes, and one of the first `broad_rank`."""
    n_axes = torch.tensor([[rank], [broad_rank]], device=device)
    return (torch.arange(rank, device=device) < n_axes).float()


@dataclass(frozen=True)
class _TasteFeatures:
    taste: Taste
    # (n_queries, n_features, rank), scaled so that their products with the factors have root mean square 1.
    vectors: Tensor

    @property
    def n_features(self) -> int:
        return self.vectors.shape[1]

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add the weighted features to `total` (n_queries, n_items), approximately, in one dense product.

        The signed logarithm is taken of their weighted mean, and not of each one.
        """
        taste = self.taste
        weight_norms = torch.linalg.vector_norm(weights, 1, dim=1, keepdim=True).clamp_(min=MIN_RMS)
        combined = weights[:, None].bmm(self.vectors)[:, 0]
        products = all_dots(combined, taste.factors)
        output = total if taste.is_complete else torch.zeros_like(products)
        # This adds weight_norms * squashed(products / weight_norms, GAIN). `add_squashed` can choose among
        # several score matrices, or channels, and is given just one.
        only_channel = total.new_zeros(1, dtype=torch.int64)
        add_squashed(output, products[:, None], only_channel, GAIN / weight_norms, weight_norms)
        if output is not total:
            total.index_add_(1, taste.items, output)

    def at(self, items: Tensor) -> Tensor:
        """Return the exact features of the candidate `items`, as (n_features, n_queries, n_candidates)."""
        taste = self.taste
        factors = taste.factors
        n_candidates = items.shape[1]
        rows = items if taste.is_complete else taste.row_of_item[items]
        if _GATHER_COST * n_candidates > factors.shape[0]:
            products = (self.vectors @ factors.T).gather(2, rows[:, None].expand(-1, self.n_features, -1))
        else:
            products = in_tiles(
                lambda vectors, rows: vectors.bmm(nn.functional.embedding(rows, factors).mT),
                _BYTES_PER_GATHERED_FACTOR * factors.shape[1] * n_candidates,
                self.vectors,
                rows,
            )
        values = squashed(products, GAIN).transpose(0, 1)
        return values if taste.is_complete else values * taste.has_factors[items]
