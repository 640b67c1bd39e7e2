"""Training uses the chosen GPU, seldom waits for it, and leaves the caller's settings as they were."""

import os
from itertools import pairwise

import numpy as np
import pytest
import torch
from lightning import Callback

import recmodels
from recmodels.data.preparation import folds, partitions
from recmodels.data.splits import Split
from recmodels.models.rbm.cells import DenseCells, SparseCells, training_cells
from recmodels.models.registry import recipe
from recmodels.ops import devices
from recmodels.ops.tiles import tile_budget
from recmodels.training.board import Board
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings
from tests.support import ragged_matrix

DATA = recmodels.generate(users=90, items=60, ratings=1800)
FRAME = DATA.to_frame()
SHORT = {"max_epochs": 2}
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class EpochProbe(Callback):
    """Records what `measure` returns at the start of each epoch."""

    def __init__(self, measure):
        self.measure = measure
        self.by_stage = {}

    def on_train_epoch_start(self, trainer, module):
        self.by_stage.setdefault(module.stage.name, []).append(self.measure())


@pytest.mark.cuda
@pytest.mark.parametrize("tile_bytes", [None, 60_000])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("svdpp", {"burn_in": 0}),
        ("svdpp", {"solver": "adam"}),
        *[(name, {}) for name in ("r_crbm", "crbm", "tag_r_crbm", "r_crbm_trust", "dpf", "tucker", "ials")],
    ],
)
def test_an_epoch_waits_for_the_gpu_at_most_twice(host_waits, tmp_path, name, settings, tile_bytes):
    fold = partitions(DATA, Split(kind="random"))[0].inner()
    probe = EpochProbe(host_waits)
    board = Board(tmp_path)
    with tile_budget(tile_bytes):
        loop = Loop(progress=True, callbacks=[probe, board], loggers=[board.logger])
        loop.train(recipe(name, epochs=6, **settings), fold.training.to("cuda"), fold.validation.to("cuda"))
    # The first epoch also checks the kernels and plans the tiles.
    waits = [after - before for counts in probe.by_stage.values() for before, after in pairwise(counts[1:])]
    assert 1 <= max(waits) <= 2


@pytest.mark.cuda
@two_gpus
def test_the_chosen_gpu_trains_and_the_callers_stays_current(command):
    assert recmodels.fit("svdpp", DATA, device="cuda:1", trainer=SHORT).scorer.device.index == 1
    assert "on cuda:1" in command("train", "model=bias", "trainer.accelerator=cuda:1").err
    assert torch.cuda.current_device() == 0
    with pytest.raises(SystemExit, match="names one device"):
        command("train", "trainer.accelerator=cuda:1", "trainer.devices=2")


def test_loading_takes_the_same_device_names_as_fitting(tmp_path):
    recmodels.fit("bias", DATA).save(tmp_path)
    assert recmodels.load(tmp_path, "auto").scorer.device.type == (
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    for name in "cuda:x", "cuda:99", "tpu":
        with pytest.raises(recmodels.UserError):
            recmodels.load(tmp_path, name)


@pytest.mark.cuda
def test_a_card_that_pytorch_cannot_use_gives_way_to_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(devices, "device_fault", lambda device: "No kernel image.")
    assert devices.choose_device("auto").type == "cpu"
    assert "No kernel image" in caplog.text
    with pytest.raises(recmodels.UserError, match="No kernel image"):
        devices.choose_device("cuda")


@pytest.mark.cuda
@pytest.mark.parametrize(("capability", "form"), [((7, 5), SparseCells), ((8, 0), DenseCells)])
def test_bfloat16_is_used_only_where_the_card_has_it(monkeypatch, capability, form):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert type(training_cells(ragged_matrix(9, 9).to("cuda"))) is form


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["tucker", "dgd"])
def test_deterministic_holds_during_the_fit_only(name, device):
    probe = EpochProbe(torch.are_deterministic_algorithms_enabled)
    environment = dict(os.environ)
    loop = Loop(0, TrainerSettings(**SHORT, deterministic=True), callbacks=[probe])
    loop.train(recipe(name), next(folds(DATA)).training.to(device))
    assert all(all(flags) for flags in probe.by_stage.values())
    assert not torch.are_deterministic_algorithms_enabled()
    assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == environment.get("CUBLAS_WORKSPACE_CONFIG")


@pytest.mark.parametrize("name", ["svdpp", "ials", "tucker"])
def test_the_callers_autocast_and_tf32_spoil_nothing_and_stay(name):
    def results():
        model = recmodels.fit(name, DATA, trainer=SHORT)
        return np.concatenate([model.predict(FRAME).score, model.recommend().score])

    expected = results()
    probe = EpochProbe(torch.get_float32_matmul_precision)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            np.testing.assert_allclose(results(), expected, atol=1e-5)
            loop = Loop(0, TrainerSettings(**SHORT), callbacks=[probe])
            loop.train(recipe(name), next(folds(DATA)).training)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert {flag for flags in probe.by_stage.values() for flag in flags} == {"highest"}


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the setting is newer")
def test_a_back_ends_own_tf32_setting_stays():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        recmodels.fit("ials", DATA, trainer=SHORT)
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
