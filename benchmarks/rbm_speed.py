"""Time and memory of an r_crbm epoch, on generated data.

python -m benchmarks rbm-speed [dense] [growth] [large]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import recmodels
from benchmarks.harness import DEVICE, SHAPES, best_time, in_fresh_process, peak_gb, show
from recmodels.data.indexed import TrainingData
from recmodels.data.preparation import folds
from recmodels.models.rbm import training
from recmodels.models.rbm.cells import DenseCells, SparseCells
from recmodels.models.registry import recipe

HIDDEN, BATCH = 64, 256


def generated(shape: str) -> TrainingData:
    return next(folds(recmodels.generate(*SHAPES[shape], side_tables=False))).training.to(DEVICE)


def our_epoch(data: TrainingData, orientation: str) -> Callable[[], object]:
    model = recipe("r_crbm", hidden=HIDDEN, orientation=orientation).build(data.sizes).to(DEVICE)
    *_, stage = model.requires_grad_(False).stages(data)
    optimizer = stage.optimizer()
    return lambda: [(stage.step(0, batch), optimizer.step()) for batch in range(stage.steps)]


def plain_dense_epoch(data: TrainingData) -> Callable[[], object]:
    """The usual implementation: masked CD-1 with SGD on rows of a users x items matrix held whole."""
    ratings, masks = data.matrix().dense(), data.matrix().flags().dense()
    w, d = 0.02 * torch.randn(2, data.n_items, HIDDEN, device=DEVICE)
    a, b = torch.zeros(data.n_items, device=DEVICE), torch.zeros(HIDDEN, device=DEVICE)

    def epoch() -> None:
        for v0, mask in zip(ratings.split(BATCH), masks.split(BATCH), strict=True):
            bias = b + mask @ d
            h0 = (bias + v0 @ w).sigmoid()
            v1 = (a + h0.bernoulli() @ w.T + torch.randn_like(v0)) * mask
            h1 = (bias + v1 @ w).sigmoid()
            changes = v0.T @ h0 - v1.T @ h1, mask.T @ (h0 - h1), (v0 - v1).sum(0), (h0 - h1).sum(0)
            for parameter, change in zip((w, d, a, b), changes, strict=True):
                parameter.add_(change, alpha=0.01 / BATCH)

    return epoch


def speed(data: TrainingData, epoch: Callable[[], object]) -> dict[str, Any]:
    epoch()  # builds the transposes, and compiles the kernels
    seconds = best_time(epoch)
    return {"seconds": seconds, "M ratings/s": len(data.rows) / seconds / 1e6}


def measure(shape: str, orientation: str) -> dict[str, Any]:
    data = generated(shape)
    timing = speed(data, our_epoch(data, orientation))
    return {"shape": shape, "orientation": orientation, **timing, "peak GB": peak_gb()}


def dense() -> None:
    data = generated("ml-1m")
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    rows = [{"form": "plain dense", **speed(data, plain_dense_epoch(data))}]
    for title, form in ("ours, sparse", SparseCells), ("ours, dense tiles", partial(DenseCells, dtype=dtype)):
        with patch.object(training, "training_cells", form):
            rows.append({"form": title, **speed(data, our_epoch(data, "user"))})
    show("An epoch by user at ML-1M's shape", rows)


def growth() -> None:
    small, big = (in_fresh_process(measure, shape, "both") for shape in ("ml-1m", "ml-10m"))
    ratio = {"shape": "ratio"} | {name: big[name] / small[name] for name in ("seconds", "peak GB")}
    show("From 1M to 10M ratings", [small, big, ratio])


def large() -> None:
    show("At ML-20M's shape", [in_fresh_process(measure, "ml-20m", side) for side in ("user", "item")])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dense, growth, large)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
