"""What the centre-based methods share: distances to centres, and where the centres start."""

import math
from typing import Literal

import torch
from torch import Tensor

from recmodels.errors import require
from recmodels.ops import random

Start = Literal["k-means++", "random"]


def squared_lengths(points: Tensor) -> Tensor:
    return torch.linalg.vector_norm(points, dim=-1).square()


def squared_distances(points: Tensor, centres: Tensor, lengths: Tensor | None = None) -> Tensor:
    """From each of (..., width) centres to each of (n, width) points, as (..., n), by one product.

    The product loses digits far from the origin, so subtract the points' mean from both first.
    `lengths` saves computing `squared_lengths(points)` again.
    """
    lengths = squared_lengths(points) if lengths is None else lengths
    distances = (-2 * centres) @ points.T
    return distances.add_(lengths).add_(squared_lengths(centres)[..., None]).clamp_(min=0)


def require_cluster_count(
    clusters: int, count: int, things: str = "points", setting: str = "clusters"
) -> None:
    require(
        1 <= clusters <= count,
        f"Cannot make {clusters} clusters of {count} {things}. Set {setting} from 1 to {count}.",
    )


def centred(points: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """Check that `points` can form `clusters`. Return them less their mean, and that mean."""
    require(points.ndim == 2, f"Points must be a matrix with a row each, not of shape {tuple(points.shape)}.")
    require_cluster_count(clusters, len(points))
    points = points if points.is_floating_point() else points.float()
    mean = points.mean(0)
    require(mean.isfinite().all(), "Points must be finite.")
    return points - mean, mean


def starting_centres(
    points: Tensor, clusters: int, start: Start | Tensor, origin: Tensor | float = 0
) -> Tensor:
    """Choose among `points`, or take the given centres, from which `origin` is then subtracted."""
    if isinstance(start, Tensor):
        shape = (clusters, points.shape[1])
        require(start.shape == shape, f"start must have shape {shape}, not {tuple(start.shape)}.")
        return start.to(points) - origin
    if start == "random":
        return points[random.permutation(len(points), points.device)[:clusters]]
    return _spread_centres(points, clusters)


def _spread_centres(points: Tensor, clusters: int) -> Tensor:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007): draw a few by squared distance and keep the best."""
    lengths = squared_lengths(points)
    chosen = [random.integers(len(points), 1, points.device)]
    nearest = squared_distances(points, points[chosen[0]], lengths)[0]
    for _ in range(1, clusters):
        # The floor keeps the draw defined once every point lies on a centre.
        chances, count = nearest.double() + 1e-300, 2 + int(math.log(clusters))
        trials = torch.multinomial(
            chances, count, replacement=True, generator=random.generator(points.device)
        )
        outcomes = squared_distances(points, points[trials], lengths).minimum(nearest)
        best = outcomes.sum(1).argmin(0, keepdim=True)
        chosen.append(trials[best])
        nearest = outcomes[best][0]
    return points[torch.cat(chosen)]
