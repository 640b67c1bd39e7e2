"""What the clusters of kmeans_svdpp and wpa_fcm find, and what a start from the wolf pack gains."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import recmodels
from benchmarks.datasets import ml100k, real_data
from benchmarks.harness import run_tables, show
from recmodels.cluster.centres import starting_centres
from recmodels.cluster.fuzzy import fuzzy_step, safe_fuzzifier
from recmodels.cluster.wolves import GENERATIONS, WolfPack
from tests.models.kmeans_svdpp.planted import GROUPS, NOISE, RANK, planted, recovery, rmse

SEEDS = 10
_TOLERANCE = 1e-5  # the relative fall of the objective at which fuzzy c-means has converged


def planted_groups() -> None:
    """The ratings are generated, from groups of users that each have their own item factors."""
    train, test = planted()
    rows = []
    for rank in RANK, 15:
        unclustered = recmodels.fit("svdpp", train, rank=rank, exposure="none")
        rows.append({"model": "svdpp", "rank": rank, "RMSE": rmse(unclustered, test)})
        for name in "kmeans_svdpp", "kmeans_svdpp_paper":
            model = recmodels.fit(name, train, rank=rank, clusters=GROUPS, exposure="none")
            figures = {"RMSE": rmse(model, test), "Rand index": recovery(model)}
            rows.append({"model": name, "rank": rank, **figures})
    show(f"Generated: {GROUPS} groups, each of rank {RANK}, with noise {NOISE}", rows)


def memberships() -> None:
    files = {
        "MovieLens 100K u1": ml100k() / "u1.base",
        "ml-latest-small": real_data() / "ml-latest-small/ratings.csv",
    }
    rows = []
    for title, path in files.items():
        for name in "wpa_fcm", "wpa_fcm_paper":
            groups = recmodels.fit(name, path, exposure="none").groups()
            figures = {
                "top membership": groups.membership.mean(),
                "largest cluster": groups.group.value_counts(normalize=True).max(),
            }
            rows.append({"data": title, "model": name, **figures})
    show("10 fuzzy clusters", rows)


class _Outcome(NamedTuple):
    """The final objective J of fuzzy c-means, and its cost.

    One pass computes the distances from every point to one set of centres.
    """

    objective: float
    passes: float


def _converged(points: Tensor, centres: Tensor, fuzzifier: float) -> _Outcome:
    previous = math.inf
    passes = 0
    while True:
        centres, _, objective = fuzzy_step(points, centres, fuzzifier)
        passes += 1
        if previous - objective < _TOLERANCE * objective:
            return _Outcome(float(objective), passes)
        previous = float(objective)


def _outcomes_by_start(points: Tensor, n_clusters: int, fuzzifier: float) -> dict[str, _Outcome]:
    pack = WolfPack(points, n_clusters, fuzzifier)
    for _ in range(GENERATIONS):
        pack.generation()
        if pack.stalled():
            break
    from_leader = _converged(points, pack.leader(), fuzzifier)
    search_passes = int(pack.evaluations) * len(pack.points) / len(points)
    wolves = _Outcome(from_leader.objective, from_leader.passes + search_passes)

    seeding_passes = 2 + int(math.log(n_clusters))  # greedy k-means++ tries this many points per centre
    restarts: list[_Outcome] = []
    while sum(restart.passes for restart in restarts) < wolves.passes:
        found = _converged(points, starting_centres(points, n_clusters, "k-means++"), fuzzifier)
        restarts.append(_Outcome(found.objective, found.passes + seeding_passes))
    best_restart = _Outcome(min(restarts).objective, sum(restart.passes for restart in restarts))
    return {
        "random": _converged(points, starting_centres(points, n_clusters, "random"), fuzzifier),
        "wolves": wolves,
        "k-means++, once": restarts[0],
        "k-means++, best at equal cost": best_restart,
    }


def _compare_starts(title: str, points: Tensor, n_clusters: int, fuzzifier: float) -> None:
    torch.manual_seed(0)
    runs = [_outcomes_by_start(points - points.mean(0), n_clusters, fuzzifier) for _ in range(SEEDS)]
    rows = []
    for start in runs[0]:
        objective, passes = np.mean([run[start] for run in runs], axis=0)
        rows.append({"start": start, "mean J": f"{objective:.2f}", "passes": round(passes)})
    show(f"{title}, {n_clusters} clusters, m = {fuzzifier:.2f}, {SEEDS} seeds", rows)


def starts() -> None:
    d31 = torch.from_numpy(np.loadtxt(real_data() / "shapes/d31.data")).float()
    _compare_starts("D31", d31, n_clusters=31, fuzzifier=2.0)
    fitted = recmodels.fit("wpa_fcm", ml100k() / "u1.base", exposure="none", device="cpu")
    users = fitted.model.clustered_points()
    _compare_starts("MovieLens 100K's users", users, n_clusters=10, fuzzifier=safe_fuzzifier(users))


if __name__ == "__main__":
    run_tables(__doc__, planted_groups, memberships, starts)
