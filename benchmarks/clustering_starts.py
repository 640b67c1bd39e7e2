"""The J that fuzzy c-means reaches from wolves, from random starts, and from k-means++ at the wolves' cost.

Cost is counted in passes: the distances from every point to one set of centres.
"""

import math

import numpy as np
import torch
from torch import Tensor

import recmodels
from benchmarks.harness import ml100k, real_data, show
from recmodels.cluster.centres import starting_centres
from recmodels.cluster.fuzzy import fuzzy_step, safe_fuzzifier
from recmodels.cluster.wolves import GENERATIONS, WolfPack

SEEDS = 10


def refined(points: Tensor, centres: Tensor, fuzzifier: float) -> tuple[float, int]:
    """The final J, and the passes that it took."""
    before, passes = math.inf, 0
    while True:
        centres, _, objective = fuzzy_step(points, centres, fuzzifier)
        passes += 1
        if before - objective < 1e-5 * objective:
            return float(objective), passes
        before = float(objective)


def one_seed(points: Tensor, clusters: int, fuzzifier: float) -> dict[str, tuple[float, float]]:
    pack = WolfPack(points, clusters, fuzzifier)
    for _ in range(GENERATIONS):
        pack.generation()
        if pack.stalled():
            break
    wolves, passes = refined(points, pack.leader(), fuzzifier)
    allowance = passes + int(pack.evaluations) * len(pack.points) / len(points)

    restarts: list[tuple[float, float]] = []
    while sum(cost for _, cost in restarts) < allowance:
        objective, passes = refined(points, starting_centres(points, clusters, "k-means++"), fuzzifier)
        restarts.append((objective, passes + 2 + int(math.log(clusters))))
    return {
        "random": refined(points, starting_centres(points, clusters, "random"), fuzzifier),
        "wolves": (wolves, allowance),
        "k-means++, once": restarts[0],
        "k-means++, best at equal cost": (min(restarts)[0], sum(cost for _, cost in restarts)),
    }


def compare(title: str, points: Tensor, clusters: int, fuzzifier: float) -> None:
    torch.manual_seed(0)
    runs = [one_seed(points - points.mean(0), clusters, fuzzifier) for _ in range(SEEDS)]
    means = {start: np.mean([run[start] for run in runs], axis=0) for start in runs[0]}
    rows = [
        {"start": start, "mean J": f"{j:.2f}", "passes": round(cost)} for start, (j, cost) in means.items()
    ]
    show(f"{title}, {clusters} clusters, m = {fuzzifier:.2f}, {SEEDS} seeds", rows)


def main() -> None:
    compare("D31", torch.from_numpy(np.loadtxt(real_data() / "shapes/d31.data")).float(), 31, 2.0)
    fitted = recmodels.fit("wpa_fcm", ml100k() / "u1.base", exposure="none", device="cpu")
    users = fitted.model.clustered_points()
    compare("MovieLens 100K's users", users, 10, safe_fuzzifier(users))


if __name__ == "__main__":
    main()
