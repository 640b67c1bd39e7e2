"""The orthogonal Procrustes problem, without an SVD, which would make the host wait for a GPU."""

import torch
from torch import Tensor

_ITERATIONS = 8  # each takes about the square root of the condition number, which `_NUDGE` bounds
_NUDGE = 1e-9


def nearest_rotation(matrix: Tensor) -> Tensor:
    """The orthogonal matrix nearest to a square one: its polar factor, by Newton's iteration with scaling."""
    estimate = matrix.double().nan_to_num(0, 0, 0)
    estimate.diagonal().add_(estimate.norm() * _NUDGE + 1e-30)
    for _ in range(_ITERATIONS):
        inverse = torch.linalg.inv_ex(estimate).inverse.T
        estimate = torch.addcdiv(estimate / estimate.norm(), inverse, inverse.norm())
    return (estimate * (len(matrix) ** 0.5 / estimate.norm())).to(matrix.dtype)
