"""Tests that need real processes: signals, DDP, imports and the built wheel."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import recmodels
from recmodels.models.svdpp.sampler import GibbsSampler
from recmodels.ops.devices import retry_with_smaller_tiles
from recmodels.ops.tiles import budget
from recmodels.training import callbacks
from tests.test_docs import blocks, example

ROOT = Path(__file__).parents[2]
TRAIN = [sys.executable, ROOT / "train.py", "trainer.accelerator=cpu"]


def exhaustive(*cases):
    return [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def run(*arguments, **options):
    """Run a program to its end, and require that it succeeds."""
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    "kind", [signal.SIGTERM, *exhaustive(signal.SIGINT, signal.SIGKILL)], ids=lambda kind: kind.name
)
def test_a_stopped_run_resumes_to_the_same_model(command, kind):
    settings = ["model.epochs=120", "refit=false", "model.rank=4", "trainer.accelerator=cpu"]
    with subprocess.Popen(
        [*TRAIN, *settings, "output_dir=stopped", "checkpoint_seconds=0"], stderr=subprocess.PIPE, text=True
    ) as process:
        while not Path("stopped/checkpoints/model-0.ckpt").exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(kind)
        message = process.stderr.read()
    assert process.returncode != 0
    assert not Path("stopped/model").exists()
    if kind != signal.SIGKILL:
        assert "resume=true output_dir=stopped" in message
        assert "Traceback" not in message

    with pytest.raises(SystemExit, match="unfinished run"):
        command("train", *settings, "output_dir=stopped")
    printed = command("train", *settings, "output_dir=stopped", "resume=true").err
    printed_unbroken = command("train", *settings, "output_dir=whole").err
    assert printed.count(" 0/120") < printed_unbroken.count(" 0/120")  # Fewer progress bars start at 0.
    assert (
        Path("stopped/model/tensors.safetensors").read_bytes()
        == Path("whole/model/tensors.safetensors").read_bytes()
    )


def test_fitting_leaves_the_callers_signal_handlers():
    kinds = signal.SIGINT, signal.SIGTERM
    before = [*map(signal.getsignal, kinds)]
    recmodels.fit("bias", recmodels.generate())
    assert [*map(signal.getsignal, kinds)] == before


@pytest.mark.parametrize(
    "model", ["svdpp", *exhaustive("svdpp model.solver=adam", "r_crbm", "dpf", "tucker")]
)
def test_two_processes_match_one(command, model):
    settings = [*f"model={model}".split(), "trainer.max_epochs=20", "trainer.accelerator=cpu"]
    run(*TRAIN, *settings, "trainer.devices=2")
    command("train", *settings, "output_dir=one")
    (folder,) = Path("runs").iterdir()
    one, two = (json.loads((path / "metrics.json").read_text()) for path in (Path("one"), folder))
    key = "test/ndcg@10" if model == "dpf" else "test/rmse"
    assert two[key] == pytest.approx(one[key], abs=0.003)


COUNTING_TILES = """
import os, sys
from pathlib import Path
from recmodels.cli.main import main
from recmodels.ranking.candidates import HeldOutQueries
from recmodels.ranking.chain import Chain

def record_row_counts(owner, name):
    method = getattr(owner, name)
    def recording(self, rows, *rest):
        rank = os.environ.get("LOCAL_RANK", "0")
        with Path(f"{owner.__name__}-{rank}").open("a") as file:
            print(len(rows), file=file)
        return method(self, rows, *rest)
    setattr(owner, name, recording)

record_row_counts(HeldOutQueries, "_shortlist")
record_row_counts(Chain, "_lists")
main(sys.argv[1:])
"""


def rows_by_process(owner):
    """Return how many rows each process recorded for the class `owner`, and clear those records."""
    paths = sorted(Path().glob(f"{owner}-*"))
    counts = [sum(map(int, path.read_text().split())) for path in paths]
    for path in paths:
        path.unlink()
    return counts


@pytest.mark.exhaustive
def test_two_processes_divide_the_rankers_lists_and_those_of_evaluation_and_recommending(command):
    Path("counting.py").write_text(COUNTING_TILES)
    settings = ["model.epochs=5", "trainer.accelerator=cpu", "split=random", "tile_mb=4"]
    run(sys.executable, "counting.py", "train", *settings, "trainer.devices=2", "output_dir=two")
    for owner in "HeldOutQueries", "Chain":
        first, second = rows_by_process(owner)
        assert 0.4 < first / (first + second) < 0.6
    command("train", *settings, "output_dir=one")
    one, two = (json.loads(Path(name, "metrics.json").read_text()) for name in ("one", "two"))
    assert two["test/ndcg@10"] == pytest.approx(one["test/ndcg@10"], abs=0.003)

    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = f"--master-port={probe.getsockname()[1]}"
    run(*torchrun, port, "counting.py", "recommend", "two", "--all", "--device=cpu", "--output=lists.csv")
    expected = recmodels.load("two").recommend()
    assert rows_by_process("Chain") == [expected.user.nunique() // 2] * 2
    np.testing.assert_allclose(pd.read_csv("lists.csv").score, expected.score, atol=1e-4)


@pytest.mark.exhaustive
def test_the_manuals_torchrun_example_writes_every_users_list(tmp_path):
    model = recmodels.fit("ials", recmodels.generate(users=60, items=40, ratings=900), device="cpu")
    model.save(tmp_path / "runs/a/model")
    (line,) = [block for block in blocks(ROOT / "docs/gpu.md", "sh") if block.startswith("torchrun ")]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    torchrun = [sys.executable, "-m", "torch.distributed.run", *address]
    run(*torchrun, *line.split()[1:], cwd=tmp_path, env=environment)
    lists = pd.read_parquet(tmp_path / "lists.parquet")
    np.testing.assert_allclose(lists.score, model.recommend().score, atol=1e-4)


# The second process never reaches its own time limit.
SLOW_CLOCK = """
import os, sys
from recmodels.training.settings import TrainerSettings
from recmodels.cli.main import main
if os.environ.get("LOCAL_RANK") == "1":
    TrainerSettings.max_seconds = 1e9
