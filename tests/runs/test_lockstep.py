"""A run's processes touch only their own GPUs, draw the same random numbers, and end together."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.launchers import subprocess_script

from recmodels import UserError
from recmodels.ops import devices
from recmodels.runs.processes import RunTrainerSettings, plan_devices

ROOT = Path(__file__).parents[2]
SMALL = [
    "data.generate.users=40",
    "data.generate.items=30",
    "data.generate.ratings=400",
    "trainer.accelerator=cpu",
    "trainer.max_epochs=3",
    "output_dir=run",
]
exhaustive = pytest.mark.exhaustive


def trainer(**options):
    defaults = {
        "accelerator": "auto",
        "num_nodes": 1,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
    }
    return RunTrainerSettings(**defaults | options)


@pytest.fixture
def tested_gpus(monkeypatch):
    """Pretend to have four GPUs, of which the first is busy. Return a list of those that get tested."""
    cards = []

    def fault(device):
        cards.append(device.index)
        return f"{device} is busy." if device.index == 0 else None

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(devices, "device_fault", fault)
    return cards


@pytest.mark.parametrize(
    ("options", "local_rank", "card"),
    [
        ({"devices": [2]}, 0, 2),
        ({"devices": [2, 3]}, 0, 2),
        ({"devices": [2, 3], "accelerator": "cuda"}, 1, 3),
        ({"devices": 2}, 1, 1),
        ({"devices": 1, "accelerator": "cuda:3", "num_nodes": 2}, 0, 3),
    ],
)
def test_a_process_tests_its_own_card_and_no_other(tested_gpus, monkeypatch, options, local_rank, card):
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setattr("lightning.Fabric.launch", lambda fabric: None)
    assert plan_devices(trainer(**options), shards_users=True)() == torch.device("cuda", card)
    assert tested_gpus == [card]


@pytest.mark.parametrize("cards", [2, [0], "auto"])
def test_a_busy_card_among_those_asked_for_is_refused(tested_gpus, cards):
    with pytest.raises(UserError, match=r"cuda:0 is busy\. Use another card"):
        plan_devices(trainer(devices=cards), shards_users=True)


def test_a_lone_card_that_was_not_named_gives_way_to_the_cpu(tested_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert plan_devices(trainer(devices="auto"), shards_users=True)().type == "cpu"


def test_processes_that_never_got_connected_are_ended(monkeypatch):
    children = []

    def port_is_taken(strategy):
        children.extend(strategy.launcher.procs)
        raise RuntimeError("address already in use")

    sleeper = [sys.executable, "-c", "import time; time.sleep(60)"]
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning writes the ranks there.
    monkeypatch.setattr(subprocess_script, "_basic_subprocess_cmd", lambda: sleeper)
    monkeypatch.setattr(subprocess_script, "_set_num_threads_if_needed", lambda num_processes: None)
    monkeypatch.setattr(DDPStrategy, "setup_environment", port_is_taken)
    with pytest.raises(RuntimeError, match="already in use"):
        plan_devices(trainer(devices=3, accelerator="cpu"), shards_users=True)()
    assert [child.poll() is None for child in children] == [False, False]


SCRIPT = """
import os, signal, sys, time
from pathlib import Path
import torch.distributed as dist
from recmodels import UserError, main
from recmodels.models.svdpp.sampler import GibbsSampler
from recmodels.ops import random

def reduce_like_nccl(tensor, reduce=dist.all_reduce):
    try:
        reduce(tensor)
    except RuntimeError:  # Gloo notices that a peer has gone, whereas NCCL keeps waiting.
        time.sleep(30)
        Path("waited").touch()
        raise

def step(stage, epoch, batch, step=GibbsSampler.step):
    if dist.get_rank() == 0 and epoch == 1:
        {first}
    return step(stage, epoch, batch)

dist.all_reduce = reduce_like_nccl
GibbsSampler.step = step
if os.environ.get("LOCAL_RANK") == "1":
    {second}
main(["train", *sys.argv[1:]])
"""
FAILS = "raise UserError('It broke.')"


def start_run(folder, *settings, first="pass", second="pass", **environment):
    """Start a run with two lines of code planted in it.

    The first process executes `first` in its second epoch, and the second executes `second` as it starts.
    """
    script = folder / f"node{environment.get('NODE_RANK', '')}.py"
    script.write_text(SCRIPT.format(first=first, second=second))
    return subprocess.Popen(
        [sys.executable, script, *SMALL, *settings],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def wait_for_end(process):
    """Return the exit status and the messages, once every process that writes to the pipe has ended."""
    messages = process.communicate(timeout=300)[1]
    return process.returncode, messages


@pytest.mark.parametrize(
    ("first", "status", "message"),
    [
        pytest.param(FAILS, 1, "error: It broke.", id="fails"),
        pytest.param("os.kill(os.getpid(), signal.SIGKILL)", -9, "", id="is killed", marks=exhaustive),
        pytest.param(
            "os.killpg(0, signal.SIGINT)", 130, "resume=true output_dir=run", id="Ctrl-C", marks=exhaustive
        ),
    ],
)
def test_the_others_end_with_the_first_process(tmp_path, first, status, message):
    exit_status, messages = wait_for_end(start_run(tmp_path, "trainer.devices=2", first=first))
    assert not (tmp_path / "waited").exists()
    assert exit_status == status
    assert message in messages
    assert "Traceback" not in messages
    assert (tmp_path / "run/checkpoints/model-0.ckpt").exists() == (status == 130)


@exhaustive
def test_another_machine_ends_with_the_first_and_says_so(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    machines = [
        start_run(tmp_path, "trainer.num_nodes=2", first=FAILS, NODE_RANK=rank, **address) for rank in "01"
    ]
    (first_status, first_messages), (status, messages) = map(wait_for_end, machines)
    assert not (tmp_path / "waited").exists()
    assert first_status == status == 1, first_messages
    assert "The first process failed" in messages


def test_devices_that_draw_different_noise_are_refused(tmp_path):
    # As on a card with fewer threads, the draws part ways only once each thread has had a number.
    smaller_card = (
        "random.uniform_like = lambda like, draw=random.uniform_like: "
        "draw(like).flip(0) if like.numel() > 100_000 else draw(like)"
    )
    status, messages = wait_for_end(start_run(tmp_path, "trainer.devices=2", second=smaller_card))
    assert status == 1
    assert messages.count("Process 0 (CPU) and process 1 (CPU) draw different random numbers") == 1
    assert not (tmp_path / "waited").exists()
    assert not (tmp_path / "run/model").exists()


CRASHES_ON_EXIT = """
import os
import time

import recmodels

recmodels.main()
if os.environ.get("LOCAL_RANK", "0") != "0":
    os._exit(9)
# This stands for saving a large model. Lightning checks the other processes every five seconds.
time.sleep(6)
"""


@exhaustive
def test_a_process_that_crashes_after_its_work_does_not_end_the_first(tmp_path):
    (tmp_path / "script.py").write_text(CRASHES_ON_EXIT)
    line = [sys.executable, "script.py", "train", *SMALL, "trainer.devices=2", "exposure=none", "split=none"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run" / "metrics.json").exists()
