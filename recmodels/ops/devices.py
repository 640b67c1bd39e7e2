"""Choosing a device, and coping with its memory."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

from recmodels.errors import UserError, first_line, require
from recmodels.ops.memory import CPU
from recmodels.ops.shards import process_count
from recmodels.ops.tiles import budget, tile_budget

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_SMALLER = "Lower tile_mb or the model's size (model.rank, model.hidden)"


def choose_device(wanted: torch.device | str) -> torch.device:
    """`auto`, `cpu`, `gpu`, `cuda` or `cuda:N`. `auto` is the current GPU, if there is one that works."""
    device = named_device(wanted)
    if device.type == "cuda" and (fault := device_fault(device)):
        require(wanted == "auto", f"{fault} Use another card, the CPU, or a build of PyTorch for this card.")
        log.warning("%s The CPU is used instead.", fault)
        return CPU
    return device


def named_device(wanted: torch.device | str) -> torch.device:
    """As `choose_device`, without testing the card."""
    name = re.fullmatch(r"auto|cpu(?::\d+)?|(?:gpu|cuda)(?::(\d+))?", str(wanted))
    if name is None:
        raise UserError(f"recmodels runs on auto, cpu, cuda or cuda:N, not on {str(wanted)!r}.")
    if name[0].startswith("cpu") or (name[0] == "auto" and not torch.cuda.is_available()):
        return CPU
    require(
        torch.cuda.is_available(), "A GPU was asked for, but PyTorch finds none. `recmodels doctor` says why."
    )
    index = int(name[1] or torch.cuda.current_device())
    count = torch.cuda.device_count()
    require(index < count, f"GPU {index} was asked for, but there are {count}, counted from 0.")
    return torch.device("cuda", index)


def device_fault(device: torch.device) -> str | None:
    """PyTorch also lists the cards that are too old or too new for its build, or that another job holds."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        return f"PyTorch cannot compute on {device} ({first_line(error)})."
    return None


def has_bfloat16(device: torch.device) -> bool:
    """Whether tensor cores take it. Cards before Ampere only emulate it."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Inside the block, a GPU is the current one. Afterwards the caller's is again."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def fetched(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one device, on the CPU. One copy brings them all, so the host waits once.

    On the way they are float64, which holds any integer up to 2^53.
    """
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined = torch.cat([tensor.detach().flatten().double() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]


def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same values, with any tensors on the CPU."""
    remote = {name: value for name, value in values.items() if isinstance(value, Tensor) and value.is_cuda}
    return {**values, **dict(zip(remote, fetched(*remote.values()), strict=True))}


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
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not re.search(
                "can't allocate memory|bad_alloc", str(error)
            ):
                raise
            raise UserError(
                f"The machine ran out of memory, or a limit such as ulimit -v was reached. {_SMALLER}."
            ) from error
    raise UserError(f"{shortage}. {_SMALLER}, or set trainer.accelerator=cpu.")
