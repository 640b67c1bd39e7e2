"""The training cases of an RBM.

A case is one example for the machine: a user, with a visible unit for each item, or an item, with a visible
unit for each user. A conditional RBM also gets flags, which mark the units that the case has rated or tagged.
The baseline predicts a rating from biases and tags, before the hidden units add their input.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.models.rbm.cells import ObservedCells, SparseCells
from recmodels.ops.sparse import SparseRows

# These two were chosen empirically, to keep a case with many ratings from saturating the hidden units.
# Beyond about this many ratings, a case's weights are scaled down as n_ratings^-1/2.
_MANY_RATINGS = 200
# A case's vector of flags of one kind is scaled to this Euclidean norm.
_FLAGS_NORM = 3.0


@dataclass(frozen=True)
class CaseMatrices:
    """What is observed of some cases, as sparse (n_cases, n_units) matrices."""

    ratings: SparseRows  # real ratings, and any pseudo-ratings that were guessed from tags
    baseline: Tensor  # (n_entries,): the baseline's prediction for each entry of `ratings`
    flags: tuple[SparseRows, ...]  # the rated flags and then the tagged flags, as far as the model has them

    def transposed(self) -> CaseMatrices:
        return self._rearranged(SparseRows.transposed)

    def __getitem__(self, cases: Tensor | slice) -> CaseMatrices:
        return self._rearranged(lambda matrix: matrix[cases])

    def to(self, device: torch.device) -> CaseMatrices:
        ratings = self.ratings.to(device)
        flags = tuple(ratings if matrix is self.ratings else matrix.to(device) for matrix in self.flags)
        return CaseMatrices(ratings, self.baseline.to(device), flags)

    def _rearranged(self, rearrange: Callable[[SparseRows], SparseRows]) -> CaseMatrices:
        """Apply `rearrange` to each matrix, and move the baseline's entries along with the ratings."""
        numbered = rearrange(self.ratings.numbered())
        old_positions = numbered.values
        ratings = numbered.with_values(self.ratings.values.index_select(0, old_positions))
        # The rated flags are often the ratings matrix itself. Keeping them so saves a copy.
        flags = tuple(ratings if matrix is self.ratings else rearrange(matrix) for matrix in self.flags)
        return CaseMatrices(ratings, self.baseline.index_select(0, old_positions), flags)


@dataclass(frozen=True)
class ConditionFlags:
    """One kind of flag, rated or tagged. Each of the `cells` holds its case's `scale`, and the rest are 0."""

    cells: ObservedCells
    scale: Tensor  # (n_cases, 1)


class CaseBatch:
    """A batch of cases, laid out for the matrix products of contrastive divergence.

    Attributes:
        cells: The (case, unit) cells that hold a rating, in the storage format and order that `layout` picks.
        ratings: (n_entries,), in the order of `cells`.
        baseline: (n_entries,), in the same order.
        weight_scale: (n_cases, 1), the factor on the visible-to-hidden weights for each case.
        flags: The rated flags and then the tagged flags, as far as the model has them.
    """

    def __init__(
        self,
        matrices: CaseMatrices,
        normalize: bool,
        layout: Callable[[SparseRows], ObservedCells] = SparseCells,
    ) -> None:
        ratings = matrices.ratings
        self.cells = layout(ratings)
        self.ratings = self.cells.arranged(ratings.values)
        self.baseline = self.cells.arranged(matrices.baseline)

        def scale_column(scales: Tensor) -> Tensor:
            if not normalize:
                scales = torch.ones_like(scales)
            return scales[:, None].to(self.ratings.dtype)

        self.weight_scale = scale_column((1 + ratings.degrees() / _MANY_RATINGS).rsqrt())
        self.flags = []
        for matrix in matrices.flags:
            cells = self.cells if matrix is ratings else layout(matrix)
            n_flags = matrix.degrees().clamp(min=1)
            self.flags.append(ConditionFlags(cells, scale_column(_FLAGS_NORM * n_flags.rsqrt())))
