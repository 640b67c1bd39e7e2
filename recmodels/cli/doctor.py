"""Carries out `recmodels doctor`, which checks and times this machine's devices, kernels and models.

Each check appends what it finds wrong to a list of `faults`, so that one fault does not hide the others.
"""

import logging
import os
import platform
import shutil
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import pandas as pd
import torch

from recmodels.cli.output import print_table
from recmodels.data.generator import generate
from recmodels.data.preparation import Fold, folds
from recmodels.data.splits import Split
from recmodels.errors import first_line, require
from recmodels.evaluation.report import evaluate
from recmodels.models.registry import recipe
from recmodels.ops import kernels
from recmodels.ops.devices import device_fault
from recmodels.ops.memory import CPU, free_bytes
from recmodels.ops.precision import full_precision
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings

# A preset is a model class with settings, under the name that users choose it by. Every class has one here.
PRESETS = (
    "svdpp",
    "kmeans_svdpp",
    "r_crbm",
    "crbm",
    "dpf",
    "tucker",
    "dgd",
    "wpa_fcm",
    "bias",
    "popular",
    "hybrid",
    "sasrec",
    "ease",
    "ials",
)

# Devices draw different random numbers, so their models agree only in quality. These margins are empirical.
_MAX_GAP_BETWEEN_DEVICES = {"rmse": 0.02, "ndcg@10": 0.03}
_MAX_SHORTFALL_FROM_BASELINE = 1e-3  # This lets a baseline tie with itself.

# A kernel is timed on ever more rows of this width, until a call takes long enough to measure.
_KERNEL_WIDTH = 32
_KERNEL_ROWS = (64, 512, 4096, 32_768)
_MIN_TIMED_SECONDS = 0.02
_N_TIMINGS = 3
_N_COMPARED_ROWS = 6  # The kernel's error is measured on an example of this size.


@full_precision()
def execute(options: Namespace) -> None:
    """Print each table as soon as it is ready, and raise all the faults together at the end."""
    logging.getLogger("recmodels").setLevel(logging.WARNING)  # The fits' notes would bury the tables.
    faults: list[str] = []
    print_table(_versions(), "Versions")
    gpus = _working_gpus(faults)
    print_table(pd.DataFrame([_device_row(device) for device in (CPU, *gpus)]), "Devices")

    # GPUs of one model run the same code, so only the first of each model is checked.
    gpu_by_name = {torch.cuda.get_device_name(gpu): gpu for gpu in reversed(gpus)}
    gpus = list(gpu_by_name.values())
    for device in gpus or [CPU]:
        rows = [_kernel_row(kernel, device, faults) for kernel in kernels.KERNELS.values()]
        print_table(pd.DataFrame(rows), f"Kernels on {device}")

    fold = next(folds(generate(), Split(kind="random")))
    rows = [_model_row(name, fold, [CPU, *gpus], faults) for name in PRESETS]
    print_table(pd.DataFrame(rows), "Models on generated data")

    distinct_faults = dict.fromkeys(faults)
    require(not faults, "\n".join(["The doctor found faults.", *distinct_faults]))
    print("No fault found." if gpus else "No fault found. There is no GPU to use, so models run on the CPU.")


def _versions() -> pd.DataFrame:
    versions = {
        "python": platform.python_version(),
        "recmodels": _installed_version("recmodels"),
        "torch": torch.__version__,  # Unlike the package's metadata, this names the build, such as +cu130.
        "triton": _installed_version("triton"),
        "lightning": _installed_version("lightning"),
        "hydra-core": _installed_version("hydra-core"),
        "CUDA in torch": torch.version.cuda or "none",
    }
    return pd.DataFrame([versions])


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"


def _working_gpus(faults: list[str]) -> list[torch.device]:
    if not torch.cuda.is_available():
        reported = _gpus_reported_by_driver()
        are_hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if reported and not are_hidden_on_purpose:
            faults.append(f"The NVIDIA driver reports {reported}, but PyTorch uses no GPU. {_why_no_gpu()}")
        return []
    working = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.device("cuda", index)
        fault = device_fault(gpu)
        if fault:
            faults.append(fault)
        else:
            working.append(gpu)
    return working


