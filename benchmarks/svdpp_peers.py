"""Our SVD++ solvers and the peers' models behind one interface: fit on some rows, predict others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import nn

from benchmarks.harness import DEVICE, clock, timed
from recmodels.data.indexed import Rows
from recmodels.data.preparation import Fold
from recmodels.models.registry import recipe
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings

CMFREC_PENALTY = 12.0  # on a tenth of u1's training rows, 10 and 15 tie for its best


@dataclass
class Trial:
    """What was measured of one model's fit."""

    epochs: int
    fit_seconds: float
    epoch_seconds: float
    rmse: float
    curve: list[tuple[float, float]] = field(default_factory=list)  # seconds of training, test RMSE


@dataclass(frozen=True)
class Task:
    """The rows, the rank and the limit on epochs that every model gets."""

    fold: Fold
    test: Rows  # of trained users and items, so that no library's fallback is measured
    rank: int
    max_epochs: int | None

    def epochs(self, default: int) -> int:
        return min(default, self.max_epochs or default)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = self.fold.training.events
        return rows.users.numpy(), rows.items.numpy(), rows.ratings.double().numpy()

    def rmse(self, predicted: Any) -> float:
        scale = self.fold.training.scale
        clipped = torch.as_tensor(predicted).cpu().clamp(scale.low, scale.high)
        return float((clipped - self.test.ratings).square().mean().sqrt())


class _Curve(Callback):
    """Scores the test rows after each epoch of the main model, with the clock stopped."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.test = task.test.to(DEVICE)
        self.points: list[tuple[float, float]] = []
        self.start = clock()

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if module.stage.validates:
            now = clock()
            module.stage.publish()
            scores = self.task.fold.training.scale.unstandardize(
                module.model.score_pairs(self.test.users, self.test.items)
            )
            self.points.append((now - self.start, self.task.rmse(scores)))
            self.start += clock() - now


def ours(solver: str) -> Callable[[Task], Trial]:
    """Our fit includes the fallback models. Like the peers, it gets no times and trains no exposure model."""

    def fit(task: Task) -> Trial:
        curve = _Curve(task)
        loop = Loop(0, TrainerSettings(max_epochs=task.max_epochs), callbacks=[curve])
        fit_fold(recipe("svdpp", solver=solver, rank=task.rank, times=False), task.fold, loop, DEVICE, "none")
        seconds = clock() - curve.start
        times = [time for time, _ in curve.points]
        epoch_seconds = float(np.median(np.diff(times))) if len(times) > 1 else times[0]
        return Trial(len(times), seconds, epoch_seconds, curve.points[-1][1], curve.points)

    return fit


def surprise_svdpp(task: Task) -> Trial:
    import pandas as pd
    from surprise import Dataset, Reader, SVDpp

    scale = task.fold.training.scale
    epochs = task.epochs(20)
    table = pd.DataFrame(dict(enumerate(task.arrays())))
    rows = Dataset.load_from_df(table, Reader(rating_scale=(scale.low, scale.high))).build_full_trainset()
    model, seconds = timed(
        lambda: SVDpp(n_factors=task.rank, n_epochs=epochs, cache_ratings=True, random_state=0).fit(rows)
    )
    pairs = zip(task.test.users.tolist(), task.test.items.tolist(), strict=True)
    return Trial(epochs, seconds, seconds / epochs, task.rmse([model.predict(*pair).est for pair in pairs]))


def myfm_svdpp(task: Task) -> Trial:
    """A Bayesian factorization machine with our rank and both of our implicit terms, in float64."""
    from myfm import MyFMRegressor, RelationBlock
    from scipy import sparse

    users, items, ratings = task.arrays()
    n_users, n_items = task.fold.training.shape
    implicit = sparse.csr_matrix((np.bincount(users)[users] ** -0.5, (users, items)), (n_users, n_items))
    mirrored = sparse.csr_matrix((np.bincount(items)[items] ** -0.5, (items, users)), (n_items, n_users))
    user_features = sparse.hstack([sparse.eye(n_users), implicit], format="csr")
    item_features = sparse.hstack([sparse.eye(n_items), mirrored], format="csr")

    def blocks(users: np.ndarray, items: np.ndarray) -> list[Any]:
        return [RelationBlock(users, user_features), RelationBlock(items, item_features)]

    model = MyFMRegressor(rank=task.rank)
    epochs = task.epochs(200)
    training = blocks(users, items)
    options = {
        "n_iter": epochs,
        "n_kept_samples": max(1, epochs - 5),
        "group_shapes": [n_users, n_items, n_items, n_users],
    }
    _, seconds = timed(
        lambda: model.fit(None, ratings, training, **options, callback=lambda *_: (False, None))
    )
    predicted = model.predict(None, blocks(task.test.users.numpy(), task.test.items.numpy()))
    return Trial(epochs, seconds, seconds / epochs, task.rmse(predicted))


def cornac_mf(task: Task) -> Trial:
    from cornac.data import Dataset
    from cornac.models import MF

    rows = Dataset.from_uir(list(zip(*task.arrays(), strict=True)))
    epochs = task.epochs(50)
    model, seconds = timed(
        lambda: MF(k=task.rank, max_iter=epochs, learning_rate=0.01, lambda_reg=0.1).fit(rows)
    )
    pairs = zip(task.test.users.tolist(), task.test.items.tolist(), strict=True)
    predicted = [model.rate(rows.uid_map[user], rows.iid_map[item]) for user, item in pairs]
    return Trial(epochs, seconds, seconds / epochs, task.rmse(np.ravel(predicted)))


def cmfrec_als(task: Task) -> Trial:
    """ALS with cmfrec's implicit features, which take the place of our implicit terms."""
    from cmfrec import CMF
    from scipy import sparse

    users, items, ratings = task.arrays()
    epochs = task.epochs(15)
    matrix = sparse.coo_array((ratings.astype(np.float32), (users, items)), task.fold.training.shape)
    model = CMF(
        task.rank, CMFREC_PENALTY, niter=epochs, add_implicit_features=True, w_implicit=0.5, use_float=True,
        nthreads=torch.get_num_threads(), precompute_for_predictions=False,
    )  # fmt: skip
    seconds = timed(lambda: model.fit(matrix))[1]
    predicted = model.predict(task.test.users.numpy(), task.test.items.numpy())
    return Trial(epochs, seconds, seconds / epochs, task.rmse(predicted))


