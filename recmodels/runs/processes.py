"""Chooses a run's devices and, if there are several, has Lightning start and connect a process for each."""

import os
from collections.abc import Callable
from typing import Any

import torch
from lightning import Fabric
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from pydantic import PositiveInt

from recmodels.errors import UserError, require
from recmodels.ops.devices import choose_device, named_device
from recmodels.runs.lockstep import COLLECTIVE_TIMEOUT
from recmodels.training.loop import quiet_lightning
from recmodels.training.settings import TrainerSettings

# These are Lightning's own lists of the child processes that it started. If a listed child fails, Lightning
# kills this process too.
_watched_process_lists: list[list[Any]] = []


class RunTrainerSettings(TrainerSettings):
    """Adds the trainer settings that only the command line has. Their defaults are in conf/config.yaml."""

    accelerator: str
    devices: int | str | list[int]
    num_nodes: PositiveInt
    enable_progress_bar: bool
    enable_checkpointing: bool

    @property
    def has_one_device(self) -> bool:
        n_devices = len(self.devices) if isinstance(self.devices, list) else self.devices
        return n_devices == 1 and self.num_nodes == 1


def is_first_process(trainer: RunTrainerSettings) -> bool:
    """Say whether this process has rank 0. The environment tells that before the processes connect."""
    if trainer.has_one_device:  # Such a run is alone, whatever rank a launcher has given it.
        return True
    return all(
        os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )


def plan_devices(trainer: RunTrainerSettings, shards_users: bool) -> Callable[[], torch.device]:
    """Check the trainer's device settings, and return a function that gives this process's device.

    With several devices, that function also starts a process for each, which runs the same command line.
    A process touches only its own GPU, even to test it, since another job may hold the others.

    Args:
        trainer: The settings `accelerator`, `devices` and `num_nodes`.
        shards_users: Whether the model can divide its users among processes. If not, it gets one device.
    """
    require(
        trainer.devices == 1 or ":" not in trainer.accelerator,
        f"trainer.accelerator={trainer.accelerator} names one device. "
        "For several, set trainer.accelerator=cuda and list them, as in trainer.devices='[1,2]'.",
    )
    if trainer.devices == 1 and trainer.num_nodes == 1:
        device = choose_device(trainer.accelerator)
        return lambda: device

    requested = named_device(trainer.accelerator)  # Unlike `choose_device`, this does not test the GPU.
    devices = [requested.index] if trainer.devices == 1 and requested.type == "cuda" else trainer.devices
    # This Fabric is never launched. It only tells which devices a value such as `auto` or -1 stands for.
    local_fabric = _make_fabric(requested.type, devices, 1, [LightningEnvironment()])
    local_devices = local_fabric.strategy.parallel_devices
    if len(local_devices) == 1 and trainer.num_nodes == 1:
        device = choose_device(trainer.accelerator if devices in ("auto", -1) else local_devices[0])
        return lambda: device

    plugins = _cluster_plugins(len(local_devices), trainer.num_nodes)
    fabric = _make_fabric(requested.type, devices, trainer.num_nodes, plugins)
    require(
        shards_users,
        "This model trains on one device: set trainer.devices=1. "
        "svdpp, sasrec, the RBMs, dpf, tucker, AutogradModels and SequenceModels can use several.",
    )
    device = choose_device(fabric.device)

    def start() -> torch.device:
        _launch(fabric)
        return device

    return start


def stop_watching_processes() -> None:
    """Let this process go on to save the model, however the others exit. Call it once they are done."""
    while _watched_process_lists:
        _watched_process_lists.pop().clear()


def _make_fabric(accelerator: str, devices: int | str | list[int], n_nodes: int, plugins: list[Any]) -> Any:
    strategy = DDPStrategy(timeout=COLLECTIVE_TIMEOUT)
    try:
        with quiet_lightning():
            return Fabric(
                accelerator=accelerator,
                devices=devices,
                num_nodes=n_nodes,
                strategy=strategy,
                plugins=plugins,
            )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"trainer.devices={devices} does not work on {accelerator}: {error}") from error


def _launch(fabric: Any) -> None:
    """Start and connect the processes. If that fails, end those that started, or they would keep trying."""
    try:
        with quiet_lightning():
            fabric.launch()
        _watched_process_lists.append(fabric.strategy.launcher.procs)
    except BaseException:
        children = fabric.strategy.launcher.procs
        while children:
            child = children.pop()  # It must leave the list first, or Lightning would kill this process too.
            child.kill()
            child.wait()
        raise


def _cluster_plugins(n_devices: int, n_nodes: int) -> list[Any]:
    """Return the plugins that say who starts the processes. With none, Lightning detects the launcher.

    Under SLURM it would accept any number of tasks, so this checks that there is one task or one per device.
    """
    if not SLURMEnvironment.detect() or TorchElasticEnvironment.detect():
        return []
    n_tasks = int(os.environ["SLURM_NTASKS"])
    if n_tasks == 1 and n_nodes == 1:
        return [LightningEnvironment()]  # The one task starts the other processes itself.
    require(
        n_tasks == n_devices * n_nodes,
        f"SLURM runs {n_tasks} tasks, but this run has {n_devices * n_nodes} devices. "
        f"Start it with srun --nodes={n_nodes} --ntasks-per-node={n_devices}.",
    )
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(n_devices))  # Lightning refuses --ntasks without it.
    return []