def _gpus_reported_by_driver() -> str:
    """Return the GPUs and the driver's version, or the driver's own error. With no driver it is empty."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True).stdout
    return "; ".join(output.strip().splitlines())


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU-only build: install a CUDA build."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"{first_line(error)} Update the driver, or install a build of torch "
            f"for a CUDA older than {torch.version.cuda}."
        )
    return "Check CUDA_VISIBLE_DEVICES."


def _device_row(device: torch.device) -> dict[str, Any]:
    if device == CPU:
        kind = f"{torch.get_num_threads()} threads"
    else:
        major, minor = torch.cuda.get_device_capability(device)
        kind = f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}"
    return {"device": str(device), "kind": kind, "free GB": round(free_bytes(device) / 2**30)}


def _kernel_row(kernel: kernels.Kernel, device: torch.device, faults: list[str]) -> dict[str, Any]:
    """Compare a kernel with its plain PyTorch form, and time both. Without a GPU, only time the plain one."""
    row: dict[str, Any] = {"kernel": kernel.job}  # This says in a few words what it computes.
    functions: dict[str, Callable[..., Any]] = {"PyTorch ms": kernel.plain}
    if device == CPU:
        row["status"] = "needs a GPU"
    elif not kernels.are_enabled():
        row["status"] = "turned off"
    else:
        # The width decides which variant of the kernel is compiled, so two widths are tried.
        fault = kernel.fault(device, _KERNEL_WIDTH) or kernel.fault(device, _KERNEL_WIDTH + 1)
        if fault:
            row["status"] = "FAULT"
            faults.append(f"{fault}. Training still works, on PyTorch's slower operations.")
            if torch.__version__ < "2.7.1":
                faults.append("Some kernels need Triton 3.3.1, which comes with PyTorch 2.7.1.")
        else:
            row["status"] = "agrees"
            row["error"] = f"{kernel.disagreement(device, _N_COMPARED_ROWS, _KERNEL_WIDTH):.0e}"
            functions["kernel ms"] = kernel

    for n_rows in _KERNEL_ROWS:
        arguments = kernel.arguments(device, n_rows, _KERNEL_WIDTH)
        seconds = {
            column: _best_seconds(partial(function, *arguments), device)
            for column, function in functions.items()
        }
        if max(seconds.values()) > _MIN_TIMED_SECONDS:
            break
    row["rows"] = n_rows
    return row | {column: 1000 * value for column, value in seconds.items()}


def _model_row(name: str, fold: Fold, devices: list[torch.device], faults: list[str]) -> dict[str, Any]:
    """Train a preset on each device, the CPU first, and check it against a baseline and against the CPU.

    A `recipe` is the preset's class and settings. A `Loop` holds the options of the training loop.
    """
    assert fold.test is not None
    row: dict[str, Any] = {"model": name}
    for device in devices:
        try:
            if device != CPU:  # A short fit compiles the kernels, so that the timed one does not.
                fit_fold(recipe(name), fold, Loop(trainer=TrainerSettings(max_epochs=1)), device)
                torch.cuda.synchronize(device)
            model, seconds = _timed(partial(fit_fold, recipe(name), fold, Loop(), device), device)
            metrics = evaluate(model, fold.test)
        except Exception as error:  # Whatever it is, the other models should still be tried.
            faults.append(f"{name} fails on {device}: {first_line(error)}")
            continue

        predicts_ratings = "test/rmse" in metrics
        metric = "rmse" if predicts_ratings else "ndcg@10"
        baseline = "bias" if predicts_ratings else "popular"
        value = metrics[f"test/{metric}"]
        baseline_value = metrics[f"test/{baseline}/{metric}"]
        row |= {"metric": metric, str(device): value, f"{device} s": seconds}

        shortfall = value - baseline_value if predicts_ratings else baseline_value - value
        is_good_enough = shortfall < _MAX_SHORTFALL_FROM_BASELINE  # This is false for NaN too.
        result = f"{name} has {metric} {value:.4f} on {device}"
        if not is_good_enough:
            faults.append(f"{result}, worse than {baseline}'s {baseline_value:.4f}.")
        elif abs(value - row.get("cpu", value)) > _MAX_GAP_BETWEEN_DEVICES[metric]:
            faults.append(f"{result}, but {row['cpu']:.4f} on the CPU.")
    return row


def _best_seconds(function: Callable[[], Any], device: torch.device) -> float:
    return min(_timed(function, device)[1] for _ in range(_N_TIMINGS))


def _timed(function: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """Return the function's result, and the seconds until `device` had finished its work."""
    start = time.perf_counter()
    result = function()
    if device != CPU:
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start
