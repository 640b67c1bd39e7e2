"""Putting rows of any size on one scale, and summing them."""

import math

import torch
from torch import Tensor

from recmodels.ops import compiled

MIN_RMS = 1e-7  # below this, a row is rounding error
_LOG_COST = 3  # multiplications


def add_squashed(total: Tensor, signals: Tensor, gain: float, weights: Tensor, counted: int) -> None:
    """total += sum_k weights_k sign(s_k) log(1 + gain |s_k| / rms(s_k)), for each row.

    `signals` is (k, rows, columns), and `weights` (rows, k). The root mean square is over the first `counted`
    columns.
    """
    if total.is_contiguous() and compiled.pays(
        _LOG_COST * signals.numel(), total, signals, weights, per_request=True
    ):
        compiled.over_rows("scores.add_squashed", len(total), signals, gain, MIN_RMS, counted, weights, total)
        return
    rms = torch.linalg.vector_norm(signals[..., :counted], dim=2, keepdim=True) / math.sqrt(counted)
    squashed = signals.abs().mul_(gain / rms.clamp_(min=MIN_RMS)).log1p_().copysign_(signals)
    total[:, None].baddbmm_(weights[:, None], squashed.transpose(0, 1))
