"""Sharing work between the processes of a DDP run. In a single process every function here does nothing.

All processes hold the same seed and state. Each keeps a shard of the ratings and computes its statistics,
and `sum_over_processes` makes them whole, so the copies never drift apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor

from recmodels.ops.sparse import SparseRows

_is_alone = ContextVar("is_alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Inside the block, this process works as if there were no others."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def process_count() -> int:
    is_connected = dist.is_available() and dist.is_initialized() and not _is_alone.get()
    return dist.get_world_size() if is_connected else 1


def process_rank() -> int:
    return dist.get_rank() if process_count() > 1 else 0


def own_shard(n_rows: int) -> slice:
    """The rows that this process works on, of rows that cost alike."""
    count, rank = process_count(), process_rank()
    return slice(n_rows * rank // count, n_rows * (rank + 1) // count)


def shard_by_entries(offsets: Tensor) -> slice:
    """As `own_shard`, for rows that start at these `offsets`, so that each process gets as many entries."""
    count, rank, n_rows = process_count(), process_rank(), len(offsets) - 1
    if count == 1:
        return slice(0, n_rows)
    start, stop = (int((offsets < int(offsets[-1]) * place // count).sum()) for place in (rank, rank + 1))
    return slice(start, stop if rank + 1 < count else n_rows)


def entries_of(matrix: SparseRows, rows: slice) -> slice:
    return slice(int(matrix.offsets[rows.start]), int(matrix.offsets[rows.stop]))


def shard_of(whole: Tensor, shard: slice) -> Tensor:
    """`whole[shard]`, without holding on to the rest, as a view would."""
    return whole if len(part := whole[shard]) == len(whole) else part.clone()


def shard_rows(matrix: SparseRows, shard: slice) -> SparseRows:
    """As `shard_of`, for the rows of a matrix."""
    if (part := matrix[shard]) is matrix:
        return matrix
    return SparseRows(part.offsets, part.columns.clone(), part.values.clone(), part.n_columns)


def sum_over_processes(statistic: Tensor) -> Tensor:
    if process_count() > 1:
        statistic = statistic.contiguous()
        dist.all_reduce(statistic)
    return statistic


def any_process(flags: list[bool], device: torch.device) -> list[bool]:
    """For each flag, whether any process has set it. All must then act on it."""
    if process_count() == 1:
        return flags
    votes = torch.stack([torch.full((), float(flag), device=device) for flag in flags])
    return sum_over_processes(votes).bool().tolist()


def wait_for_all(device: torch.device) -> None:
    any_process([False], device)


def join_shards(part: Tensor, shard: slice, n_rows: int) -> Tensor:
    """Put together the rows that each process computed for its `shard` of `n_rows`."""
    if process_count() == 1:
        return part
    whole = part.new_zeros(n_rows, *part.shape[1:])
    whole[shard] = part
    return sum_over_processes(whole)
