"""Cuts a product of two sparse matrices down to the rows and columns that can contribute to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows


class SharedColumns(NamedTuple):
    """`candidates @ queries.T` is `matched_rows @ query_values` in the `matched` rows, and 0 in the others.

    Only the n_used columns in which some query has an entry are kept.
    """

    matched: Tensor  # (n_matched,): the candidates that have an entry in a used column, in ascending order
    matched_rows: SparseRows  # (n_matched, n_used)
    query_values: Tensor  # (n_used, n_queries), with 0 where there is no entry
    query_flags: Tensor  # (n_used, n_queries), with 1 where there is an entry


def shared_columns(candidates: SparseRows, queries: SparseRows) -> SharedColumns:
    """Cut the many `candidates` down to the columns of the few `queries`, and make the queries dense."""
    is_used = torch.zeros(candidates.n_columns, dtype=torch.bool, device=candidates.device)
    is_used[queries.columns] = True
    new_column_of = is_used.cumsum(0, dtype=torch.int32) - 1
    n_used = int(is_used.sum())

    kept_entries = is_used.index_select(0, candidates.columns).nonzero()[:, 0]
    offsets = torch.searchsorted(kept_entries, candidates.offsets.long(), out_int32=True)
    matched = offsets.diff().nonzero()[:, 0]
    matched_offsets = torch.cat([offsets[matched], offsets[-1:]])
    columns = new_column_of.index_select(0, candidates.columns.index_select(0, kept_entries))
    values = candidates.values.index_select(0, kept_entries)
    matched_rows = SparseRows(matched_offsets, columns, values, n_used)

    query_values, query_flags = candidates.values.new_zeros(2, n_used, queries.n_rows)
    cells = new_column_of[queries.columns], queries.entry_rows()
    query_values[cells] = queries.values
    query_flags[cells] = 1
    return SharedColumns(matched, matched_rows, query_values, query_flags)
