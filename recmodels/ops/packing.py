"""Symmetric matrices stored as their upper triangles, which halves the work of adding up many of them."""

from __future__ import annotations

import torch
from torch import Tensor


class Packing:
    """Converts between symmetric (size, size) matrices and their packed form.

    The packed form is the upper triangle, row by row, as a vector of `width` = size (size + 1) / 2 numbers.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        # These are the row and the column of each packed number.
        self.rows, self.columns = torch.triu_indices(size, size, device=device)
        self.width = len(self.rows)
        # This is the position of each cell in the packed form.
        self.positions = self.rows.new_empty(size, size)
        self.positions[self.rows, self.columns] = torch.arange(self.width, device=device)
        self.positions[self.columns, self.rows] = torch.arange(self.width, device=device)

    def to(self, device: torch.device) -> Packing:
        return Packing(self.size, device)

    def pack(self, matrices: Tensor) -> Tensor:
        """Turn (..., size, size) symmetric matrices into (..., width) vectors."""
        return _gather_last(matrices.flatten(-2), self.rows * self.size + self.columns)

    def unpack(self, packed: Tensor) -> Tensor:
        """Turn (..., width) vectors into (..., size, size) symmetric matrices."""
        return _gather_last(packed, self.positions.flatten()).unflatten(-1, self.positions.shape)

    def outer(self, vectors: Tensor) -> Tensor:
        """Return the packed x x^T, (n, width), for each row x of the (n, size) `vectors`."""
        return torch.cat([vectors[:, row, None] * vectors[:, row:] for row in range(self.size)], dim=1)

    def sandwich(self, slices: Tensor, result: Packing) -> Tensor:
        """Return the matrix of the linear map from symmetric M_1..M_T to sum_t S_t M_t S_t^T.

        `slices` holds the S_t, as (T, result.size, size). The matrix is (T * width, result.width): a row of
        the packed M_t, side by side, times this matrix is the packed sum.
        """
        # Cell (a, b) of the sum is sum_ij S[a, i] M[i, j] S[b, j].
        row_a = slices[:, result.rows]
        row_b = slices[:, result.columns]
        # Off the diagonal, one packed number stands for both M[i, j] and M[j, i].
        mirrored = row_a[..., self.columns] * row_b[..., self.rows] * (self.rows != self.columns)
        coefficients = row_a[..., self.rows] * row_b[..., self.columns] + mirrored
        return coefficients.mT.flatten(0, 1)


def _gather_last(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[..., indices]`."""
    return values.gather(-1, indices.expand(*values.shape[:-1], -1))
