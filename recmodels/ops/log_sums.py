"""Computes the log of a softmax's denominator over inner products, with little memory.

Plain autograd would hold five matrices of the logits' size at once, and this holds one.
"""

from typing import Any

import torch
from torch import Tensor

_MIN_SUM = 1e-30  # This keeps the logarithm finite if every term is left out.


def log_sums(queries: Tensor, keys: Tensor, biases: Tensor, is_left_out: Tensor | None = None) -> Tensor:
    """Compute `(queries @ keys.T + biases).logsumexp(1)`, with gradients.

    Args:
        queries: (n, width)
        keys: (m, width)
        biases: (m,) A term that is added to each key's logits.
        is_left_out: (n, m) A mask of the terms to leave out of the sums.

    Returns:
        The (n,) logarithms, in float32.
    """
    return _LogSums.apply(queries, keys, biases, is_left_out)


class _LogSums(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, queries: Tensor, keys: Tensor, biases: Tensor, is_left_out: Tensor | None
    ) -> Tensor:
        terms = torch.addmm(biases, queries, keys.T)  # Under autocast, these have its lower precision.
        maxima = terms.amax(1, keepdim=True)
        terms.sub_(maxima).exp_()
        if is_left_out is not None:
            terms.masked_fill_(is_left_out, 0)
        sums = terms.sum(1, dtype=torch.float32).clamp_(min=_MIN_SUM)
        context.save_for_backward(queries.to(terms.dtype), keys.to(terms.dtype), terms, sums)
        return sums.log() + maxima[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        queries, keys, terms, sums = context.saved_tensors
        # The logits' gradient is `terms * weights`. It is never built: the weights go on the small operands.
        weights = (gradient / sums).to(terms.dtype)[:, None]
        # One product gives the keys' gradient and, in its last column, the biases'.
        key_and_bias_gradient = terms.T @ torch.cat([queries * weights, weights], dim=1)
        query_gradient = (terms @ keys) * weights
        return query_gradient, key_and_bias_gradient[:, :-1], key_and_bias_gradient[:, -1], None
