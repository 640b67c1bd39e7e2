"""All the metrics of a model on a test table, beside those of the yardsticks."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import pad

from recmodels.arguments import checked
from recmodels.data.catalogue import indexed_as, unseen_part
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows, Scale
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read
from recmodels.errors import require
from recmodels.evaluation.own_history import OwnHistory
from recmodels.evaluation.pooling import metric_names, pooled
from recmodels.evaluation.ranking import RANKING_METRICS
from recmodels.evaluation.variety import coverage, diversity, novelty
from recmodels.ops.precision import full_precision
from recmodels.ops.top_k import NONE
from recmodels.ranking.chain import Chain
from recmodels.ranking.rules import Rules
from recmodels.serving.recommender import Recommender
from recmodels.serving.requests import by_novelty
from recmodels.serving.scorer import Scorer
from recmodels.settings import Settings, setting

Z_90 = 1.6448536  # 90 % of a normal distribution lies within this many standard deviations


class Evaluation(Settings):
    k: PositiveInt | list[PositiveInt] = setting(10, "Length of the lists that are scored, or several.")
    relevant_from: float | None = setting(
        None, "The lowest test rating that counts as relevant; null is the median training rating."
    )

    @property
    def lengths(self) -> list[int]:
        require(self.k, "k needs at least one length.")
        return [self.k] if isinstance(self.k, int) else list(dict.fromkeys(self.k))


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]
    users: (
        pd.DataFrame
    )  # a row for each test user. `attrs["test_rows"]` tells one set of test rows from another

    def prefixed(self, prefix: str) -> dict[str, float]:
        return {f"{prefix}/{name}": value for name, value in self.metrics.items()}


@checked
def evaluate(
    recommender: Recommender, test: Source | Interactions, *, per_user: bool = False, **settings: Any
) -> Any:
    """Flat metrics such as `test/rmse` and `test/ndcg@10`; or with `per_user`, a row for each user.

    Unknown ids count, with their fallbacks. Rows that the model has learned from are left out, and counted in
    `test/overlap_rows`. For a model of `repeats`, `test/repeats/` and `test/new/` have the metrics of lists
    that keep to the items that a user has, and to the others.

    The settings are `k`, which may be a list, and `relevant_from`.
    """
    if isinstance(settings.get("k"), tuple | range | np.ndarray):
        settings["k"] = np.asarray(settings["k"]).tolist()
    options, kinds = Evaluation(**settings), recommender.catalogue.log.kinds
    table = test if isinstance(test, Interactions) else read(test, target=kinds)
    unseen, overlap_rows = unseen_part(table, recommender.catalogue)
    found = report(recommender, unseen, options, overlap_rows=overlap_rows)
    return found.users if per_user else found.prefixed("test")


@torch.no_grad()
@full_precision()
def report(
    recommender: Recommender,
    data: Interactions,
    options: Evaluation,
    yardsticks: bool = True,
    overlap_rows: int = 0,
) -> Report:
    """`data` and `overlap_rows` are from `unseen_part`, as a fold's are."""
    catalogue, scorer = recommender.catalogue, recommender.scorer
    rows = indexed_as(data, catalogue.users, catalogue.items).to(scorer.device)
    # Unlike `rows.users`, owners tell unknown users apart.
    names, owners, counts = data.rows.users.to(scorer.device).unique_consecutive(
        return_inverse=True, return_counts=True
    )
    users = torch.empty_like(counts).scatter_(0, owners, rows.users)
    is_known = scorer.is_trained(users) & (catalogue.event_counts[0][users] > 0)
    each: dict[str, Tensor] = {"known": is_known, "rows": counts}

    metrics: dict[str, Any] = {}
    if scorer.model.scores_ratings and rows.ratings is not None:
        errors = _errors(recommender, rows)
        metrics = _summarized(recommender, rows, errors)
        squares, sizes = (
            torch.zeros_like(counts).double().index_add_(0, owners, part)
            for part in (errors[""] ** 2, errors[""])
        )
        each |= {"rmse": (squares / counts).sqrt(), "mae": sizes / counts}
    metrics["fallback_share"] = (~scorer.is_modelled(rows.users, rows.items)).double().mean()

    relevant = _is_relevant(rows, catalogue.scale, options.relevant_from)
    rules = Rules([] if catalogue.repeats else [catalogue.seen], by_novelty(catalogue))
    lists = _ListTest(recommender, users, owners[relevant], rows.items[relevant], options.lengths)
    if relevant.any():
        found, of_users = lists.metrics(scorer.chain(), rules)
        metrics |= found
        each |= of_users
        if yardsticks and scorer.model.scores_ratings:
            by_rating = found if scorer.exposure is None else lists.metrics(scorer.chain("rating"), rules)[0]
            metrics |= _prefixed("by_rating/", by_rating)
        for prefix, chain in _baselines(recommender).items() if yardsticks else ():
            metrics |= _prefixed(prefix, lists.metrics(chain, rules)[0])
    if catalogue.repeats and yardsticks:
        is_repeat = catalogue.seen.has(rows.users, rows.items)
        metrics["repeat_share"] = is_repeat.double().mean()
        for prefix, is_part in ("repeats/", relevant & is_repeat), ("new/", relevant & ~is_repeat):
            if is_part.any():
                own = replace(rules, seen=[catalogue.seen], keeps_seen=prefix == "repeats/")
                part = replace(lists, owners=owners[is_part], items=rows.items[is_part])
                metrics |= _prefixed(prefix, part.metrics(scorer.chain(), own)[0])

    table = pd.DataFrame(
        {"user": data.users.take(names)} | {name: values.cpu().numpy() for name, values in each.items()}
    )
    table.attrs["test_rows"] = _digest(data, relevant.cpu())
    for name, part in ("known_users", table[table["known"]]), ("new_users", table[~table["known"]]):
        measured = metric_names(part.dropna(axis="columns", how="all"))
        metrics |= {f"{name}/{metric}": pooled(part, metric) for metric in measured}
        metrics |= {f"{name}/users": len(part), f"{name}/rows": part["rows"].sum()}
    metrics |= {"users": len(table), "rows": len(rows), "overlap_rows": overlap_rows}
    return Report({name: float(value) for name, value in metrics.items()}, table)


