"""Fuzzy c-means beside scikit-fuzzy: generated points of MovieLens 1M's shape, 10 clusters, 50 iterations."""

import skfuzzy
import torch

from benchmarks.harness import DEVICE, SHAPES, best_time, show
from recmodels.cluster.fuzzy import fuzzy_cmeans

CLUSTERS, ITERATIONS = 10, 50


def main() -> None:
    torch.manual_seed(0)
    points = torch.rand(SHAPES["ml-1m"][:2])
    columns, on_device = points.double().numpy().T, points.to(DEVICE)
    peer = best_time(lambda: skfuzzy.cmeans(columns, CLUSTERS, 2, error=0, maxiter=ITERATIONS, seed=0), 2)
    ours = best_time(
        lambda: fuzzy_cmeans(
            on_device, CLUSTERS, fuzzifier=2, start="random", iterations=ITERATIONS, tolerance=0
        )
    )
    show("Fuzzy c-means", [{"scikit-fuzzy s": peer, "recmodels s": ours, "speed-up": peer / ours}])


if __name__ == "__main__":
    main()
