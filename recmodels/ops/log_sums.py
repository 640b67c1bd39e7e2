"""The denominator of a softmax over inner products, with one matrix of logits in memory and not five."""

from typing import Any

import torch
from torch import Tensor

_LEAST_SUM = 1e-30  # keeps the logarithm finite if every term is left out


def log_sums(queries: Tensor, keys: Tensor, biases: Tensor, is_left_out: Tensor | None = None) -> Tensor:
    """`(queries @ keys.T + biases).logsumexp(1)` in float32, without the terms of a mask."""
    return _LogSums.apply(queries, keys, biases, is_left_out)


class _LogSums(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, queries: Tensor, keys: Tensor, biases: Tensor, is_left_out: Tensor | None
    ) -> Tensor:
        terms = torch.addmm(biases, queries, keys.T)  # in the precision of any autocast
        maxima = terms.amax(1, keepdim=True)
        terms.sub_(maxima).exp_()
        if is_left_out is not None:
            terms.masked_fill_(is_left_out, 0)
        sums = terms.sum(1, dtype=torch.float32).clamp_(min=_LEAST_SUM)
        context.save_for_backward(queries.to(terms.dtype), keys.to(terms.dtype), terms, sums)
        return sums.log() + maxima[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        queries, keys, terms, sums = context.saved_tensors
        factors = (gradient / sums).to(terms.dtype)[:, None]
        of_keys = terms.T @ torch.cat([queries * factors, factors], dim=1)
        return (terms @ keys) * factors, of_keys[:, :-1], of_keys[:, -1], None
