"""Solves the orthogonal Procrustes problem without an SVD, which would make the host wait for a GPU."""

import torch
from torch import Tensor

# Each iteration takes about the square root of the condition number, which the jitter bounds.
_ITERATIONS = 8
# These are added to the diagonal, so that a singular matrix, or one of zeros, can be inverted.
_RELATIVE_JITTER = 1e-9
_ABSOLUTE_JITTER = 1e-30


def nearest_rotation(matrix: Tensor) -> Tensor:
    """Return the orthogonal matrix that is nearest to the square `matrix`.

    That is its polar factor, which Newton's iteration with scaling finds: X <- X / |X| + X^-T / |X^-T|.
    Entries that are not finite count as 0.
    """
    estimate = matrix.double().nan_to_num(nan=0, posinf=0, neginf=0)
    estimate.diagonal().add_(estimate.norm() * _RELATIVE_JITTER + _ABSOLUTE_JITTER)
    for _ in range(_ITERATIONS):
        inverse_transpose = torch.linalg.inv_ex(estimate).inverse.T
        estimate = torch.addcdiv(estimate / estimate.norm(), inverse_transpose, inverse_transpose.norm())
    # The estimate is now a multiple of an orthogonal matrix, whose Frobenius norm is sqrt(size).
    scale = len(matrix) ** 0.5 / estimate.norm()
    return (estimate * scale).to(matrix.dtype)
