"""Whether a model is any better than the baselines that were tested beside it."""

from collections.abc import Iterator, Mapping

_LIST_BASELINES = {
    "popular": "the most popular items",
    "trending": "the trending items",
    "history": "each user's own history",
}


def losses_to_baselines(name: str, metrics: Mapping[str, float], k: int) -> Iterator[str]:
    """A sentence if the model called `name` loses on its lists of length `k`, and one if on its errors."""
    verdict = f"{name} loses to a baseline: its"
    metric = f"ndcg@{k}"
    scores = {words: metrics.get(f"test/{key}/{metric}", 0.0) for key, words in _LIST_BASELINES.items()}
    best = max(scores, key=scores.__getitem__)
    if (own := metrics.get(f"test/{metric}")) is not None and round(own, 4) < round(scores[best], 4):
        yield f"{verdict} {metric} is {own:.4f}, and listing {best} gives {scores[best]:.4f}."
    own, bias = metrics.get("test/rmse"), metrics.get("test/bias/rmse")
    if own is not None and bias is not None and round(own, 4) > round(bias, 4):
        yield f"{verdict} rmse is {own:.4f}, and biases alone give {bias:.4f}."
