import copy
import gc
import logging
import os
import signal
import sys
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter

from recmodels.cli.main import main
from recmodels.models.registry import REGISTERED
from recmodels.ops import kernels

KERNEL_FIXTURES = {"with_kernels", "first_use"}

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    """Spares the garbage collector a walk through every imported object on each of its full passes."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` imports only the files with such tests, so it needs none of the other files' libraries."""
    if config.option.markexpr == "cuda" and collection_path.match("test_*.py"):
        source = collection_path.read_text(encoding="utf-8")
        if not any(word in source for word in ("mark.cuda", *KERNEL_FIXTURES)):
            return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests of the kernels use a GPU if there is one, so `-m cuda` should then choose them."""
    for item in items if torch.cuda.is_available() else ():
        if KERNEL_FIXTURES & set(item.fixturenames):
            item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def one_search_for_callbacks():
    """Each Trainer searches every installed package for callbacks: a third of a small fit's time."""
    from lightning.fabric.utilities import registry  # it imports Triton, so it must follow TRITON_INTERPRET

    registry.entry_points = cache(registry.entry_points)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_model_stays_registered():
    yield
    REGISTERED.clear()


@pytest.fixture(autouse=True)
def no_grad():
    """As in the library's own calls of a model. Tests of gradients turn them on."""
    with torch.no_grad():
        yield


@pytest.fixture
def with_kernels(monkeypatch):
    """Calls a function with its tensors on the kernels' path: on the GPU, or else in Triton's interpreter."""
    pytest.importorskip("triton")

    def call(function, *arguments):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        moved = [copy.deepcopy(part).to(device) if hasattr(part, "to") else part for part in arguments]
        with monkeypatch.context() as patch:  # a kernel that fails must not fall back
            patch.setattr(kernels.Kernel, "runs_on", lambda *arguments, **options: True)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*moved))

    return call


@pytest.fixture(autouse=True)
def _simulated_card(request, monkeypatch):
    """It has no backward pass, so a network runs forward on it and learns nothing."""
    if "pretend_gpu" in sys.modules and request.node.get_closest_marker("cuda"):
        from recmodels.training.gradient_module import GradientModule  # which must follow TRITON_INTERPRET

        backward = GradientModule.backward
        monkeypatch.setattr(
            GradientModule, "backward", lambda module, loss: None if loss.is_cuda else backward(module, loss)
        )
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *arguments, **options: True)


@pytest.fixture
def host_waits():
    """Gives the number of times so far that the host has waited for the GPU."""
    if simulator := sys.modules.get("pretend_gpu"):  # a pytest plugin that stands in for a card
        # It takes every copy to the card for a wait, even one that does not block.
        yield lambda: sum(
            count for site, count in simulator.syncs.items() if not ("H2D" in site and "host_copies" in site)
        )
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        yield lambda: sum("called a synchronizing" in str(warning.message) for warning in caught)
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def command(capsys, monkeypatch, request, tmp_path):
    """Runs `recmodels ...` in this process, in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("renders_charts"):
        # Charts are still built. Turning them into pixels takes longer than a small fit.
        monkeypatch.setattr(SummaryWriter, "add_figure", lambda *arguments, **options: None)
    messages, on_sigterm = logging.getLogger("recmodels"), signal.getsignal(signal.SIGTERM)
    for name in "handlers", "propagate":
        monkeypatch.setattr(messages, name, getattr(messages, name))

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["recmodels", *map(str, arguments)])
        main()
        return capsys.readouterr()

    yield run
    signal.signal(signal.SIGTERM, on_sigterm)


def folder_from(variable, content):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to the folder that holds {content}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def ml100k():
    return folder_from("RECMODELS_ML100K", "MovieLens 100K's u1.base, u1.test and so on")


@pytest.fixture(scope="session")
def real_data():
    return folder_from("RECMODELS_DATA", "filmtrust/, lastfm/, ml-latest-small/, movietweetings/ and shapes/")