def per_rating_pytorch(task: Task) -> Trial:
    """The usual port of SVD++: minibatches of ratings, and an EmbeddingBag lookup of N(u) for each rating."""
    data = task.fold.training.to(DEVICE)
    width = task.rank + 1  # the first column is the bias
    epochs = task.epochs(3)
    rated = data.matrix()
    p = nn.Embedding(data.n_users, width)
    q = nn.Embedding(data.n_items, width)
    y = nn.EmbeddingBag(data.n_items, width, mode="sum", include_last_offset=True)
    tables = nn.ModuleList([p, q, y]).to(DEVICE)
    for weights in tables.parameters():
        nn.init.normal_(weights, std=0.02)
    optimizer = torch.optim.Adam(tables.parameters(), lr=0.005, weight_decay=1e-4, fused=True)

    def predict(rows: Rows) -> torch.Tensor:
        bags = rated[rows.users]
        user = p(rows.users) + y(bags.columns, bags.offsets) * bags.degrees()[:, None] ** -0.5
        item = q(rows.items)
        return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)

    start = clock()
    for _ in range(epochs):
        for chosen in torch.randperm(len(data.rows), device=DEVICE).split(4096):
            batch = data.rows[chosen]
            optimizer.zero_grad()
            nn.functional.mse_loss(predict(batch), batch.ratings).backward()
            optimizer.step()
    seconds = clock() - start
    with torch.no_grad():
        return Trial(
            epochs,
            seconds,
            seconds / epochs,
            task.rmse(data.scale.unstandardize(predict(task.test.to(DEVICE)))),
        )


CONTENDERS: dict[str, Callable[[Task], Trial]] = {
    "recmodels gibbs": ours("gibbs"),
    "recmodels adam": ours("adam"),
    "myfm SVD++": myfm_svdpp,
    "Surprise SVDpp": surprise_svdpp,
    "cornac MF": cornac_mf,
    "cmfrec ALS": cmfrec_als,
    "per-rating PyTorch": per_rating_pytorch,
}
