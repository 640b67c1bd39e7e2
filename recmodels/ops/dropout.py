"""A dropout that draws few random numbers on a CPU, where they are costly."""

import torch
from torch import Tensor

_N_BYTE_VALUES = 256


def dropout(values: Tensor, probability: float) -> Tensor:
    """Zero each of the `values` with this `probability`, and scale up the rest to keep the mean.

    It has no evaluation mode, so pass a probability of 0 outside training. On a CPU each value gets one
    random byte, so one 64-bit draw serves eight values and the probability is rounded to 256ths.
    """
    if not values.is_cpu:
        return torch.nn.functional.dropout(values, probability)
    threshold = min(_N_BYTE_VALUES - 1, round(_N_BYTE_VALUES * probability))
    if threshold == 0:
        return values
    draws = torch.empty(values.numel() // 8 + 1, dtype=torch.int64)
    draws.random_(-(2**63), None)  # The whole range of int64 makes every bit random.
    random_bytes = draws.view(torch.uint8)[: values.numel()].view(values.shape)
    scale = _N_BYTE_VALUES / (_N_BYTE_VALUES - threshold)
    return values * (random_bytes >= threshold).to(values.dtype).mul_(scale)
