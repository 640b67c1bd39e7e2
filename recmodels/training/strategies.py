"""Lightning strategies for a model that is already on its device, in processes that are already connected."""

from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from recmodels.ops.shards import process_count
from recmodels.training.checkpoints import ChecksummedCheckpointIO


def choose_strategy(device: torch.device, uses_autograd: bool) -> Strategy:
    """Return the strategy for one stage of training. A model's stages are fitted one after another.

    Only autograd needs DDP. Solvers such as alternating least squares all-reduce their own statistics.
    """
    if not uses_autograd or process_count() == 1:
        return _StayOnDevice(device, checkpoint_io=ChecksummedCheckpointIO())
    return _ConnectedDDP(
        parallel_devices=[device],
        checkpoint_io=ChecksummedCheckpointIO(),
        find_unused_parameters=True,  # A custom model's `forward` may skip some parameters.
        broadcast_buffers=False,  # The buffers may hold every user's history.
    )


def _do_nothing(*arguments: Any, **options: Any) -> None:
    pass


def _return_unchanged(strategy: Strategy, value: Any, *arguments: Any, **options: Any) -> Any:
    return value


class _StayOnDevice(SingleDeviceStrategy):
    """Leaves the model on its device for the next stage, where Lightning would move it back to the CPU."""

    model_to_device = _do_nothing
    teardown = _do_nothing


class _ConnectedDDP(DDPStrategy):
    """DDP in a process group that exists already. Only the gradients pass between the processes.

    Lightning's other collectives are turned off. Only the first process logs and saves checkpoints, so it
    would wait in them for ever. Instead, our callback `StopAndCheckpoint` makes all stop at the same epoch.
    """

    local_rank = 0  # Lightning indexes `parallel_devices` by this, and that list has only our own device.

    # The processes have been started and connected.
    _configure_launcher = _do_nothing
    setup_distributed = _do_nothing
    set_world_ranks = _do_nothing

    # The model stays on its device.
    model_to_device = _do_nothing
    teardown = _do_nothing

    # No process waits for another.
    barrier = _do_nothing
    broadcast = _return_unchanged  # type: ignore[assignment]
    reduce = _return_unchanged  # type: ignore[assignment]
