"""Symmetric matrices stored as their upper triangles, which halves the sparse products that sum them."""

from __future__ import annotations

import torch
from torch import Tensor


class Packing:
    """Converts matrices of one size."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.rows, self.columns = torch.triu_indices(size, size, device=device)
        self.width = len(self.rows)
        self.places = self.rows.new_empty(size, size)
        self.places[self.rows, self.columns] = torch.arange(self.width, device=device)
        self.places[self.columns, self.rows] = torch.arange(self.width, device=device)

    def to(self, device: torch.device) -> Packing:
        return Packing(len(self.places), device)

    def pack(self, matrices: Tensor) -> Tensor:
        return _take(matrices.flatten(-2), self.rows * len(self.places) + self.columns)

    def unpack(self, packed: Tensor) -> Tensor:
        return _take(packed, self.places.flatten()).unflatten(-1, self.places.shape)

    def outer(self, vectors: Tensor) -> Tensor:
        """Each vector's packed product with itself."""
        return torch.cat([vectors[:, k, None] * vectors[:, k:] for k in range(len(self.places))], dim=1)

    def sandwich(self, slices: Tensor, result: Packing) -> Tensor:
        """The matrix from packed M_t, side by side, to the packed sum_t slices[t] @ M_t @ slices[t].T."""
        upper, lower = slices[:, result.rows], slices[:, result.columns]
        mirrored = upper[..., self.columns] * lower[..., self.rows] * (self.rows != self.columns)
        return (upper[..., self.rows] * lower[..., self.columns] + mirrored).mT.flatten(0, 1)


def _take(values: Tensor, places: Tensor) -> Tensor:
    return values.gather(-1, places.expand(*values.shape[:-1], -1))
