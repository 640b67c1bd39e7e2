"""Divides the rows of the data among the processes of a DDP run. A shard is one process's part of them.

All processes hold the same seed and state. Each computes statistics on its shard, and `sum_over_processes`
adds those up, so the copies of the model never drift apart. A single process's shard is all the rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import cast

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
    """Return this process's shard, when each process is to get about as many rows."""
    n_processes = process_count()
    rank = process_rank()
    return slice(n_rows * rank // n_processes, n_rows * (rank + 1) // n_processes)


def shard_by_entries(offsets: Tensor) -> slice:
    """Return this process's shard of rows with these CSR `offsets`, when each is to get as many entries."""
    n_processes = process_count()
    n_rows = len(offsets) - 1
    if n_processes == 1:
        return slice(0, n_rows)
    n_entries = int(offsets[-1])

    def first_row_of(rank: int) -> int:
        first_entry = n_entries * rank // n_processes
        return int((offsets < first_entry).sum())

    rank = process_rank()
    is_last = rank == n_processes - 1
    return slice(first_row_of(rank), n_rows if is_last else first_row_of(rank + 1))


def entries_of(matrix: SparseRows, rows: slice) -> slice:
    """Return the positions of the entries of some consecutive rows."""
    return slice(int(matrix.offsets[rows.start]), int(matrix.offsets[rows.stop]))


def shard_of(whole: Tensor, shard: slice) -> Tensor:
    """Return `whole[shard]`. A proper part is copied, since a view would keep the rest in memory."""
    part = whole[shard]
    return whole if len(part) == len(whole) else part.clone()


def shard_rows(matrix: SparseRows, shard: slice) -> SparseRows:
    """Return `matrix[shard]`. A proper part is copied, since a view would keep the rest in memory."""
    part = matrix[shard]
    if part is matrix:
        return matrix
    # Matrices that differ only in their values get the same copy of the columns.
    columns = matrix.cached(("shard's columns", shard.start, shard.stop), part.columns.clone)
    return SparseRows(part.offsets, columns, part.values.clone(), part.n_columns)


def sum_over_processes(statistic: Tensor) -> Tensor:
    """Return the sum of all processes' `statistic`, which may be overwritten."""
    if process_count() > 1:
        statistic = statistic.contiguous()
        dist.all_reduce(statistic)
    return statistic


def any_process(flags: list[bool], device: torch.device) -> list[bool]:
    """For each flag, return whether any process has set it, so that all of them can act alike."""
    if process_count() == 1:
        return flags
    votes = torch.stack([torch.full((), float(flag), device=device) for flag in flags])
    return sum_over_processes(votes).bool().tolist()


def wait_for_all(device: torch.device) -> None:
    """Return once every process has made this call."""
    any_process([False], device)


def end_process_group() -> None:
    """Destroy the process group. Left until the interpreter exits, its threads can abort the process."""
    # Gloo's threads need the GIL to free a collective's tensors. In PyTorch 2.6, a group that is freed waits
    # for those threads while it holds the GIL, and can deadlock. Its backend releases the GIL for that wait,
    # so the last reference must be to the backend.
    is_gloo = dist.get_backend() == "gloo"
    backend = cast(dist.ProcessGroup, dist.group.WORLD)._get_backend(torch.device("cpu")) if is_gloo else None
    dist.destroy_process_group()
    del backend


def join_shards(part: Tensor, shard: slice, n_rows: int) -> Tensor:
    """Return all `n_rows` in every process, given the `part` that this one has computed for its `shard`."""
    if process_count() == 1:
        return part
    whole = part.new_zeros(n_rows, *part.shape[1:])
    whole[shard] = part
    return sum_over_processes(whole)
