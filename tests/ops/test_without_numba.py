"""A Numba that cannot be imported gives way to PyTorch with one message."""

import sys

import numpy as np
import pytest

import recmodels
from recmodels.ops import compiled

DATA = recmodels.generate(users=40, items=30, ratings=400)


class BrokenNumba:
    """An import hook."""

    def __init__(self, failure):
        self.failure = failure

    def find_spec(self, name, *arguments):
        if name == "numba":
            raise self.failure


def scores():
    return recmodels.fit("svdpp", DATA, rank=2, device="cpu", trainer={"max_epochs": 1}).recommend().score


@pytest.fixture
def new_process(monkeypatch):
    """As in a new process, in which any work is worth a kernel."""
    monkeypatch.setattr(compiled, "MIN_WORK", 0)
    for name in [name for name in sys.modules if name.startswith(("numba", f"{compiled.__name__}."))]:
        monkeypatch.delitem(sys.modules, name)
    compiled._kernel.cache_clear()
    compiled._has_numba.cache_clear()
    yield
    compiled._has_numba.cache_clear()


@pytest.mark.parametrize(
    "failure",
    [
        ImportError("Numba needs NumPy 2.1 or less"),
        OSError("Could not load libllvmlite.so\nErrors were: ..."),
    ],
    ids=["NumPy too new", "LLVM broken"],
)
def test_training_and_lists_are_right_and_one_line_says_why(new_process, monkeypatch, caplog, failure):
    monkeypatch.setattr(sys, "meta_path", [BrokenNumba(failure), *sys.meta_path])
    monkeypatch.setenv("RECMODELS_KERNELS", "0")
    expected = scores()
    monkeypatch.delenv("RECMODELS_KERNELS")
    np.testing.assert_array_equal(scores(), expected)
    (line,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert f"Numba cannot be loaded ({str(failure).splitlines()[0]})" in line
