"""`recmodels doctor`: this machine's devices, checked and timed."""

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

PRESETS = (
    *("svdpp", "kmeans_svdpp", "r_crbm", "crbm", "dpf", "tucker", "dgd", "wpa_fcm"),
    *("bias", "popular", "hybrid", "sasrec", "ease", "ials"),
)
# Devices draw different random numbers, so their models agree only in quality.
_TOLERANCE = {"rmse": 0.02, "ndcg@10": 0.03}
_KERNEL_WIDTH, _KERNEL_ROWS, _LONG_ENOUGH = 32, (64, 512, 4096, 32_768), 0.02


@full_precision()
def execute(options: Namespace) -> None:
    """Print each finding as it is made. Faults are raised together at the end."""
    logging.getLogger("recmodels").setLevel(logging.WARNING)  # the fits' notes would bury the tables
    faults: list[str] = []
    print_table(_versions(), "Versions")
    gpus = _working_gpus(faults)
    print_table(pd.DataFrame(map(_described, [CPU, *gpus])), "Devices")
    # Cards of one kind run the same code.
    gpus = list({torch.cuda.get_device_name(gpu): gpu for gpu in reversed(gpus)}.values())
    for device in gpus or [CPU]:
        rows = [_kernel_row(kernel, device, faults) for kernel in kernels.KERNELS.values()]
        print_table(pd.DataFrame(rows), f"Kernels on {device}")
    fold = next(folds(generate(), Split(kind="random")))
    rows = [_model_row(name, fold, [CPU, *gpus], faults) for name in PRESETS]
    print_table(pd.DataFrame(rows), "Models on generated data")
    require(not faults, "\n".join(["The doctor found faults.", *dict.fromkeys(faults)]))
    print("No fault found." if gpus else "No fault found. There is no GPU to use, so models run on the CPU.")


def _versions() -> pd.DataFrame:
    versions = {"python": platform.python_version()}
    for package in "recmodels", "torch", "triton", "lightning", "hydra-core":
        versions[package] = next((found.version for found in metadata.distributions(name=package)), "none")
    versions["torch"] = torch.__version__  # with the build, such as +cu130, which PyPI's metadata leaves out
    versions["CUDA in torch"] = torch.version.cuda or "none"
    return pd.DataFrame([versions])


def _working_gpus(faults: list[str]) -> list[torch.device]:
    if not torch.cuda.is_available():
        if (cards := _cards_of_driver()) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            faults.append(f"The NVIDIA driver reports {cards}, but PyTorch uses no GPU. {_why_unused()}")
        return []
    verdicts = {
        gpu: device_fault(gpu) for gpu in (torch.device("cuda", n) for n in range(torch.cuda.device_count()))
    }
    faults += filter(None, verdicts.values())
    return [gpu for gpu, fault in verdicts.items() if not fault]


def _cards_of_driver() -> str:
    """The cards and the driver's version, or the driver's own complaint. Empty if there is no driver."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return "; ".join(subprocess.run(query, capture_output=True, text=True).stdout.strip().splitlines())


def _why_unused() -> str:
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


def _described(device: torch.device) -> dict[str, Any]:
    kind = f"{torch.get_num_threads()} threads"
    if device != CPU:
        major, minor = torch.cuda.get_device_capability(device)
        kind = f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}"
    return {"device": str(device), "kind": kind, "free GB": round(free_bytes(device) / 2**30)}


def _kernel_row(kernel: kernels.Kernel, device: torch.device, faults: list[str]) -> dict[str, Any]:
    """Both forms are timed on the first example that takes long enough to time."""
    forms: dict[str, Callable[..., Any]] = {"PyTorch ms": kernel.plain}
    row: dict[str, Any] = {"kernel": kernel.job, "status": "needs a GPU" if device == CPU else "turned off"}
    if device != CPU and kernels.are_enabled():
        if fault := kernel.fault(device, _KERNEL_WIDTH) or kernel.fault(device, _KERNEL_WIDTH + 1):
            row["status"] = "FAULT"
            faults.append(f"{fault}. Training still works, on PyTorch's slower operations.")
            if torch.__version__ < "2.7.1":
                faults.append("Some kernels need Triton 3.3.1, which comes with PyTorch 2.7.1.")
        else:
            row |= {"status": "agrees", "error": f"{kernel.disagreement(device, 6, _KERNEL_WIDTH):.0e}"}
            forms["kernel ms"] = kernel
    for n_rows in _KERNEL_ROWS:
        arguments = kernel.arguments(device, n_rows, _KERNEL_WIDTH)
        calls = {name: partial(form, *arguments) for name, form in forms.items()}
        seconds = {name: min(_timed(call, device)[1] for _ in range(3)) for name, call in calls.items()}
        if max(seconds.values()) > _LONG_ENOUGH:
            break
    return row | {"rows": n_rows} | {name: 1000 * value for name, value in seconds.items()}


def _model_row(name: str, fold: Fold, devices: list[torch.device], faults: list[str]) -> dict[str, Any]:
    assert fold.test is not None
    row: dict[str, Any] = {"model": name}
    for device in devices:
        try:
            for epochs in [None] if device == CPU else [1, None]:  # the first fit compiles the kernels
                loop = Loop(trainer=TrainerSettings(max_epochs=epochs))
                model, seconds = _timed(partial(fit_fold, recipe(name), fold, loop, device), device)
            metrics = evaluate(model, fold.test)
        except Exception as error:  # whatever it is, the other models should still be tried
            faults.append(f"{name} fails on {device}: {first_line(error)}")
            continue
        metric, yardstick = ("rmse", "bias") if "test/rmse" in metrics else ("ndcg@10", "popular")
        value, least = metrics[f"test/{metric}"], metrics[f"test/{yardstick}/{metric}"]
        row |= {"metric": metric, str(device): value, f"{device} s": seconds}
        if not (least - value if metric == "rmse" else value - least) > -1e-3:
            faults.append(
                f"{name} has {metric} {value:.4f} on {device}, worse than {yardstick}'s {least:.4f}."
            )
        elif abs(value - row.get("cpu", value)) > _TOLERANCE[metric]:
            faults.append(f"{name} has {metric} {value:.4f} on {device}, but {row['cpu']:.4f} on the CPU.")
    return row


def _timed(job: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    start = time.perf_counter()
    result = job()
    if device != CPU:
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start
