"""A server that loads a model and then forks its workers, as `gunicorn --preload` does."""

import os
import subprocess
import sys

import pytest

import recmodels

SERVER = """
import os, signal, sys
import torch
import recmodels

torch.set_num_threads(2)
model = recmodels.load(sys.argv[1])
users = model.catalogue.users.strings[:20]
if sys.argv[2] == "served":
    model.recommend(users)

if (worker := os.fork()) == 0:
    signal.alarm(60)  # ends a worker that hangs
    print(model.recommend(users).item.tolist(), flush=True)
    os._exit(0)
assert os.waitpid(worker, 0)[1] == 0, "the worker hung"
assert torch.get_num_threads() == 2
print(model.recommend(users).item.tolist())
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Large enough that PyTorch shares out the work of loading it, and of its lists."""
    folder = tmp_path_factory.mktemp("fork") / "model"
    data = recmodels.generate(users=2000, items=2000, ratings=40_000)
    recmodels.fit("ials", data, rank=32, trainer={"max_epochs": 1}).save(folder)
    return folder


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("parent", ["served", pytest.param("loaded", marks=pytest.mark.exhaustive)])
def test_a_forked_worker_gives_its_parents_lists(saved, parent):
    done = subprocess.run([sys.executable, "-c", SERVER, saved, parent], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    of_worker, of_parent = done.stdout.splitlines()
    assert of_worker == of_parent
