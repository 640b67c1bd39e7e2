"""A process per device, started and connected by Lightning's DDP. `lockstep` keeps them together."""

import os
from collections.abc import Callable
from typing import Any, Literal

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
from recmodels.runs.lockstep import LONGEST_WAIT
from recmodels.training.loop import quiet_lightning
from recmodels.training.settings import TrainerSettings

_watched: list[list[Any]] = []  # the child processes whose death Lightning answers by killing this one


class RunTrainer(TrainerSettings):
    """With the keys that only the command has. Their defaults are in conf/config.yaml."""

    accelerator: str
    devices: int | str | list[int]
    num_nodes: PositiveInt
    strategy: Literal["auto", "ddp"] = "auto"
    enable_progress_bar: bool
    enable_checkpointing: bool

    @property
    def has_one_device(self) -> bool:
        return (len(self.devices) if isinstance(self.devices, list) else self.devices) == self.num_nodes == 1


def is_first_process(trainer: RunTrainer) -> bool:
    """Known before the processes connect, from what their launcher set. A run on one device is alone."""
    ranks = (os.environ.get(name, "0") for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    return trainer.has_one_device or all(rank == "0" for rank in ranks)


def plan_devices(trainer: RunTrainer, shards_users: bool) -> Callable[[], torch.device]:
    """Check Lightning's device options. Calling the result gives this process's device.

    With several devices, that call also starts a process for each, running the same command line.
    A process computes on its own card alone, even to test it: another job may hold the others.
    """
    require(
        trainer.devices == 1 or ":" not in trainer.accelerator,
        f"trainer.accelerator={trainer.accelerator} names one device. "
        "For several, set trainer.accelerator=cuda and list them, as in trainer.devices='[1,2]'.",
    )
    if trainer.devices == trainer.num_nodes == 1:
        device = choose_device(trainer.accelerator)
        return lambda: device
    default = named_device(trainer.accelerator)
    devices = [default.index] if trainer.devices == 1 and default.type == "cuda" else trainer.devices
    chosen = _fabric(default.type, devices, 1, [LightningEnvironment()]).strategy.parallel_devices
    if len(chosen) == trainer.num_nodes == 1:
        device = choose_device(trainer.accelerator if devices in ("auto", -1) else chosen[0])
        return lambda: device
    fabric = _fabric(default.type, devices, trainer.num_nodes, _environment(len(chosen), trainer.num_nodes))
    require(
        shards_users,
        "This model trains on one device: set trainer.devices=1. "
        "svdpp, the RBMs, dpf, tucker, AutogradModels and SequenceModels can use several.",
    )
    device = choose_device(fabric.device)

    def start() -> torch.device:
        _launch(fabric)
        return device

    return start


def _fabric(accelerator: str, devices: int | str | list[int], nodes: int, plugins: list[Any]) -> Any:
    strategy = DDPStrategy(timeout=LONGEST_WAIT)
    try:
        with quiet_lightning():
            return Fabric(
                accelerator=accelerator, devices=devices, num_nodes=nodes, strategy=strategy, plugins=plugins
            )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"trainer.devices={devices} does not work on {accelerator}: {error}") from error


def _launch(fabric: Any) -> None:
    """Start and connect the processes. If that fails, end those that started, or they would go on trying."""
    try:
        with quiet_lightning():
            fabric.launch()
        _watched.append(fabric.strategy.launcher.procs)
    except BaseException:
        children = fabric.strategy.launcher.procs
        while children:
            child = children.pop()  # Lightning kills this process when a child on its list dies
            child.kill()
            child.wait()
        raise


def release_other_processes() -> None:
    """Their work is done. However they exit now, this process must go on and save the model."""
    while _watched:
        _watched.pop().clear()


def _environment(devices: int, nodes: int) -> list[Any]:
    """Who starts the processes. Lightning finds that out, but under SLURM it trusts any count of tasks."""
    if not SLURMEnvironment.detect() or TorchElasticEnvironment.detect():
        return []
    tasks = int(os.environ["SLURM_NTASKS"])
    if tasks == nodes == 1:
        return [LightningEnvironment()]
    require(
        tasks == devices * nodes,
        f"SLURM runs {tasks} tasks, but this run has {devices * nodes} devices. "
        f"Start it with srun --nodes={nodes} --ntasks-per-node={devices}.",
    )
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(devices))  # Lightning refuses --ntasks without it
    return []
