"""What the benchmarks share: data locations, clocks, memory and tables."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch

from recmodels.ops.devices import choose_device

Result = TypeVar("Result")
DEVICE = choose_device("auto")

# Users, items and ratings of well-known data sets, for generated data of the same shape.
SHAPES = {
    "ml-1m": (6_040, 3_706, 1_000_000),
    "ml-10m": (69_878, 10_677, 10_000_000),
    "ml-20m": (138_493, 26_744, 20_000_000),
    "netflix": (480_189, 17_770, 100_000_000),
}


def _folder(variable: str) -> Path:
    if not os.environ.get(variable):
        sys.exit(f"Set {variable}; docs/development.md says to what.")
    return Path(os.environ[variable])


def ml100k() -> Path:
    return _folder("RECMODELS_ML100K")


def real_data() -> Path:
    return _folder("RECMODELS_DATA")


def clock() -> float:
    """Seconds, once the device has finished all that it was given."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(job: Callable[[], Result]) -> tuple[Result, float]:
    start = clock()
    result = job()
    return result, clock() - start


def best_time(job: Callable[[], object], repeats: int = 3) -> float:
    return min(timed(job)[1] for _ in range(repeats))


def peak_gb() -> float:
    """The most that this process has held: on the GPU if there is one, else resident in memory."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_fresh_process(job: Callable[..., Result], *arguments: Any) -> Result:
    """Run a module-level function where `peak_gb` counts it alone."""
    os.environ["TQDM_DISABLE"] = "1"  # the peers' progress bars
    with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
        return pool.submit(job, *arguments).result()


def command_cost(words: Sequence[str], folder: Path, checkout: Path | None = None) -> dict[str, float]:
    """The seconds and the peak resident memory of `recmodels WORDS`, run in `folder`."""
    environment = os.environ | {"PYTHONPATH": str((checkout or Path(__file__).parents[1]).resolve())}
    line, start = [sys.executable, "-m", "recmodels", *words], time.perf_counter()
    process = subprocess.Popen(line, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"recmodels {' '.join(words)} failed.")
    return {"seconds": time.perf_counter() - start, "peak_gb": usage.ru_maxrss / 2**20}


def hardware() -> str:
    return (
        torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )


def show(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    table = pd.DataFrame(rows).to_string(index=False, na_rep="", float_format=lambda value: f"{value:.4g}")
    print(f"\n{title} ({hardware()})\n{table}", flush=True)
