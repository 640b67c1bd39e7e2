"""Turns counts and repeated clicks into confidence weights, for the models of implicit feedback."""

import math

from torch.nn.functional import softplus

from recmodels.ops.sparse import SparseRows

_MIN_COUNT = 1e-6  # stands in for a count of 0 or less, which has no logarithm


def strengths(counts: SparseRows) -> SparseRows:
    """Map the (n_users, n_items) counts n_ui to log2(1 + n_ui / g_u), where g_u is u's geometric mean count.

    These strengths are the confidence weights. The counts' unit does not matter, and equal counts give 1,
    as clicks without counts do. NaN is a count of 1.
    """
    log_counts = counts.values.nan_to_num(1.0).clamp_(min=_MIN_COUNT).log_()
    n_items_by_user = counts.degrees()
    mean_log_counts = counts.row_sums(log_counts) / n_items_by_user
    # softplus(log x) is log(1 + x).
    return counts.with_values(softplus(log_counts - mean_log_counts[counts.entry_rows()]) / math.log(2))
