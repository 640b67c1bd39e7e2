"""A process per device, started and connected by Lightning's DDP. `ops.shards` keeps them in step."""

import os
from collections.abc import Callable
from datetime import timedelta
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
from recmodels.ops.devices import choose_device
from recmodels.training.loop import quiet_lightning
from recmodels.training.settings import TrainerSettings

_LONGEST_WAIT = timedelta(days=1)  # the others wait while the first process fits the exposure and evaluates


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
    """
    device, devices, nodes = choose_device(trainer.accelerator), trainer.devices, trainer.num_nodes
    if ":" in trainer.accelerator:
        require(
            devices == 1,
            f"trainer.accelerator={trainer.accelerator} names one device. "
            "For several, set trainer.accelerator=cuda and list them, as in trainer.devices='[1,2]'.",
        )
    if devices == nodes == 1:
        return lambda: device
    try:
        with quiet_lightning():
            options: dict[str, Any] = {"accelerator": device.type, "devices": devices}
            chosen = Fabric(
                **options, strategy="ddp", plugins=[LightningEnvironment()]
            ).strategy.parallel_devices  # type: ignore[attr-defined]
            is_alone = len(chosen) * nodes == 1
            plugins = [LightningEnvironment()] if is_alone else _environment(len(chosen), nodes)
            fabric = Fabric(
                **options, strategy=DDPStrategy(timeout=_LONGEST_WAIT), num_nodes=nodes, plugins=plugins
            )
    except UserError:
        raise
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"trainer.devices={devices} does not work on {device.type}: {error}") from error
    require(
        is_alone or shards_users,
        "This model trains on one device: set trainer.devices=1. "
        "svdpp, the RBMs, dpf and tucker can use several.",
    )

    def start() -> torch.device:
        if is_alone:
            return chosen[0]
        with quiet_lightning():
            fabric.launch()
        return fabric.device

    return start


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
