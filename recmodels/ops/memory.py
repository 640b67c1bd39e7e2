"""Finds how much memory is free, refuses work that would not fit, and returns memory to the system.

A tile is a run of rows that a large computation handles at once, so that it stays within a memory budget.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from recmodels.errors import require

CPU = torch.device("cpu")

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For each version of control groups, these name the file with the limit, the file with the usage, and the
# counter in memory.stat of the page cache that can be reclaimed.
_CGROUP_V1_NAMES = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_CGROUP_V2_NAMES = "memory.max", "memory.current", "inactive_file"

# These parameters of `mallopt`, and the default of the last, are glibc's.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_DEFAULT_MMAP_MAX = 65536
_NEVER_TRIM = 2**31 - 1
# These values are empirical. Lower ones return memory sooner, and cost more page faults.
_TRIM_THRESHOLD_BYTES = 64 * 2**20
_MMAP_THRESHOLD_BYTES = 4 * 2**20


def require_memory(n_bytes: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise a `UserError` unless `n_bytes` are free. It is meant for allocations that tiles cannot shrink."""
    free = free_bytes(device)
    require(
        n_bytes <= free,
        f"{what} needs about {n_bytes / 2**30:,.1f} GB on {device}, "
        f"where {free / 2**30:,.1f} GB is free. {remedy}",
    )


def free_bytes(device: torch.device) -> int:
    """Return the free memory. On a CPU, the machine, the container and the process may each limit it."""
    if device.type == "cuda":
        cached_by_pytorch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        unreserved, _ = torch.cuda.mem_get_info(device)
        return unreserved + cached_by_pytorch
    free_by_limit = [psutil.virtual_memory().available, *_free_under_ulimits(), *_free_under_cgroups()]
    return max(0, min(free_by_limit))


def _free_under_ulimits() -> Iterator[int]:
    """Yield the bytes that are left under `ulimit -v` and under `ulimit -d`, if those are set."""
    if not psutil.LINUX:
        return
    process = psutil.Process()
    usage = process.memory_info()
    for resource, used in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            yield soft_limit - used


def _free_under_cgroups() -> Iterator[int]:
    """Yield the bytes that are left in this process's control groups and their ancestors.

    Docker and SLURM set their limits in this way.
    """
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in ("", "memory"):  # Version 2 names no controller.
            continue
        limit_file, usage_file, reclaimable = _CGROUP_V1_NAMES if controller else _CGROUP_V2_NAMES
        own_group = Path(path.lstrip("/"))
        for group in own_group, *own_group.parents:
            folder = _CGROUPS / controller / group
            with suppress(OSError, ValueError):  # The group is hidden, or its limit is "max".
                statistics = (folder / "memory.stat").read_text().splitlines()
                counters = dict(map(str.split, statistics))
                used = int((folder / usage_file).read_text()) - int(counters[reclaimable])
                limit = int((folder / limit_file).read_text())
                yield limit - used


def release_free_memory() -> None:
    """Return freed memory to the system.

    glibc keeps what tiles have freed, in pieces that are too small for the next step's large tensors.
    """
    glibc = _glibc()
    if glibc:
        glibc.malloc_trim(0)


def release_large_blocks_at_once() -> None:
    """Make glibc return each large block to the system as soon as it is freed, for the rest of this process.

    When the tiles span a great many items, this saves about 200 MB and takes 5 % more time.
    """
    glibc = _glibc()
    if glibc:
        glibc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        glibc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep large freed blocks for reuse, and return them to the system at the end.

    It otherwise maps each tensor of over 32 MB afresh, and the system then clears every page of it.
    Afterwards, glibc no longer adapts its thresholds by itself, since any call of `mallopt` turns that off.
    """
    glibc = _glibc()
    if not glibc:
        yield
        return
    release_free_memory()
    glibc.mallopt(_M_MMAP_MAX, 0)
    glibc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
    try:
        yield
    finally:
        glibc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        glibc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        release_free_memory()


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
