"""Signals of low rank: a history, projected on the leading singular vectors of all histories."""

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
from recmodels.ops.products import all_dots
from recmodels.ops.rotation import nearest_rotation
from recmodels.ops.sparse import SparseRows
from recmodels.ops.squashing import MIN_RMS, add_squashed, squashed
from recmodels.ops.state import VaryingDims, store, zeros
from recmodels.ops.subspace import left_singular_vectors
from recmodels.ops.tiles import in_tiles

_ITERATIONS = 8
_WARM_ITERATIONS = 3
_ROWS_PER_AXIS = 8  # further singular vectors hold only noise


class Taste(nn.Module):
    """x A^-1 V V^T A for some weightings x of a history. A broad signal takes the first quarter of V.

    V holds the leading right singular vectors of R, with R and A as in `count_neighbours`. Only frequent
    items have a row of it, and those with no events that their attributes place.
    """

    varying_dims: ClassVar[VaryingDims] = {"items": (0,), "factors": (0, 1), "gram": (0, 1)}

    def __init__(self, n_items: int, weightings: list[str]) -> None:
        super().__init__()
        prefixes = ["" if weighting == "whole" else f"{weighting}_" for weighting in weightings]
        self.names = [prefix + name for prefix in prefixes for name in ("taste", "broad_taste")]
        self.items = zeros(0, dtype=torch.int64)  # that have factors, in ascending order
        self.factors = zeros(0, 0)  # A V
        self.row_of_item = zeros(n_items, dtype=torch.int64)  # 0 for an item with no factors
        self.has_factors = zeros(n_items, dtype=torch.bool)
        self.damping = zeros(n_items)  # A^-2
        self.gram = zeros(0, 0)  # of the factors, as a mean over the items of training

    @property
    def broad_rank(self) -> int:
        return math.ceil(self.factors.shape[1] / 4)

    def fit(
        self, by_item: SparseRows, is_frequent: Tensor, rank: int, start: "TasteStart | None" = None
    ) -> None:
        frequent = is_frequent.nonzero()[:, 0]
        rank = min(rank, math.ceil(min(len(frequent), by_item.n_columns) / _ROWS_PER_AXIS))
        if start is None:
            factors = self._factorized(by_item, frequent, rank, _ITERATIONS)
        else:
            factors = self._factorized(
                by_item, frequent, rank, _WARM_ITERATIONS, start.vectors(frequent)[:, :rank]
            )
        self.keep(frequent, factors, by_item.n_rows)

    def follow(self, by_item: SparseRows, is_frequent: Tensor, counted: int) -> None:
        """Fit again from the present factors, and in their coordinates. Items with no events stay."""
        has_events = by_item.degrees() > 0
        items = ((is_frequent & has_events) | self.has_factors).nonzero()[:, 0]
        earlier = self.factors_of(items)
        start = earlier * (self.damping.sqrt() * has_events)[items, None]
        factors = self._factorized(by_item, items, earlier.shape[1], _WARM_ITERATIONS, start)
        self.keep(items, self._aligned(factors, earlier).where(has_events[items, None], earlier), counted)

    def place(self, attributes: SparseRows, counts: Tensor, counted: int) -> None:
        """Give factors to the items that have `attributes`, and by their `counts` no events."""
        items = (((counts == 0) & (attributes.degrees() > 0)) | self.has_factors).nonzero()[:, 0]
        factors, counts = self.factors_of(items), counts[items]
        if not counts.all():
            placed = vectors_from_attributes(attributes[items], factors, counts)[0]
            self.keep(items, factors.where(counts[:, None] > 0, placed), counted)

    def align(self, earlier: Tensor) -> None:
        """Rotate the factors to be like `earlier` ones, of the same `items`. No signal changes."""
        earlier = pad(earlier, (0, self.factors.shape[1] - earlier.shape[1]))
        self.keep(self.items, self._aligned(self.factors, earlier), len(self.damping))

    def keep(self, items: Tensor, factors: Tensor, counted: int) -> None:
        """The first `counted` items of the catalogue set the scale of the signals."""
        store(self.items, items)
        store(self.factors, factors)
        self.has_factors.zero_().index_fill_(0, items, True)
        self.row_of_item.zero_().index_copy_(0, items, torch.arange(len(items), device=items.device))
        self.damping.masked_fill_(self.damping == 0, 1)
        of_training = factors[: int((items < counted).sum())]
        store(self.gram, of_training.T @ of_training / counted)

    def factors_of(self, items: Tensor) -> Tensor:
        """0 for an item that has none."""
        return self.factors[self.row_of_item[items]] * self.has_factors[items, None]

    def every_vector(self, clicks: SparseRows) -> Tensor:
        """A row per item. A rare item has the mean of the vectors of its users, who have `clicks`."""
        if self.is_complete:
            return self.factors
        vectors = self.factors_of(torch.arange(len(self.damping), device=self.items.device))
        rare = (~self.has_factors).nonzero()[:, 0]
        of_users = self._projected(clicks, [1 / clicks.at_entries(clicks.degrees())])[:, 0]
        by_item = clicks.flags().transposed()[rare]
        return vectors.index_copy_(
            0, rare, (by_item @ of_users).div_(by_item.degrees().clamp(min=1)[:, None])
        )

    def features(self, pairs: SparseRows, weightings: list[Tensor]) -> "_TasteFeatures":
        projected = self._projected(pairs, weightings)
        masks = _axis_masks(projected.shape[2], self.broad_rank, projected.device)
        vectors = (projected[:, :, None] * masks).flatten(1, 2)
        mean_squares = (vectors @ self.gram).mul_(vectors).sum(2, keepdim=True)
        return _TasteFeatures(self, vectors.mul_(mean_squares.clamp_(min=MIN_RMS**2).rsqrt_()))

    @property
    def is_complete(self) -> bool:
        """Whether every item has factors."""
        return self.items.shape == self.damping.shape

    def _projected(self, pairs: SparseRows, weightings: list[Tensor]) -> Tensor:
        """(n_rows, len(weightings), rank)."""
        factors = self.factors
        rows = pairs.columns
        damping = self.damping.index_select(0, rows)
        if not self.is_complete:
            damping *= self.has_factors.index_select(0, rows)
            rows = self.row_of_item.index_select(0, rows).int()
        pattern = SparseRows(pairs.offsets, rows, damping, factors.shape[0])
        return torch.stack([pattern.with_values(own * damping) @ factors for own in weightings], dim=1)

    def _factorized(
        self, by_item: SparseRows, items: Tensor, rank: int, iterations: int, start: Tensor | None = None
    ) -> Tensor:
        d_u = torch.bincount(by_item.columns)
        d_i = by_item.degrees().clamp(min=1).float()
        self.damping.copy_(d_i ** (-2 * POPULARITY_POWER))
        matrix = by_item.with_values(
            by_item.at_entries(d_i).mul_(d_u.index_select(0, by_item.columns)).rsqrt_()
        )
        if len(items) < by_item.n_rows:
            matrix = matrix[items]
        return left_singular_vectors(matrix, rank, iterations, start) * d_i[items, None] ** POPULARITY_POWER

    def _aligned(self, factors: Tensor, earlier: Tensor) -> Tensor:
        """The broad axes turn among themselves."""
        parts = (table.tensor_split([self.broad_rank], dim=1) for table in (factors, earlier))
        turned = [
            own @ nearest_rotation(own.T @ old) if own.numel() else own
            for own, old in zip(*parts, strict=True)
        ]
        return torch.cat(turned, dim=1)


