"""Choosing a device, and coping with its memory."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from recmodels.errors import UserError, require
from recmodels.ops.shards import process_count
from recmodels.ops.tiles import budget, tile_budget

log = logging.getLogger(__name__)
Result = TypeVar("Result")


def choose_device(wanted: torch.device | str) -> torch.device:
    """`auto`, `cpu`, `gpu`, `cuda` or `cuda:N`."""
    name = {"auto": "cuda" if torch.cuda.is_available() else "cpu", "gpu": "cuda"}.get(
        str(wanted), str(wanted)
    )
    kind, _, number = name.partition(":")
    require(kind in ("cpu", "cuda"), f"recmodels runs on cpu or cuda, not on {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    require(
        torch.cuda.is_available(),
        "A GPU was asked for, but PyTorch finds none. "
        "Use the CPU, or check the driver and that torch is a CUDA build.",
    )
    index = int(number) if number else torch.cuda.current_device()
    require(
        index < torch.cuda.device_count(),
        f"GPU {index} was asked for, but there are {torch.cuda.device_count()}.",
    )
    return torch.device("cuda", index)


def shrinking_tiles(job: Callable[[], Result]) -> Result:
    """Run `job`; each time that the GPU runs out of memory, run it again with smaller tiles."""
    size = budget(torch.device("cuda"))
    for shrunk in None, size // 8, size // 64:
        try:
            if shrunk is None:
                return job()
            log.warning("The GPU ran out of memory. Trying again with tiles of %.0f MB.", shrunk / 2**20)
            with tile_budget(shrunk):
                return job()
        except torch.OutOfMemoryError as error:
            shortage = ". ".join(str(error).split(". ")[:3])
            if process_count() > 1:  # the other processes would not start again
                break
    raise UserError(
        f"{shortage}. Lower tile_mb or the model's size (model.rank, model.hidden), "
        "or set trainer.accelerator=cpu."
    )
