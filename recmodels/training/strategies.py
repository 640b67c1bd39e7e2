"""Lightning's strategies, for a model that is on its device already, in processes that are connected."""

from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from recmodels.ops.shards import process_count
from recmodels.training.checkpoints import CheckedFiles


def strategy(device: torch.device, by_autograd: bool) -> Strategy:
    """A solver sums its own statistics over the processes, so only autograd needs DDP."""
    if not by_autograd or process_count() == 1:
        return _InPlace(device, checkpoint_io=CheckedFiles())
    return _Joined(
        parallel_devices=[device],
        checkpoint_io=CheckedFiles(),
        find_unused_parameters=True,  # a `forward` may skip some
        broadcast_buffers=False,  # they may hold every user's history
    )


def _nothing(*arguments: Any, **options: Any) -> None:
    pass


def _as_it_is(strategy: Strategy, value: Any, *arguments: Any, **options: Any) -> Any:
    return value


class _InPlace(SingleDeviceStrategy):
    """The model must stay on its device for the next stage."""

    model_to_device = teardown = _nothing


class _Joined(DDPStrategy):
    """DDP in the process group of `runs.processes`, with no collective but that of the gradients.

    Only the first process has loggers and saves checkpoints, so it would wait for the others for ever.
    `Stopping` keeps the processes together.
    """

    local_rank = 0  # the index of this process's device in `parallel_devices`
    _configure_launcher = setup_distributed = set_world_ranks = _nothing
    model_to_device = teardown = barrier = _nothing
    broadcast = reduce = _as_it_is  # type: ignore[assignment]
