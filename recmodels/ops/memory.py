"""How much memory is left, and refusing beforehand the work that would not fit in it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from recmodels.errors import require

CPU = torch.device("cpu")
_M_TRIM_THRESHOLD = -1  # these two are from malloc.h
_M_MMAP_THRESHOLD = -3
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def require_memory(n_bytes: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuse an allocation that tiles cannot shrink and the device cannot hold."""
    free = free_bytes(device)
    require(
        n_bytes <= free,
        f"{what} needs about {n_bytes / 2**30:,.1f} GB on {device}, "
        f"where {free / 2**30:,.1f} GB is free. {remedy}",
    )


def free_bytes(device: torch.device) -> int:
    """On a CPU, the least of what the machine, the container and the process's own limits leave."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min([psutil.virtual_memory().available, *_left_to_process(), *_left_to_container()]))


def _left_to_process() -> Iterator[int]:
    """Under `ulimit -v` and `ulimit -d`."""
    if psutil.LINUX:
        process = psutil.Process()
        usage = process.memory_info()
        for kind, used in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used


def _left_to_container() -> Iterator[int]:
    """Under this process's control groups and those above them, as Docker and SLURM set them."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        limit, usage, cache = (
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
            if controller  # version 1
            else ("memory.max", "memory.current", "inactive_file")
        )
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in ("", "memory") else ():
            folder = _CGROUPS / controller / group
            with suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(counters[cache])
                yield int((folder / limit).read_text()) - used


def release_free_memory() -> None:
    """glibc keeps what tiles have freed, in pieces that are too small for the next step's large tensors."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


def release_large_blocks_at_once() -> None:
    """For the rest of this process. With a wide catalogue's tiles, it saves 200 MB for 5 % more time."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        glibc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
