"""Counts and repeated clicks as confidence, for the models of implicit feedback."""

import math

import torch

from recmodels.ops.sparse import SparseRows

_LEAST_COUNT = 1e-6  # stands in for a count of 0 or less, which has no logarithm


def strengths(counts: SparseRows) -> SparseRows:
    """x_ui = log2(1 + n_ui / g_u), where g_u is the geometric mean of the user's counts n.

    The counts' unit does not matter, and equal counts give 1, as bare clicks do. NaN is a count of 1.
    """
    logs = counts.values.nan_to_num(1.0).clamp_(min=_LEAST_COUNT).log_()
    means = counts.row_sums(logs) / counts.degrees()
    return counts.with_values(torch.nn.functional.softplus(logs - means[counts.entry_rows()]) / math.log(2))
