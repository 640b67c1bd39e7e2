"""Solves for a Tucker factorization's core and period factors, given its user and item factors.

The tensor's cells are the ratings, by user, item and period of time. The core is (a, b, c), where those are
the three axes' ranks. The *slice* of period t is W_t = sum_k core[:, :, k] * period_factors[t, k].
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

# Unused factors decay for ever, and would slow every product once they were subnormal.
_FLUSH_TO_ZERO = 1e-9


@dataclass(frozen=True)
class SliceErrors:
    """The squared error as a quadratic function of each period's flattened slice w_t, in float64.

    error = sum_t (w_t @ grams[t] @ w_t - 2 * targets[t] @ w_t) + constant
    """

    grams: Tensor  # (n_periods, a * b, a * b)
    targets: Tensor  # (n_periods, a * b)
    constant: Tensor
    slice_shape: tuple[int, int]  # (a, b)

    @classmethod
    def from_bordered(cls, grams: Tensor, targets: Tensor, sum_of_squares: Tensor) -> SliceErrors:
        """Build the function from the same terms for slices that have a border for the biases.

        The border is a last row and a last column. Each starts with a fixed 1, which multiplies a bias, and
        is 0 elsewhere. Its terms therefore move into the targets and the constant.

        Args:
            grams: (n_periods, a + 1, b + 1, a + 1, b + 1) The quadratic terms.
            targets: (n_periods, a + 1, b + 1) The linear terms.
            sum_of_squares: The sum of the squared values of all observed cells.
        """
        n_periods, a, b = targets[:, :-1, :-1].shape
        bias_terms = grams[..., -1, 0] + grams[..., 0, -1]
        border = bias_terms - 2 * targets
        return cls(
            grams=grams[:, :a, :b, :a, :b].reshape(n_periods, a * b, a * b),
            targets=(targets - bias_terms)[:, :a, :b].flatten(1),
            constant=sum_of_squares + (border[:, -1, 0] + border[:, 0, -1]).sum(),
            slice_shape=(a, b),
        )

    def total(self, core: Tensor, period_factors: Tensor) -> Tensor:
        """Return the squared error of an (a, b, c) core with (n_periods, c) period factors."""
        slices = (period_factors @ core.flatten(0, 1).T).double()
        times_grams = (self.grams @ slices[..., None])[..., 0]
        return self.constant + (slices * (times_grams - 2 * self.targets)).sum()


def solve_core_and_periods(
    errors: SliceErrors,
    period_factors: Tensor,
    constant_penalty: Tensor | float,
    drift_penalty: Tensor | float,
) -> tuple[Tensor, Tensor]:
    """Find the best core for the given period factors, and then the best period factors for that core.

    Args:
        errors: The squared error to minimize.
        period_factors: (n_periods, c) Their first column is 1, and stays so.
        constant_penalty: The L2 penalty on core[:, :, 0], which does not change with time.
        drift_penalty: The L2 penalty on the rest of the core and on the period factors.

    Returns:
        The (a, b, c) core and the (n_periods, c) period factors, in float32.
    """
    periods = period_factors.double()
    slice_size = errors.targets.shape[1]
    rank = periods.shape[1]

    system = torch.einsum("tcd,tpq->cpdq", periods[:, :, None] * periods[:, None], errors.grams)
    system = system.reshape(rank * slice_size, rank * slice_size)
    system.diagonal()[:slice_size] += constant_penalty
    system.diagonal()[slice_size:] += drift_penalty
    targets = (periods.T @ errors.targets).flatten()
    core = torch.linalg.solve_ex(system, targets).result.view(rank, slice_size).T

    grams = core.T @ errors.grams @ core
    system = grams[:, 1:, 1:]
    targets = (errors.targets @ core - grams[:, 0])[:, 1:, None]
    system.diagonal(dim1=1, dim2=2).add_(drift_penalty)
    periods[:, 1:] = torch.linalg.solve_ex(system, targets).result[..., 0]
    return _to_float32(core).reshape(*errors.slice_shape, rank), _to_float32(periods)


def _to_float32(values: Tensor) -> Tensor:
    return hardshrink(values, _FLUSH_TO_ZERO).float()
