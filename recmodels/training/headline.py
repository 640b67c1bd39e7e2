"""Chooses the few metrics that the terminal and TensorBoard lead with, and the best baseline for each."""

from collections.abc import Mapping

# Each baseline's name in a metric's key, as in `test/bias/rmse`, and the name under which it is shown.
# "history" recommends the items that the user already has.
BASELINES = {"bias": "biases", "popular": "popular", "trending": "trending", "history": "own history"}
ERROR_METRICS = ("rmse", "mae")  # For these lower is better, and for the metrics of lists higher is.


def headline_metrics(metrics: Mapping[str, float], k: int, prefix: str = "test") -> list[str]:
    """Return the names, such as `rmse`, of the headline metrics that a run has under `prefix`."""
    names = [*ERROR_METRICS, f"ndcg@{k}", f"recall@{k}", f"hit_rate@{k}"]
    return [name for name in names if f"{prefix}/{name}" in metrics]


def best_baseline(metrics: Mapping[str, float], name: str, prefix: str = "test") -> str | None:
    """Return the baseline that does best by the metric `name`, or None if no baseline has that metric."""
    values = {
        baseline: metrics[f"{prefix}/{baseline}/{name}"]
        for baseline in BASELINES
        if f"{prefix}/{baseline}/{name}" in metrics
    }
    best = min if name in ERROR_METRICS else max
    return best(values, key=values.__getitem__, default=None)


def headline_scalars(metrics: Mapping[str, float], k: int, objective: str) -> dict[str, float]:
    """Return the results that TensorBoard always gets as scalars, by tag.

    `objective` is the key of the metric that settings are tuned by. `test/repeats/` covers the test rows
    whose item the user already had, and `test/new/` covers the others.

    The best baseline's tag is the same whichever baseline that is, so that several runs appear in one plot.
    """
    keys = [objective, "fit_seconds", f"test/repeats/ndcg@{k}", f"test/new/ndcg@{k}"]
    scalars = {key: metrics[key] for key in keys if key in metrics}
    for name in headline_metrics(metrics, k):
        scalars[f"test/{name}"] = metrics[f"test/{name}"]
        baseline = best_baseline(metrics, name)
        if baseline:
            scalars[f"test/best_baseline/{name}"] = metrics[f"test/{baseline}/{name}"]
    return scalars
