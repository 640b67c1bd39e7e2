"""What a machine sees: one case per user, or one per item."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.models.rbm.cells import Cells, SparseCells
from recmodels.ops.sparse import SparseRows

# A case's coupling to the hidden units falls as ratings^-1/2 beyond about this many, or they would saturate.
_MANY_RATINGS = 200
# The length of a case's vector of flags of one kind.
_FLAGS_LENGTH = 3.0


@dataclass(frozen=True)
class Evidence:
    """Matrices of cases x units. `baseline` has the entries of `ratings`."""

    ratings: SparseRows  # real and pseudo
    baseline: Tensor
    flags: tuple[SparseRows, ...]  # the kinds of condition, in order

    def transposed(self) -> Evidence:
        return self._rearranged(SparseRows.transposed)

    def __getitem__(self, cases: Tensor | slice) -> Evidence:
        return self._rearranged(lambda matrix: matrix[cases])

    def to(self, device: torch.device) -> Evidence:
        ratings = self.ratings.to(device)
        flags = tuple(ratings if kind is self.ratings else kind.to(device) for kind in self.flags)
        return Evidence(ratings, self.baseline.to(device), flags)

    def _rearranged(self, change: Callable[[SparseRows], SparseRows]) -> Evidence:
        ratings = self.ratings
        moved = change(ratings.numbered())
        changed = moved.with_values(ratings.values.index_select(0, moved.values))
        # The rated flags are often the ratings matrix itself, and then stay so.
        flags = tuple(changed if kind is ratings else change(kind) for kind in self.flags)
        return Evidence(changed, self.baseline.index_select(0, moved.values), flags)


@dataclass(frozen=True)
class Flags:
    """One kind of condition: 1 in each of `cells`, times the case's `scale`."""

    cells: Cells
    scale: Tensor  # (cases, 1)


class Cases:
    """Evidence, laid out for multiplying."""

    def __init__(
        self, evidence: Evidence, normalize: bool, form: Callable[[SparseRows], Cells] = SparseCells
    ) -> None:
        ratings = evidence.ratings
        self.cells = form(ratings)
        self.ratings, self.baseline = (
            self.cells.arranged(ratings.values),
            self.cells.arranged(evidence.baseline),
        )

        def scale(normalized: Tensor) -> Tensor:
            return (normalized if normalize else torch.ones_like(normalized))[:, None].to(self.ratings.dtype)

        self.coupling = scale((1 + ratings.degrees() / _MANY_RATINGS).rsqrt())
        self.flags = [
            Flags(
                self.cells if kind is ratings else form(kind),
                scale(_FLAGS_LENGTH * kind.degrees().clamp(min=1).rsqrt()),
            )
            for kind in evidence.flags
        ]
