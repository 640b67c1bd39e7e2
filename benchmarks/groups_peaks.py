"""Density peaks: accuracy on labelled shapes, time beside pydpc, and memory for many users.

python -m benchmarks groups-peaks [USERS]
"""

import sys

import numpy as np
import torch
from pydpc import Cluster
from sklearn.metrics import adjusted_rand_score

from benchmarks.harness import DEVICE, best_time, in_fresh_process, peak_gb, real_data, show, timed
from recmodels.cluster.density_peaks import density_peaks
from recmodels.cluster.overlap import overlap


def blobs(n: int, width: int, count: int) -> torch.Tensor:
    torch.manual_seed(0)
    return (4 * torch.randn(count, width))[torch.arange(n) % count] + torch.randn(n, width)


def on_shapes(name: str) -> dict[str, object]:
    points = torch.tensor(
        np.loadtxt(real_data() / "shapes" / f"{name}.data"), dtype=torch.float32, device=DEVICE
    )
    truth = np.loadtxt(real_data() / "shapes" / f"{name}.labels0")
    return {
        "set": name,
        "clusters": len(set(truth)),
        "ARI, count given": adjusted_rand_score(truth, density_peaks(points, len(set(truth))).labels.cpu()),
        "count found": len(density_peaks(points).centres),
    }


def beside_pydpc(width: int) -> dict[str, float]:
    points = blobs(5_000, width, 10)
    array, points = points.double().numpy(), points.to(DEVICE)
    ours = best_time(lambda: density_peaks(points, 10))
    theirs = best_time(lambda: Cluster(array, autoplot=False))
    return {"width": width, "recmodels s": ours, "pydpc s": theirs, "times as fast": theirs / ours}


def at_scale(users: int) -> dict[str, float]:
    tastes = blobs(users, 12, 50).to(DEVICE)
    density_peaks(tastes[:100], 2, metric="cosine")  # compiles the kernels, on a GPU
    peaks, peak_seconds = timed(lambda: density_peaks(tastes, 50, metric="cosine", reach=0.73))
    _, overlap_seconds = timed(lambda: overlap(tastes, peaks.labels, peaks.graph.cutoff))
    return {"users": users, "peaks s": peak_seconds, "overlap s": overlap_seconds, "peak GB": peak_gb()}


if __name__ == "__main__":
    show("Labelled shapes", [on_shapes(name) for name in ("aggregation", "spiral", "r15", "d31", "flame")])
    show("5,000 generated points", [beside_pydpc(width) for width in (2, 12)])
    show("Generated tastes", [in_fresh_process(at_scale, int(sys.argv[1]) if sys.argv[1:] else 100_000)])
