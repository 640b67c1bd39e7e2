"""`python -m benchmarks gpu-check` runs every CUDA test on a bare machine, and loses no traceback."""

import subprocess
import sys
import time
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

gpu_check = pytest.importorskip("benchmarks.gpu_check", reason="it needs process groups")

FAILS_THEN_HANGS = """
import pathlib, resource, signal, pytest

pytestmark = pytest.mark.cuda

def test_that_fails():
    raise RuntimeError("an illegal" + " memory access")

def test_that_hangs():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pathlib.Path(__file__).with_name("hanging").touch()
    signal.pause()
"""


@pytest.fixture
def report(tmp_path):
    with (tmp_path / "report.txt").open("w", encoding="utf-8") as file:
        yield file


@pytest.fixture
def written(tmp_path, report):
    return lambda: (tmp_path / "report.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize(("status", "verdict"), [(0, "Passed."), (1, "FAILED.")])
def test_a_step_gives_its_output_and_its_verdict(report, written, status, verdict):
    assert gpu_check.run(["-c", f"print(6 * 7); raise SystemExit({status})"], 300, report) == (status == 0)
    assert written().endswith(f"\n42\n{verdict}\n")


def test_failures_show_at_once_and_a_step_out_of_time_shows_its_stack(monkeypatch, tmp_path, report, written):
    (tmp_path / "test_broken.py").write_text("import a_missing_peer")
    (tmp_path / "test_card.py").write_text(FAILS_THEN_HANGS)
    real_wait = subprocess.Popen.wait
    failures = ["No module named 'a_missing_peer'", "RuntimeError: an illegal memory access"]

    def until_it_hangs(step, seconds):
        """The time is up once the last test hangs and the earlier failures are in the report."""
        monkeypatch.setattr(subprocess.Popen, "wait", real_wait)
        deadline = time.monotonic() + seconds
        while not ((tmp_path / "hanging").exists() and all(text in written() for text in failures)):
            assert step.poll() is None and time.monotonic() < deadline, written()
            time.sleep(0.01)
        raise subprocess.TimeoutExpired(step.args, seconds)

    monkeypatch.setattr(subprocess.Popen, "wait", until_it_hangs)
    assert not gpu_check.run([*gpu_check.CUDA_TESTS, str(tmp_path)], 120, report)
    assert " in test_that_hangs" in written()
    assert written().endswith("Stopped: out of time.\n")


def optional_modules():
    """What the test extra installs beyond pytest's own, Hypothesis, and the Triton that PyTorch brings."""
    project = tomllib.loads((gpu_check.ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extra = {Requirement(line).name for line in project["optional-dependencies"]["test"]}
    optional = (extra | {"onnx"}) - {"pytest", "pytest-xdist", "hypothesis", "triton"}
    providers = metadata.packages_distributions()
    return [module for module in providers if optional & {*map(canonicalize_name, providers[module])}]


def collected(options, missing=()):
    """The tests that pytest chooses on a machine that has a GPU, and lacks the `missing` modules."""
    program = f"""
import sys, pytest, torch
import lightning  # it imports SciPy if that is installed, even when hidden
missing = {list(missing)}
hidden = [name for name in (*missing, *sys.modules) if name.partition(".")[0] in missing]
sys.modules.update(dict.fromkeys(hidden))
import benchmarks.gpu_speed, recmodels.cli.doctor  # the other two steps
torch.cuda.is_available = lambda: True
sys.exit(pytest.main([*{options}, "--collect-only", "--verbosity=-1"]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {line for line in done.stdout.splitlines() if line.startswith("tests/") and "::" in line}


@pytest.mark.exhaustive
def test_every_cuda_test_is_collected_without_the_other_test_tools():
    missing = optional_modules()
    assert {"faiss", "scipy", "onnxruntime"} <= set(missing)
    in_any_file = collected(["-m", "cuda and not compiles"])  # only a plain `-m cuda` leaves files out
    assert len(in_any_file) > 50
    assert collected(gpu_check.CUDA_TESTS[2:], missing) == in_any_file
