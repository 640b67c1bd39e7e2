"""`fit` works beside other people's code: their callbacks, loggers, threads and settings."""

import logging
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

import recmodels

FRAME = recmodels.generate(users=90, items=60, ratings=1800).to_frame()
TRAIN = FRAME[FRAME.index % 5 > 0]
TEST = FRAME[::5]
NAMES = ["svdpp", "kmeans_svdpp", "crbm", "dgd", "wpa_fcm", "ials"]


def scores(name):
    model = recmodels.fit(name, TRAIN, device="cpu", trainer={"max_epochs": 3})
    return np.concatenate([model.predict(TEST).score, model.recommend().score])


def process_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        list(warnings.filters),
        [
            logging.getLogger(name).level
            for name in ("", "lightning.pytorch", "lightning.fabric", "recmodels")
        ],
        (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()),
    )


def test_fits_in_threads_agree_and_leave_the_process_as_it_was():
    expected = [scores(name) for name in NAMES]
    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        for found, alone in zip(pool.map(scores, NAMES), expected, strict=True):
            np.testing.assert_array_equal(found, alone)
    assert process_state() == before


def test_another_threads_draws_do_not_change_a_fit():
    expected = scores("svdpp")
    is_done = threading.Event()

    def draw():
        while not is_done.wait(0.0002):
            torch.rand(1)

    threading.Thread(target=draw).start()
    try:
        np.testing.assert_array_equal(scores("svdpp"), expected)
    finally:
        is_done.set()


@pytest.mark.parametrize("name", NAMES)
def test_a_float64_default_and_inference_mode_do_no_harm(name):
    expected = scores(name)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            np.testing.assert_array_equal(scores(name), expected)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


class MetricsByStage(Callback):
    def __init__(self):
        self.metrics = {}

    def on_train_epoch_end(self, trainer, module):
        self.metrics.setdefault(module.stage.name, []).append(dict(trainer.callback_metrics))


@pytest.mark.parametrize(("name", "stages"), [("svdpp", ["gibbs"]), ("dgd", ["gibbs", "ratings"])])
def test_stock_early_stopping_ends_each_validated_stage(name, stages):
    epochs = MetricsByStage()
    stopper = EarlyStopping("val/rmse", min_delta=1.0, patience=2)
    recmodels.fit(name, TRAIN, validation=TEST, trainer={"callbacks": [epochs, stopper], "max_epochs": 6})
    assert [stage for stage, seen in epochs.metrics.items() if "val/rmse" in seen[0]] == stages
    assert [len(epochs.metrics[stage]) for stage in stages] == [3] * len(stages)
    with pytest.raises(recmodels.UserError, match="no validation rows"):
        recmodels.fit(name, TRAIN, trainer={"callbacks": stopper})


def test_stock_loggers_and_checkpoints_see_the_true_metrics_and_weights(tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="val/rmse")
    trainer = {"callbacks": [best, LearningRateMonitor(), TQDMProgressBar()], "logger": CSVLogger(tmp_path)}
    model = recmodels.fit("svdpp", TRAIN, validation=TEST, solver="adam", epochs=5, trainer=trainer)
    logged = pd.read_csv(next(tmp_path.rglob("metrics.csv")))
    assert logged.dropna(subset="adam/loss").step.tolist() == [1, 2, 3, 4, 5]
    assert logged["lr-Adam"].dropna().is_monotonic_decreasing

    state = torch.load(best.best_model_path)["state_dict"]
    weights = {key.removeprefix("model."): value for key, value in state.items() if key.startswith("model.")}
    model.model.load_state_dict(weights)
    known = TEST[model.predict(TEST).source == "model"]
    assert recmodels.evaluate(model, known)["test/rmse"] == pytest.approx(logged["val/rmse"].min(), abs=1e-5)