@dataclass(frozen=True)
class TasteStart:
    """The taste of nearly the same rows, from which the subspace iteration can start.

    It must have seen no row that the new fit is to hold out.
    """

    taste: Taste
    old_items: Tensor | None = None  # each item's index there, or `UNKNOWN`; None if they are the same

    def vectors(self, items: Tensor) -> Tensor:
        """The rows of V, with 0 for an item that had none."""
        old = items if self.old_items is None else self.old_items[items]
        scales = self.taste.damping[old].sqrt() * (old != UNKNOWN)
        return self.taste.factors_of(old) * scales[:, None]


@cache
def _axis_masks(rank: int, broad_rank: int, device: torch.device) -> Tensor:
    """(2, rank): all the axes, and the broad ones."""
    return (torch.arange(rank, device=device) < torch.tensor([[rank], [broad_rank]], device=device)).float()


@dataclass(frozen=True)
class _TasteFeatures:
    taste: Taste
    vectors: Tensor  # (n_queries, n_features, rank); their products with the factors have the rms 1

    @property
    def n_features(self) -> int:
        return self.vectors.shape[1]

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """One dense product for all the signals: their weighted mean is squashed, and not each of them."""
        taste = self.taste
        size = torch.linalg.vector_norm(weights, 1, dim=1, keepdim=True).clamp_(min=MIN_RMS)
        products = all_dots(weights[:, None].bmm(self.vectors)[:, 0], taste.factors)
        of_items = total if taste.is_complete else torch.zeros_like(products)
        add_squashed(of_items, products[:, None], total.new_zeros(1, dtype=torch.int64), GAIN / size, size)
        if of_items is not total:
            total.index_add_(1, taste.items, of_items)

    def at(self, items: Tensor) -> Tensor:
        taste = self.taste
        factors = taste.factors
        n_candidates = items.shape[1]
        rows = items if taste.is_complete else taste.row_of_item[items]
        if 8 * n_candidates > factors.shape[0]:  # a dense product is then quicker than gathering
            products = (self.vectors @ factors.T).gather(2, rows[:, None].expand(-1, self.n_features, -1))
        else:
            products = in_tiles(
                lambda vectors, rows: vectors.bmm(nn.functional.embedding(rows, factors).mT),
                256 * factors.shape[1] * n_candidates,
                self.vectors,
                rows,
            )
        values = squashed(products, GAIN).transpose(0, 1)
        return values if taste.is_complete else values * taste.has_factors[items]