def _is_relevant(rows: Rows, scale: Scale, threshold: float | None) -> Tensor:
    if rows.ratings is None:
        return torch.ones_like(rows.users, dtype=torch.bool)
    return scale.is_relevant(rows.ratings) if threshold is None else rows.ratings >= threshold


def _prefixed(prefix: str, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: value for name, value in metrics.items()}


def _baselines(recommender: Recommender) -> dict[str, Chain]:
    """Other orders to compare the model's with, by the prefix of their metrics."""
    scorer, catalogue = recommender.scorer, recommender.catalogue
    chains = {}
    for name, part in scorer.parts().items():
        if name in ("popular", "trending"):
            chains[f"{name}/"] = Scorer(scorer.scale, part, scorer.popular).chain()
    if catalogue.repeats or catalogue.log.kinds.others:
        chains["history/"] = OwnHistory.of(catalogue, scorer.popular.share).chain()
    return chains


@dataclass(frozen=True)
class _ListTest:
    recommender: Recommender
    users: Tensor  # each test user's index, or `UNKNOWN`
    owners: Tensor  # for each relevant row, its user's index in `users`; ascending
    items: Tensor
    lengths: list[int]

    def metrics(self, chain: Chain, rules: Rules) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Of all the lists; and of each user's, with NaN for one who has no relevant row."""
        scorer, catalogue = self.recommender.scorer, self.recommender.catalogue
        listed, places, n_relevant = self.owners.unique_consecutive(return_inverse=True, return_counts=True)
        wanted = (places * scorer.n_items + self.items)[self.items != UNKNOWN]
        longest = chain.lists(scorer.query(self.users[listed]), rules, max(self.lengths)).items
        counts, n_users = catalogue.item_counts, int(catalogue.seen.degrees().count_nonzero())
        overall, each = {}, {}
        for k in self.lengths:
            lists = longest[:, :k]
            for name, values in _list_metrics(lists, k, scorer.n_items, wanted, n_relevant).items():
                overall[f"{name}@{k}"] = values.mean()
                each[f"{name}@{k}"] = values.new_full(self.users.shape, torch.nan).index_copy_(
                    0, listed, values
                )
            overall[f"coverage@{k}"] = coverage(lists, catalogue.event_counts[1])
            overall[f"novelty@{k}"] = novelty(lists, counts, n_users)
            overall[f"diversity@{k}"] = diversity(lists, counts, catalogue.seen)
        return overall, each


def _digest(test: Interactions, relevant: Tensor) -> str:
    """Of who and what is tested, in any order."""
    rows = test.rows
    users, items = (
        pd.util.hash_array(ids.texts.to_numpy())[own]
        for ids, own in ((test.users, rows.users.numpy()), (test.items, rows.items.numpy()))
    )
    columns = {
        "user": users,
        "item": items,
        "relevant": relevant.numpy(),
        "rating": 0 if rows.ratings is None else rows.ratings.numpy(),
    }
    return (
        f"{pd.util.hash_pandas_object(pd.DataFrame(columns, copy=False), index=False).to_numpy().sum():016x}"
    )


@torch.no_grad()
def error_metrics(recommender: Recommender, rows: Rows) -> dict[str, Tensor]:
    return _summarized(recommender, rows, _errors(recommender, rows))


def _errors(recommender: Recommender, rows: Rows) -> dict[str, Tensor]:
    """Each row's absolute error, under the model and under the biases."""
    scorer = recommender.scorer
    assert rows.ratings is not None
    predictions = {
        "": scorer.score_pairs(rows.users, rows.items, rows.times),
        "bias/": scorer.fallback_pairs(rows.users, rows.items),
    }
    return {
        prefix: (recommender.in_user_units(scores).double() - rows.ratings).abs()
        for prefix, scores in predictions.items()
    }


def _summarized(recommender: Recommender, rows: Rows, errors: dict[str, Tensor]) -> dict[str, Tensor]:
    metrics: dict[str, Tensor] = {}
    for prefix, error in errors.items():
        metrics |= {f"{prefix}rmse": error.square().mean().sqrt(), f"{prefix}mae": error.mean()}
    if (deviation := recommender.scorer.deviation(rows.users, rows.items, rows.times)) is not None:
        metrics["within_90_interval"] = (
            (errors[""] <= Z_90 * recommender.catalogue.scale.std * deviation).double().mean()
        )
    return metrics


def _list_metrics(
    lists: Tensor, k: int, n_items: int, wanted: Tensor, n_relevant: Tensor
) -> dict[str, Tensor]:
    """For each list. `wanted` has list * n_items + item for each relevant item."""
    offered = torch.arange(len(lists), device=lists.device)[:, None] * n_items + lists
    length = min(k, max(n_items, int(n_relevant.max())))  # later places can only be misses
    hits = pad(torch.isin(offered, wanted) & (lists != NONE), (0, length - lists.shape[1]))
    metrics = {name: metric(hits, n_relevant) for name, metric in RANKING_METRICS.items()}
    return metrics | {"precision": metrics["precision"] * (length / k)}
