"""`recmodels doctor` passes a sound machine, and names each kind of fault."""

import os
import sys

import pytest
import torch
from torch.torch_version import TorchVersion

from recmodels.cli import doctor
from recmodels.models.ials import ImplicitALS
from recmodels.models.registry import FAMILIES, read_preset
from recmodels.ops.kernels import KERNELS, Kernel
from tests.test_docs import ROOT, blocks

ALL_PRESETS = doctor.PRESETS


@pytest.fixture(autouse=True)
def few_models_and_small_kernels(monkeypatch):
    monkeypatch.setattr(doctor, "PRESETS", ("bias", "ials"))
    monkeypatch.setattr(doctor, "_KERNEL_ROWS", (6,))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_it_tries_every_family():
    assert {read_preset(name)[0] for name in ALL_PRESETS} == set(FAMILIES)


def test_a_sound_machine_passes(command, monkeypatch):
    monkeypatch.setattr(doctor, "_gpus_reported_by_driver", lambda: "")
    (example,) = [block for block in blocks(ROOT / "docs/gpu.md", "sh") if block.startswith("recmodels ")]
    printed = command(*example.split()[1:])
    assert all(text in printed.out for text in [torch.__version__, *KERNELS, "ials", "No fault found"])
    assert printed.err == ""


def test_a_model_that_is_wrong_is_a_fault(command, monkeypatch):
    monkeypatch.setattr(ImplicitALS, "item_vectors", lambda model: -model.item_factors.weight)
    with pytest.raises(SystemExit, match=r"ials has ndcg@10 0.0\d+ on cpu, worse than popular"):
        command("doctor")


@pytest.mark.cuda
def test_a_kernel_that_is_wrong_is_a_fault(command, monkeypatch):
    monkeypatch.setattr(doctor, "PRESETS", ("popular",))
    monkeypatch.setenv("RECMODELS_KERNELS", "1")
    true_error = Kernel.disagreement
    monkeypatch.setattr(
        Kernel,
        "disagreement",
        lambda kernel, *sizes: true_error(kernel, *sizes) + (kernel.job == "densities"),
    )
    with pytest.raises(SystemExit, match=r"faults.\nThe kernel pairs.densities gives wrong results[^\n]*$"):
        command("doctor")


@pytest.mark.cuda
@pytest.mark.parametrize(("version", "is_advised"), [("2.6.0+cu124", True), ("2.10.0", False)])
def test_a_kernel_that_fails_on_an_old_pytorch_names_the_upgrade(monkeypatch, version, is_advised):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.delenv("RECMODELS_KERNELS", raising=False)
    monkeypatch.setattr(Kernel, "fault", lambda *arguments: "Triton cannot run a kernel here")
    faults = []
    row = doctor._kernel_row(KERNELS["regressions, from gather to draw"], torch.device("cuda"), faults)
    assert row["status"] == "FAULT"
    assert any("PyTorch 2.7" in fault for fault in faults) == is_advised


def fail_like_an_old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(
    ("cuda", "reason"), [(None, "CPU-only build"), ("12.8", "too old.*Update the driver")]
)
def test_it_says_why_a_gpu_that_is_there_is_not_used(command, monkeypatch, tmp_path, cuda, reason):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla T4, 470.82\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail_like_an_old_driver)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(SystemExit, match=f"reports Tesla T4, 470.82, but PyTorch uses no GPU.*{reason}"):
        command("doctor")
