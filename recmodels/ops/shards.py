"""Sharing work between the processes of a DDP run. In a single process every function here does nothing.

All processes hold the same data, seed and state. Each computes statistics for its share of the users,
and `sum_over_processes` makes them whole, so the copies never drift apart.
"""

import torch
import torch.distributed as dist
from torch import Tensor


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def process_rank() -> int:
    return dist.get_rank() if process_count() > 1 else 0


def own_share(n_rows: int) -> slice:
    """The rows that this process works on."""
    count, rank = process_count(), process_rank()
    return slice(n_rows * rank // count, n_rows * (rank + 1) // count)


def sum_over_processes(statistic: Tensor) -> Tensor:
    if process_count() > 1:
        statistic = statistic.contiguous()
        dist.all_reduce(statistic)
    return statistic


def any_process(wishes: list[bool], device: torch.device) -> list[bool]:
    """For each wish, whether any process has it. All must then act on it."""
    if process_count() == 1:
        return wishes
    votes = torch.stack([torch.full((), float(wish), device=device) for wish in wishes])
    return sum_over_processes(votes).bool().tolist()


def join_shares(share: Tensor, n_rows: int) -> Tensor:
    """Put together the rows that each process computed for its `own_share(n_rows)`."""
    if process_count() == 1:
        return share
    whole = share.new_zeros(n_rows, *share.shape[1:])
    whole[own_share(n_rows)] = share
    return sum_over_processes(whole)
