"""A process per device, started and connected by Lightning's DDP. `ops.shards` keeps them in step."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning import Fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException

from recmodels.errors import UserError, require
from recmodels.ops.devices import choose_device
from recmodels.training.loop import quiet_lightning


def asks_for_one_device(trainer: Mapping[str, Any]) -> bool:
    devices = trainer["devices"]
    return (len(devices) if isinstance(devices, list) else devices) == trainer["num_nodes"] == 1


def is_first_process(trainer: Mapping[str, Any]) -> bool:
    """Known before the processes connect, from what their launcher set. A run on one device is alone."""
    ranks = (os.environ.get(name, "0") for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    return asks_for_one_device(trainer) or all(rank == "0" for rank in ranks)


def plan_devices(trainer: Mapping[str, Any], shards_users: bool) -> Callable[[], torch.device]:
    """Check Lightning's device options. Calling the result gives this process's device.

    With several devices, that call also starts a process for each, running the same command line.
    """
    kind, devices, nodes = (
        choose_device(trainer["accelerator"]).type,
        trainer["devices"],
        trainer["num_nodes"],
    )
    try:
        with quiet_lightning():
            fabric = Fabric(accelerator=kind, devices=devices, num_nodes=nodes, strategy="ddp")
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"trainer.devices={devices} does not work on {kind}: {error}") from error
    chosen = fabric.strategy.parallel_devices  # type: ignore[attr-defined]
    is_alone = len(chosen) * nodes == 1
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
