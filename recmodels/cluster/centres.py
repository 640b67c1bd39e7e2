"""What the clustering algorithms have in common: input checks, distances and first centres."""

import math
from typing import Literal

import torch
from torch import Tensor

from recmodels.errors import require
from recmodels.ops import random

Start = Literal["k-means++", "random"]

# This floor keeps the draw of k-means++ defined once every point lies on a centre.
_MIN_DRAW_WEIGHT = 1e-300


def squared_norms(points: Tensor) -> Tensor:
    return torch.linalg.vector_norm(points, dim=-1).square()


def squared_distances(points: Tensor, centres: Tensor, point_norms: Tensor | None = None) -> Tensor:
    """Return the squared distances, (..., n), from the (..., width) `centres` to the (n, width) `points`.

    They come from one matrix product, which loses digits far from the origin, so subtract the points' mean
    from both arguments first. Pass `squared_norms(points)` as `point_norms` to save computing it again.
    """
    if point_norms is None:
        point_norms = squared_norms(points)
    distances = (-2 * centres) @ points.T
    distances.add_(point_norms).add_(squared_norms(centres)[..., None])
    return distances.clamp_(min=0)


def require_cluster_count(
    clusters: int, count: int, things: str = "points", setting: str = "clusters"
) -> None:
    """Raise a `UserError` that names `setting`, unless `count` of the `things` can form so many clusters."""
    require(
        1 <= clusters <= count,
        f"Cannot make {clusters} clusters of {count} {things}. Set {setting} from 1 to {count}.",
    )


def check_and_centre(points: Tensor, n_clusters: int) -> tuple[Tensor, Tensor]:
    """Check that the (n, width) `points` can be clustered. Return them minus their mean, and that mean."""
    require(points.ndim == 2, f"Points must be a matrix with a row each, not of shape {tuple(points.shape)}.")
    require_cluster_count(n_clusters, len(points))
    if not points.is_floating_point():
        points = points.float()
    mean = points.mean(0)
    require(mean.isfinite().all(), "Points must be finite.")
    return points - mean, mean


def starting_centres(
    points: Tensor, n_clusters: int, start: Start | Tensor, origin: Tensor | float = 0
) -> Tensor:
    """Return the first centres, (n_clusters, width).

    `start` either names a way to choose them among `points`, or gives them. `origin` is what was subtracted
    from the points, and it is subtracted from given centres too.
    """
    if isinstance(start, Tensor):
        shape = (n_clusters, points.shape[1])
        require(start.shape == shape, f"start must have shape {shape}, not {tuple(start.shape)}.")
        return start.to(points) - origin
    if start == "random":
        chosen = random.permutation(len(points), points.device)[:n_clusters]
        return points[chosen]
    return _kmeans_plus_plus(points, n_clusters)


def _kmeans_plus_plus(points: Tensor, n_clusters: int) -> Tensor:
    """Choose centres by greedy k-means++ (Arthur and Vassilvitskii 2007).

    For each further centre, a few points are drawn in proportion to their squared distance from the nearest
    centre so far. The one that lowers the sum of those distances most is kept.
    """
    n_trials = 2 + int(math.log(n_clusters))  # scikit-learn uses the same number.
    generator = random.generator(points.device)
    point_norms = squared_norms(points)
    chosen = [random.integers(len(points), 1, points.device)]
    to_nearest = squared_distances(points, points[chosen[0]], point_norms)[0]
    for _ in range(1, n_clusters):
        weights = to_nearest.double() + _MIN_DRAW_WEIGHT
        trials = torch.multinomial(weights, n_trials, replacement=True, generator=generator)
        to_nearest_by_trial = squared_distances(points, points[trials], point_norms).minimum(to_nearest)
        best = to_nearest_by_trial.sum(1).argmin(0, keepdim=True)
        chosen.append(trials[best])
        to_nearest = to_nearest_by_trial[best][0]
    return points[torch.cat(chosen)]
