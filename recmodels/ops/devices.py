"""Chooses a device, copies results back from it, and recovers when it runs out of memory."""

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

_MEMORY_ADVICE = "Lower tile_mb or the model's size (model.rank, model.hidden)"
_AMPERE = (8, 0)  # This is the first compute capability whose tensor cores take bfloat16.
_N_QUOTED_SENTENCES = 3  # PyTorch's out-of-memory error gives the sizes first, and then advice of its own.


def choose_device(wanted: torch.device | str) -> torch.device:
    """Return the device for "auto", "cpu", "gpu", "cuda" or "cuda:N", after testing that it can compute.

    "auto" is the current GPU if there is one that works, and otherwise the CPU.
    """
    device = named_device(wanted)
    fault = device_fault(device) if device.type == "cuda" else None
    if fault:
        require(wanted == "auto", f"{fault} Use another card, the CPU, or a build of PyTorch for this card.")
        log.warning("%s The CPU is used instead.", fault)
        return CPU
    return device


def named_device(wanted: torch.device | str) -> torch.device:
    """Return the device that a name stands for, as `choose_device` does, but without testing the card."""
    name = str(wanted)
    match = re.fullmatch(r"auto|cpu(?::\d+)?|(?:gpu|cuda)(?::(?P<index>\d+))?", name)
    if match is None:
        raise UserError(f"recmodels runs on auto, cpu, cuda or cuda:N, not on {name!r}.")
    if name.startswith("cpu") or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    require(
        torch.cuda.is_available(), "A GPU was asked for, but PyTorch finds none. `recmodels doctor` says why."
    )
    index = int(match["index"]) if match["index"] else torch.cuda.current_device()
    n_gpus = torch.cuda.device_count()
    require(index < n_gpus, f"GPU {index} was asked for, but there are {n_gpus}, counted from 0.")
    return torch.device("cuda", index)


def device_fault(device: torch.device) -> str | None:
    """Return why PyTorch cannot compute on a device, or None if it can.

    PyTorch also lists cards that are too old or too new for its build, and cards that another job holds.
    """
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        return f"PyTorch cannot compute on {device} ({first_line(error)})."
    return None


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has tensor cores for bfloat16. Cards before Ampere only emulate it."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE


def as_current_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current GPU inside the block. For the CPU, this does nothing."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def fetch_to_cpu(*tensors: Tensor) -> list[Tensor]:
    """Bring tensors from one device to the CPU in a single copy, so that the host waits only once.

    They travel as float64, which holds any integer up to 2^53, and arrive with their own types.
    """
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined = torch.cat([tensor.detach().flatten().double() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]


def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the same mapping with its tensors on the CPU."""
    on_gpu = {name: value for name, value in values.items() if isinstance(value, Tensor) and value.is_cuda}
    on_cpu = dict(zip(on_gpu, fetch_to_cpu(*on_gpu.values()), strict=True))
    return {**values, **on_cpu}


def retry_with_smaller_tiles(job: Callable[[], Result]) -> Result:
    """Return `job()`. If the GPU runs out of memory, try up to twice more, with smaller tiles each time.

    Large computations are cut into tiles, which are runs of rows that fit in a budget of bytes.

    A shortage that remains, or one of the machine's own memory, raises a `UserError`.
    """
    full_budget = budget(torch.device("cuda"))
    for smaller_budget in None, full_budget // 8, full_budget // 64:
        try:
            if smaller_budget is None:
                return job()
            megabytes = smaller_budget / 2**20
            log.warning("The GPU ran out of memory. Trying again with tiles of %.0f MB.", megabytes)
            with tile_budget(smaller_budget):
                return job()
        except torch.OutOfMemoryError as error:
            sentences = str(error).split(". ")
            shortage = ". ".join(sentences[:_N_QUOTED_SENTENCES])
            if process_count() > 1:  # The other processes would not start again with this one.
                break
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_host_memory(error):
                raise
            raise UserError(
                f"The machine ran out of memory, or a limit such as ulimit -v was reached. {_MEMORY_ADVICE}."
            ) from error
    raise UserError(f"{shortage}. {_MEMORY_ADVICE}, or set trainer.accelerator=cpu.")


def _is_out_of_host_memory(error: Exception) -> bool:
    """PyTorch reports a failed allocation on the CPU as a plain `RuntimeError`, so its text is searched."""
    return isinstance(error, MemoryError) or bool(re.search("can't allocate memory|bad_alloc", str(error)))
