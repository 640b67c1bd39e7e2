"""Dropout whose random numbers cost little on a CPU."""

import torch
from torch import Tensor


def dropout(values: Tensor, probability: float) -> Tensor:
    """As in training. On a CPU one draw gives eight masks, so the `probability` is rounded to 256ths."""
    if not values.is_cpu:
        return torch.nn.functional.dropout(values, probability)
    if not (n_dropped := min(255, round(256 * probability))):
        return values
    draws = torch.empty(values.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.uint8)[: values.numel()].view(values.shape)
    return values * (levels >= n_dropped).to(values.dtype).mul_(256 / (256 - n_dropped))
