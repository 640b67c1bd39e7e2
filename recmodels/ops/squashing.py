"""Puts scores of different models on one scale.

A row of scores is divided by its root mean square (RMS), and is then squashed by a signed logarithm.
"""

import math

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.kernels import Kernel

MIN_RMS = 1e-7  # A row with a lower RMS holds only rounding error, which must not be scaled up.
_WORK_PER_LOGARITHM = 4  # A logarithm costs about as much as this many multiplications.


def squashed(values: Tensor, gain: Tensor | float) -> Tensor:
    """Return sign(v) log(1 + gain |v|) for each value v."""
    return (values.abs() * gain).log1p_().copysign_(values)


def inverse_rms(rows: Tensor, n_counted: int) -> Tensor:
    """Return 1 / RMS of the first `n_counted` columns of each row. It turns (..., n_columns) into (...)."""
    norms = torch.linalg.vector_norm(rows[..., :n_counted], dim=-1)
    return math.sqrt(n_counted) / norms.clamp(min=MIN_RMS * math.sqrt(n_counted))


def normalized(rows: Tensor, n_counted: int) -> Tensor:
    """Divide each of the (..., n_columns) rows by the RMS of its first `n_counted` columns."""
    return rows * inverse_rms(rows, n_counted)[..., None]


def add_squashed(total: Tensor, values: Tensor, channels: Tensor, gains: Tensor, weights: Tensor) -> None:
    """Add weighted, squashed scores to `total`, in place.

        total[r] += sum_t weights[r, t] * squashed(values[r, channels[t]], gains[r, t])

    Args:
        total: (n_rows, n_columns), contiguous.
        values: (n_rows, n_channels, n_columns) Several channels of scores for each row.
        channels: (n_terms,) int64. The channel that each term reads.
        gains: (n_rows, n_terms)
        weights: (n_rows, n_terms)
    """
    arguments = total, values, channels, gains, weights
    work = _WORK_PER_LOGARITHM * total.numel() * channels.shape[0]
    # "links.add_squashed" is the module and function of a Numba kernel for CPUs, and of a Triton one for
    # GPUs. The work recurs with every request to a served model, which helps to repay loading Numba.
    if compiled.is_worthwhile(work, total, values, weights, per_request=True):
        compiled.over_rows("links.add_squashed", total.shape[0], *arguments)
    # `runs_on` tests the Triton kernel for its argument's width. This one compiles alike for every width.
    elif _ADD_SQUASHED.runs_on(weights[:, :1]):
        _ADD_SQUASHED(*arguments)
    else:
        _add_squashed(*arguments)


def _add_squashed(total: Tensor, values: Tensor, channels: Tensor, gains: Tensor, weights: Tensor) -> Tensor:
    for term in range(len(channels)):
        scores = values.index_select(1, channels[term, None])[:, 0]
        total.addcmul_(squashed(scores, gains[:, term, None]), weights[:, term, None])
    return total


def _example(n_rows: int, width: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Make the arguments on which the Triton kernel is compared with its PyTorch form."""
    n_columns = 1100 + width  # A row is then too long for a single Triton program.
    total = torch.randn(n_rows, n_columns, generator=generator)
    values = torch.randn(n_rows, 2, n_columns, generator=generator)
    channels = torch.tensor([1, 0, 1])
    gains = torch.rand(n_rows, 3, generator=generator).round(decimals=1)  # Some are rounded to 0.
    weights = torch.randn(n_rows, 3, generator=generator)
    return total, values, channels, gains, weights


_ADD_SQUASHED = Kernel("sums of squashed scores", "links.add_squashed", _add_squashed, _example)
