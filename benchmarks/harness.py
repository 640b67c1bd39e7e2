"""What every suite uses: clocks, memory gauges, and the printing and choosing of tables."""

import argparse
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


def clock() -> float:
    """Return the time in seconds, after waiting for the device to finish its queued work."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(job: Callable[[], Result]) -> tuple[Result, float]:
    start = clock()
    result = job()
    return result, clock() - start


def cpu_timed(job: Callable[[], Result]) -> tuple[Result, float]:
    """Like `timed`, but in CPU seconds, which other work on the machine disturbs less."""
    start = time.process_time()
    result = job()
    return result, time.process_time() - start


def best_time(job: Callable[[], object], repeats: int = 3) -> float:
    return min(timed(job)[1] for _ in range(repeats))


def peak_gb() -> float:
    """Return this process's peak memory in GiB: on the GPU if there is one, and otherwise resident."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_fresh_process(job: Callable[..., Result], *arguments: Any) -> Result:
    """Run a module-level function in a new process, so that `peak_gb` measures only that function."""
    os.environ["TQDM_DISABLE"] = "1"  # the peers' progress bars
    with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
        return pool.submit(job, *arguments).result()


def command_cost(words: Sequence[str], folder: Path, checkout: Path | None = None) -> dict[str, float]:
    """Run `recmodels WORDS` from `checkout` in `folder`, and return its seconds and peak memory."""
    environment = os.environ | {"PYTHONPATH": str((checkout or Path(__file__).parents[1]).resolve())}
    line = [sys.executable, "-m", "recmodels", *words]
    start = time.perf_counter()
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


def run_tables(description: str | None, *tables: Callable[[], None]) -> None:
    """Run the tables that the command line names, or all of them if it names none."""
    by_name = {table.__name__.replace("_", "-"): table for table in tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(by_name))
    chosen = parser.parse_args().tables or list(by_name)
    if unknown := set(chosen) - set(by_name):
        parser.error(f"There is no table {min(unknown)}. Choose from {', '.join(by_name)}.")
    for name in chosen:
        by_name[name]()
