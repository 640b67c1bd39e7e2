"""The default fit, neighbours, fuzzy c-means, density peaks and an RBM epoch, each beside any peer."""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import pandas as pd
import pydpc
import skfuzzy
import surprise
import torch
from torch import Tensor

import recmodels
from benchmarks.datasets import ml100k_fold
from benchmarks.harness import DEVICE, SHAPES, best_time, in_fresh_process, peak_gb, run_tables, show, timed
from recmodels.cluster.density_peaks import density_peaks
from recmodels.cluster.fuzzy import fuzzy_cmeans
from recmodels.cluster.overlap import overlap
from recmodels.data.indexed import TrainingData
from recmodels.data.preparation import folds
from recmodels.models.rbm import training
from recmodels.models.rbm.cells import DenseCells, SparseCells
from recmodels.models.registry import recipe

_RBM_HIDDEN = 64
_RBM_BATCH = 256


def _beside_surprise(name: str, peer: surprise.AlgoBase, **settings: str) -> None:
    """Each library starts from a DataFrame and ends with its predictions for the test rows."""
    train, test = ml100k_fold()
    columns = ["user", "item", "rating"]

    def peer_predictions() -> pd.Series:
        data = surprise.Dataset.load_from_df(train[columns], surprise.Reader(rating_scale=(1, 5)))
        peer.fit(data.build_full_trainset())
        return pd.Series([each.est for each in peer.test(test[columns].itertuples(index=False))])

    jobs = {
        f"Surprise {type(peer).__name__}": peer_predictions,
        name: lambda: recmodels.fit(name, train, **settings).predict(test).score,
    }
    rows = [
        {"model": label, "RMSE": (job() - test.rating).pow(2).mean() ** 0.5, "seconds": best_time(job, 2)}
        for label, job in jobs.items()
    ]
    show("Fit and predict u1", rows)


def default_fit() -> None:
    """Both libraries have their default settings, so ours also trains the hybrid that orders its lists."""
    _beside_surprise("svdpp", surprise.SVDpp(random_state=0))


def item_knn() -> None:
    similarity = {"name": "pearson_baseline", "user_based": False}
    _beside_surprise("item_knn", surprise.KNNBaseline(sim_options=similarity, verbose=False), exposure="none")


def clustered_search() -> None:
    data = recmodels.generate(*SHAPES["ml-1m"], side_tables=False)
    rows = []
    for n_clusters in 1, 4, 16:
        model = recmodels.fit("kmeans_knn", data, clusters=n_clusters, exposure="none").model
        rows.append({"clusters": n_clusters, "seconds": best_time(model.search_neighbours, 2)})
    show("The neighbour search of kmeans_knn, on generated data of ML-1M's shape", rows)


def fuzzy_c_means() -> None:
    torch.manual_seed(0)
    points = torch.rand(SHAPES["ml-1m"][:2])
    peer = partial(skfuzzy.cmeans, points.double().numpy().T, 10, 2, error=0, maxiter=50, seed=0)
    ours = partial(
        fuzzy_cmeans, points.to(DEVICE), 10, fuzzifier=2, start="random", iterations=50, tolerance=0
    )
    seconds = {"recmodels": best_time(ours), "scikit-fuzzy": best_time(peer, 2)}
    show("Seconds for 50 iterations with 10 clusters, on generated points of ML-1M's shape", [seconds])


def _blobs(n_points: int, n_blobs: int, width: int = 12) -> Tensor:
    torch.manual_seed(0)
    centres = 4 * torch.randn(n_blobs, width)
    return centres[torch.arange(n_points) % n_blobs] + torch.randn(n_points, width)


def _group_discovery(n_users: int) -> dict[str, float]:
    points = _blobs(n_users, 50).to(DEVICE)
    density_peaks(points[:100], 2, metric="cosine")  # compiles the kernels, on a GPU
    found, peak_seconds = timed(lambda: density_peaks(points, 50, metric="cosine", reach=0.73))
    _, overlap_seconds = timed(lambda: overlap(points, found.labels, found.graph.cutoff))
    return {"users": n_users, "peaks s": peak_seconds, "overlap s": overlap_seconds, "peak GB": peak_gb()}


def peaks() -> None:
    points = _blobs(5_000, 10)
    seconds = {
        "recmodels": best_time(partial(density_peaks, points.to(DEVICE), 10)),
        "pydpc": best_time(partial(pydpc.Cluster, points.double().numpy(), autoplot=False)),
    }
    show("Seconds for the density peaks of 5,000 generated points", [seconds])
    show("Density peaks and overlap of generated users", [in_fresh_process(_group_discovery, 100_000)])


def _our_rbm_epoch(data: TrainingData) -> Callable[[], None]:
    model = recipe("r_crbm", hidden=_RBM_HIDDEN, orientation="user").build(data.sizes).to(DEVICE)
    *_, stage = model.requires_grad_(False).stages(data)
    optimizer = stage.optimizer()

    def epoch() -> None:
        for batch in range(stage.steps):
            stage.step(0, batch)
            optimizer.step()

    return epoch


def _plain_rbm_epoch(data: TrainingData) -> Callable[[], None]:
    """The usual implementation: masked CD-1 with SGD, on rows of a dense users x items matrix."""
    ratings = data.matrix().dense()
    masks = data.matrix().binarized().dense()
    weights, mask_weights = 0.02 * torch.randn(2, data.n_items, _RBM_HIDDEN, device=DEVICE)
    visible_bias = torch.zeros(data.n_items, device=DEVICE)
    hidden_bias = torch.zeros(_RBM_HIDDEN, device=DEVICE)
    step = 0.01 / _RBM_BATCH

    def epoch() -> None:
        for v0, mask in zip(ratings.split(_RBM_BATCH), masks.split(_RBM_BATCH), strict=True):
            bias = hidden_bias + mask @ mask_weights
            h0 = (bias + v0 @ weights).sigmoid()
            v1 = (visible_bias + h0.bernoulli() @ weights.T + torch.randn_like(v0)) * mask
            h1 = (bias + v1 @ weights).sigmoid()
            weights.add_(v0.T @ h0 - v1.T @ h1, alpha=step)
            mask_weights.add_(mask.T @ (h0 - h1), alpha=step)
            visible_bias.add_((v0 - v1).sum(0), alpha=step)
            hidden_bias.add_((h0 - h1).sum(0), alpha=step)

    return epoch


def rbm_epoch() -> None:
    data = next(folds(recmodels.generate(*SHAPES["ml-1m"], side_tables=False))).training.to(DEVICE)
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    seconds = {"plain dense PyTorch": best_time(_plain_rbm_epoch(data))}
    for label, layout in {"sparse": SparseCells, "dense tiles": partial(DenseCells, dtype=dtype)}.items():
        with patch.object(training, "training_cells", layout):
            seconds[f"r_crbm, {label}"] = best_time(_our_rbm_epoch(data))
    show("Seconds for an RBM epoch by user, on generated data of ML-1M's shape", [seconds])


if __name__ == "__main__":
    run_tables(__doc__, default_fit, item_knn, clustered_search, fuzzy_c_means, peaks, rbm_epoch)
