"""Tells the user when a model is worse than a baseline that was tested beside it."""

from collections.abc import Iterator, Mapping

_LIST_BASELINES = {
    "popular": "the most popular items",
    "trending": "the trending items",
    "history": "each user's own history",
}
_DECIMALS = 4  # A baseline's lead is reported only if it shows in the printed figures.


def losses_to_baselines(name: str, metrics: Mapping[str, float], k: int) -> Iterator[str]:
    """Yield a sentence if a baseline beats the model `name` on nDCG@k, and another if one does on RMSE."""
    opening = f"{name} loses to a baseline: its"
    metric = f"ndcg@{k}"
    ndcg = metrics.get(f"test/{metric}")
    ndcg_by_baseline = {
        description: metrics.get(f"test/{baseline}/{metric}", 0.0)
        for baseline, description in _LIST_BASELINES.items()
    }
    best, best_ndcg = max(ndcg_by_baseline.items(), key=lambda entry: entry[1])
    if ndcg is not None and round(ndcg, _DECIMALS) < round(best_ndcg, _DECIMALS):
        yield f"{opening} {metric} is {ndcg:.4f}, and listing {best} gives {best_ndcg:.4f}."

    rmse = metrics.get("test/rmse")
    bias_rmse = metrics.get("test/bias/rmse")
    if rmse is not None and bias_rmse is not None and round(rmse, _DECIMALS) > round(bias_rmse, _DECIMALS):
        yield f"{opening} rmse is {rmse:.4f}, and biases alone give {bias_rmse:.4f}."