main(["train", *sys.argv[1:]])
"""


@pytest.mark.exhaustive
def test_a_time_limit_stops_all_processes_together(tmp_path):
    (tmp_path / "skewed.py").write_text(SLOW_CLOCK)
    settings = [
        "model.epochs=100000",
        "trainer.max_time=00:00:00:01",
        "trainer.devices=2",
        "output_dir=run",
        "refit=false",
    ]
    run(sys.executable, "skewed.py", "trainer.accelerator=cpu", *settings, cwd=tmp_path)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test/rmse"] < 1


@pytest.mark.exhaustive
def test_one_slurm_task_starts_a_process_for_each_device(tmp_path):
    slurm = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_JOB_NAME": "job"}
    (tmp_path / "counted.py").write_text(
        SLOW_CLOCK + "import torch\nprint('processes:', torch.distributed.get_world_size())"
    )
    settings = ["trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_epochs=1"]
    printed = run(sys.executable, "counted.py", *settings, cwd=tmp_path, env=os.environ | slurm).stdout
    assert "processes: 2" in printed


@pytest.mark.exhaustive
def test_several_slurm_tasks_suit_one_device_or_as_many(command, monkeypatch):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "2", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    command("train", "model=bias", "output_dir=run")
    assert recmodels.load("run").name == "bias"
    with pytest.raises(SystemExit, match=r"SLURM runs 4 tasks.*--ntasks-per-node=2"):
        command("train", "trainer.accelerator=cpu", "trainer.devices=2")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["train", "--help"], {"torch", "pandas", "hydra"}),
        (["recommend", "model", "--all"], {"lightning", "hydra", "matplotlib"}),
    ],
)
def test_commands_import_only_what_they_need(tmp_path, arguments, unwanted):
    recmodels.fit("svdpp", recmodels.generate(), epochs=1).save(tmp_path / "model")
    trace = run(sys.executable, "-X", "importtime", "-m", "recmodels", *arguments, cwd=tmp_path).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "recmodels.cli.main" in imported
    assert not imported & unwanted


@pytest.mark.exhaustive
def test_the_wheel_trains_and_recommends_from_another_folder(tmp_path):
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        ROOT,
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert not (tmp_path / "site/conf").exists()
    location = run(sys.executable, "-c", "import recmodels; print(recmodels.__file__)", **options).stdout
    assert str(tmp_path) in location
    run(tmp_path / "site/bin/recmodels", "train", "trainer.max_epochs=2", "output_dir=run", **options)
    listed = run(tmp_path / "site/bin/recmodels", "recommend", "run", "--user", "1", **options).stdout
    assert listed.startswith("user,item,score,rank")

    (tmp_path / "mine.py").write_text(example("mine"))
    run(sys.executable, "mine.py", "train", "model=mine", "model.epochs=2", "output_dir=own", **options)
    listed = run(sys.executable, "mine.py", "recommend", "own", "--user", "1", **options).stdout
    assert len(listed.splitlines()) == 1 + 10


@pytest.mark.exhaustive
def test_a_reader_that_leaves_does_not_end_the_run(tmp_path):
    with subprocess.Popen(
        [*TRAIN, "trainer.max_epochs=3", "output_dir=run"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=tmp_path,
    ) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0
    assert recmodels.load(tmp_path / "run").name == "svdpp"


def test_a_signal_ends_an_epoch_that_would_not_end(command, monkeypatch):
    def endless(stage, epoch, batch):
        signal.raise_signal(signal.SIGTERM)
        for _ in range(3000):
            time.sleep(0.01)
        raise AssertionError("the signal was ignored")

    monkeypatch.setattr(callbacks, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(GibbsSampler, "step", endless)
    with pytest.raises(SystemExit, match="130"):
        command("train")


def test_running_out_of_gpu_memory_shrinks_the_tiles_and_then_gives_up():
    def job(limit):
        if budget(torch.device("cuda")) > limit:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 3.00 GiB")
        return budget(torch.device("cuda"))

    assert retry_with_smaller_tiles(lambda: job(2**28)) == 2**27
    with pytest.raises(recmodels.UserError, match=r"Tried to allocate 3.00 GiB. Lower tile_mb"):
        retry_with_smaller_tiles(lambda: job(0))


def test_running_out_of_the_machines_memory_is_one_message():
    with pytest.raises(recmodels.UserError, match="ran out of memory"):
        retry_with_smaller_tiles(lambda: torch.empty(2**55))


@pytest.mark.exhaustive
def test_two_machines_on_loopback_match_one(command):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    settings = ["trainer.max_epochs=20", "trainer.accelerator=cpu", "refit=false", "split.validation=0"]
    line = [*TRAIN, *settings, "trainer.num_nodes=2", "output_dir=two"]
    with ThreadPoolExecutor(2) as machines:
        list(machines.map(lambda rank: run(*line, env=os.environ | address | {"NODE_RANK": rank}), "01"))
    command("train", *settings, "output_dir=one")
    one, two = (
        json.loads(Path(folder, "metrics.json").read_text())["test/rmse"] for folder in ("one", "two")
    )
    assert two == pytest.approx(one, abs=0.003)
