"""Solving for the core and the period factors, given the users and the items."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SliceErrors:
    """The squared error as a function of each period's flattened slice w_t of the core, in float64.

    sum_t (w_t @ grams[t] @ w_t - 2 * targets[t] @ w_t) + squares
    """

    grams: Tensor
    targets: Tensor
    squares: Tensor
    shape: tuple[int, int]  # of a slice

    @classmethod
    def given_biases(cls, grams: Tensor, targets: Tensor, squares: Tensor) -> SliceErrors:
        """From the terms (t, a, b, a, b) and (t, a, b) for bordered slices (see `TuckerFactors.slices`)."""
        n_periods, a, b = targets[:, :-1, :-1].shape
        of_biases = grams[..., -1, 0] + grams[..., 0, -1]
        border = of_biases - 2 * targets
        return cls(
            grams[:, :a, :b, :a, :b].reshape(n_periods, a * b, a * b),
            (targets - of_biases)[:, :a, :b].flatten(1),
            squares + (border[:, -1, 0] + border[:, 0, -1]).sum(),
            (a, b),
        )

    def total(self, core: Tensor, periods: Tensor) -> Tensor:
        slices = (periods @ core.flatten(0, 1).T).double()
        return self.squares + (slices * ((self.grams @ slices[..., None])[..., 0] - 2 * self.targets)).sum()


def solve_core(
    errors: SliceErrors, periods: Tensor, constant_penalty: Tensor | float, drift_penalty: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The best core for the given period factors, then the best period factors for that core."""
    periods, size, rank = periods.double(), errors.targets.shape[1], periods.shape[1]
    system = torch.einsum("tcd,tpq->cpdq", periods[:, :, None] * periods[:, None], errors.grams)
    system = system.reshape(rank * size, rank * size)
    system.diagonal()[:size] += constant_penalty
    system.diagonal()[size:] += drift_penalty
    core = torch.linalg.solve_ex(system, (periods.T @ errors.targets).flatten()).result.view(rank, size).T

    grams = core.T @ errors.grams @ core
    system, targets = grams[:, 1:, 1:], (errors.targets @ core - grams[:, 0])[:, 1:, None]
    system.diagonal(dim1=1, dim2=2).add_(drift_penalty)
    periods[:, 1:] = torch.linalg.solve_ex(system, targets).result[..., 0]
    return _single(core).reshape(*errors.shape, rank), _single(periods)


def _single(values: Tensor) -> Tensor:
    """To float32. Unused factors decay for ever, and would slow every product once they were subnormal."""
    return torch.nn.functional.hardshrink(values, 1e-9).float()
