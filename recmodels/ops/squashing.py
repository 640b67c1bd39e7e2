"""Putting scores on one scale: division by a row's root mean square, and then a signed logarithm."""

import math

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.kernels import Kernel

MIN_RMS = 1e-7  # below this, a row is rounding error


def squashed(values: Tensor, gain: Tensor | float) -> Tensor:
    """sign(v) log(1 + gain |v|)."""
    return (values.abs() * gain).log1p_().copysign_(values)


def inverse_rms(rows: Tensor, n_counted: int) -> Tensor:
    """From (..., n_columns) to (...). The root mean square is taken over the first `n_counted` columns."""
    norms = torch.linalg.vector_norm(rows[..., :n_counted], dim=-1)
    return math.sqrt(n_counted) / norms.clamp(min=MIN_RMS * math.sqrt(n_counted))


def normalized(rows: Tensor, n_counted: int) -> Tensor:
    return rows * inverse_rms(rows, n_counted)[..., None]


def add_squashed(total: Tensor, values: Tensor, planes: Tensor, gains: Tensor, weights: Tensor) -> None:
    """total[r] += sum_f weights[r, f] * `squashed`(values[r, planes[f]], gains[r, f]).

    Args:
        total: (n_rows, n_columns), contiguous.
        values: (n_rows, n_planes, n_columns).
        planes: (n_terms,) int64.
        gains: (n_rows, n_terms).
        weights: (n_rows, n_terms).
    """
    arguments = total, values, planes, gains, weights
    if compiled.pays(4 * total.numel() * planes.shape[0], total, values, weights, per_request=True):
        compiled.over_rows("links.add_squashed", total.shape[0], *arguments)
    elif _ADD_SQUASHED.runs_on(weights[:, :1]):
        _ADD_SQUASHED(*arguments)
    else:
        _add_squashed(*arguments)


def _add_squashed(total: Tensor, values: Tensor, planes: Tensor, gains: Tensor, weights: Tensor) -> Tensor:
    for term in range(len(planes)):
        plane = values.index_select(1, planes[term, None])[:, 0]
        total.addcmul_(squashed(plane, gains[:, term, None]), weights[:, term, None])
    return total


def _example(n_rows: int, width: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    n_columns = 1100 + width  # more than one program takes
    total = torch.randn(n_rows, n_columns, generator=generator)
    values = torch.randn(n_rows, 2, n_columns, generator=generator)
    gains = torch.rand(n_rows, 3, generator=generator).round(decimals=1)
    return total, values, torch.tensor([1, 0, 1]), gains, torch.randn(n_rows, 3, generator=generator)


_ADD_SQUASHED = Kernel("sums of squashed scores", "links.add_squashed", _add_squashed, _example)
