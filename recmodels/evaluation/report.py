"""All the metrics of a model on a test table, beside those of the yardsticks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.arguments import checked
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read
from recmodels.data.preparation import indexed_as, unseen_part
from recmodels.evaluation.ranking import RANKING_METRICS
from recmodels.ops.precision import full_precision
from recmodels.ops.top_k import NONE
from recmodels.serving.ranking import Ranker
from recmodels.serving.recommender import Recommender
from recmodels.serving.requests import by_novelty
from recmodels.serving.scorer import RankBy, Scorer
from recmodels.settings import Settings, setting

Z_90 = 1.6448536  # 90 % of a normal distribution lies within this many standard deviations


class Evaluation(Settings):
    k: int = setting(10, "Length of the lists that are scored.", ge=1)
    relevant_from: float | None = setting(
        None, "The lowest test rating that counts as relevant; null is the median training rating."
    )


@checked
@torch.no_grad()
@full_precision()
def evaluate(recommender: Recommender, test: Source | Interactions, **settings: Any) -> dict[str, float]:
    """Flat metrics such as `test/rmse` and `test/ndcg@10`. Unknown ids count, with their fallbacks.

    Rows that the model has learned from are left out, and counted in `test/overlap_rows`.
    """
    options, catalogue, scorer = Evaluation(**settings), recommender.catalogue, recommender.scorer
    data, overlap_rows = unseen_part(test if isinstance(test, Interactions) else read(test), catalogue)
    rows = indexed_as(data, catalogue.users, catalogue.items).to(scorer.device)
    owners = data.rows.users.to(scorer.device)  # unlike `rows.users`, these tell unknown users apart

    metrics = (
        error_metrics(recommender, rows) if scorer.model.scores_ratings and rows.ratings is not None else {}
    )
    metrics["fallback_share"] = (~scorer.is_modelled(rows.users, rows.items)).double().mean()
    if rows.ratings is not None:
        scale, threshold = catalogue.scale, options.relevant_from
        relevant = rows.ratings >= (scale.median if threshold is None else threshold)
        if threshold is None and scale.high > 0:  # where most labels are 0, so is the median
            relevant &= rows.ratings > 0
        rows, owners = rows[relevant], owners[relevant]
    if len(rows):
        orders: dict[str, tuple[Scorer, RankBy]] = {"": (scorer, "relevance")}
        if scorer.model.scores_ratings:
            orders["by_rating/"] = scorer, "rating"
        for name, yardstick in ("popular", scorer.popular), ("trending", scorer.trending):
            if yardstick:
                orders[f"{name}/"] = Scorer(scorer.scale, yardstick, scorer.popular), "relevance"
        for prefix, (ranked_by, rank_by) in orders.items():
            ranker = Ranker(ranked_by, options.k, rank_by, [catalogue.seen], by_novelty(catalogue))
            metrics |= {
                f"{prefix}{name}@{options.k}": value
                for name, value in _list_metrics(
                    ranker, rows, owners, len(catalogue.items) - len(catalogue.new_items)
                ).items()
            }
    return {
        f"test/{name}": float(value) for name, value in (metrics | {"overlap_rows": overlap_rows}).items()
    }


@torch.no_grad()
def error_metrics(recommender: Recommender, rows: Rows) -> dict[str, Tensor]:
    scorer = recommender.scorer
    metrics: dict[str, Tensor] = {}
    assert rows.ratings is not None
    predictions = {
        "": scorer.score_pairs(rows.users, rows.items, rows.times),
        "bias/": scorer.fallback_pairs(rows.users, rows.items),
    }
    errors = {
        prefix: (recommender.in_user_units(scores).double() - rows.ratings).abs()
        for prefix, scores in predictions.items()
    }
    for prefix, error in errors.items():
        metrics |= {f"{prefix}rmse": error.square().mean().sqrt(), f"{prefix}mae": error.mean()}
    deviation = scorer.deviation(rows.users, rows.items, rows.times)
    if deviation is not None:
        metrics["within_90_interval"] = (
            (errors[""] <= Z_90 * recommender.catalogue.scale.std * deviation).double().mean()
        )
    return metrics


def _list_metrics(ranker: Ranker, relevant: Rows, owners: Tensor, n_listable: int) -> dict[str, Tensor]:
    """Means over the users who have a relevant row, with the full catalogue ranked for each."""
    n_items = ranker.scorer.n_items
    _, places, n_relevant = owners.unique(return_inverse=True, return_counts=True)
    lists = ranker.for_users(torch.empty_like(n_relevant).scatter_(0, places, relevant.users)).items
    wanted = (places * n_items + relevant.items)[relevant.items != UNKNOWN]
    offered = torch.arange(len(lists), device=lists.device)[:, None] * n_items + lists
    length = min(ranker.k, max(n_items, int(n_relevant.max())))  # later places can only be misses
    hits = pad(torch.isin(offered, wanted) & (lists != NONE), (0, length - lists.shape[1]))
    metrics = {name: metric(hits, n_relevant).mean() for name, metric in RANKING_METRICS.items()}
    metrics["precision"] *= length / ranker.k
    return metrics | {"coverage": torch.tensor(len(lists[lists != NONE].unique()) / n_listable)}
