"""Computes all the metrics of a model on a test table, together with those of the baselines.

A recommender's `catalogue` is what it knows about its data: `seen` holds the training pairs, and `repeats`
says whether those may be recommended again. Its `scorer` holds the model and the baselines, and a `Chain` is
a pipeline that makes top-k lists. The fallback scores the pairs whose user or item the model does not know:
by a baseline of user and item biases for ratings, and otherwise as for a new user.

The catalogue's `log.kinds` are the kinds of event, such as view and buy: some are to be predicted, and the
`others` are only learned from. Its `event_counts` count events of every kind, by user and by item, whereas
`item_counts` count each item's users in `seen`.
"""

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
from recmodels.serving.requests import new_item_filters
from recmodels.serving.scorer import Scorer
from recmodels.settings import Settings, setting

Z_90 = 1.6448536  # 90 % of a normal distribution lies within this many standard deviations of its mean.


class Evaluation(Settings):
    """The settings of an evaluation."""

    k: PositiveInt | list[PositiveInt] = setting(10, "Length of the lists that are scored, or several.")
    relevant_from: float | None = setting(
        None, "The lowest test rating that counts as relevant; null is the median training rating."
    )

    @property
    def lengths(self) -> list[int]:
        """The distinct values of `k`, in the order in which they were given."""
        require(self.k, "k needs at least one length.")
        return [self.k] if isinstance(self.k, int) else list(dict.fromkeys(self.k))


@dataclass(frozen=True)
class Report:
    """The result of an evaluation.

    Attributes:
        metrics: The metrics by name, such as `ndcg@10` or `popular/ndcg@10`.
        users: A row of metrics for each test user. Its `attrs["test_rows"]` is a fingerprint of the test
            rows, which tells whether two models were tested on the same ones.
    """

    metrics: dict[str, float]
    users: pd.DataFrame

    def prefixed(self, prefix: str) -> dict[str, float]:
        """Return the metrics under names such as `test/rmse`, where `test` is the `prefix`."""
        return {f"{prefix}/{name}": value for name, value in self.metrics.items()}


@checked
def evaluate(
    recommender: Recommender, test: Source | Interactions, *, per_user: bool = False, **settings: Any
) -> Any:
    """Measure a model's predictions and lists on test rows, beside those of the baselines.

    Unknown users and items count, and are scored by the fallback. Rows that the model has learned from are
    left out, and are counted in `test/overlap_rows`. For a model that was trained with `repeats=True`, the
    metrics under `test/repeats/` are for lists of the items that a user already has, and those under
    `test/new/` for lists of the other items.

    Args:
        recommender: The trained model.
        test: The test rows, as a table, its path, or the result of `recmodels.read`.
        per_user: Return a DataFrame with a row for each test user, instead of the overall metrics.
        **settings: `k` is the length of the lists, which is 10 by default, or a list of several lengths.
            `relevant_from` is the lowest relevant rating, which by default is the median training rating.

    Returns:
        A dict of metrics such as `test/rmse` and `test/ndcg@10`, or a DataFrame if `per_user` is set.

    Example:
        >>> import pandas as pd
        >>> import recmodels
        >>> rows = pd.DataFrame({"user": ["ann", "bob", "bob"], "item": ["tea", "tea", "mug"]})
        >>> model = recmodels.fit("ease", rows)
        >>> test = pd.DataFrame({"user": ["ann"], "item": ["mug"]})
        >>> recmodels.evaluate(model, test, k=1)["test/ndcg@1"]
        1.0
    """
    if isinstance(settings.get("k"), tuple | range | np.ndarray):
        settings["k"] = np.asarray(settings["k"]).tolist()
    options = Evaluation(**settings)
    catalogue = recommender.catalogue
    data = test if isinstance(test, Interactions) else read(test, target=catalogue.log.kinds)
    unseen, overlap_rows = unseen_part(data, catalogue)
    result = report(recommender, unseen, options, overlap_rows=overlap_rows)
    return result.users if per_user else result.prefixed("test")


@torch.no_grad()
@full_precision()
def report(
    recommender: Recommender,
    data: Interactions,
    options: Evaluation,
    baselines: bool = True,
    overlap_rows: int = 0,
) -> Report:
    """Evaluate a model on test rows that have been prepared already.

    Args:
        recommender: The trained model.
        data: The test rows as `unseen_part` returns them: sorted by user, and with none that were learned.
        options: The lengths of the lists, and the threshold of relevance.
        baselines: Whether to measure other lists too: the baselines', those by predicted rating, and those
            of only repeated or only new items.
        overlap_rows: The number of test rows that `unseen_part` left out, which is reported as it is.
    """
    catalogue = recommender.catalogue
    scorer = recommender.scorer
    rows = indexed_as(data, catalogue.users, catalogue.items).to(scorer.device)
    # In `rows`, all unknown users have the same index. So the test users are also numbered from 0 up, and
    # `test_user_of_row` holds those numbers. `users` maps them to the model's indices.
    indices_in_data, test_user_of_row, row_counts = data.rows.users.to(scorer.device).unique_consecutive(
        return_inverse=True, return_counts=True
    )
    users = torch.empty_like(row_counts).scatter_(0, test_user_of_row, rows.users)
    user_event_counts, _ = catalogue.event_counts
    is_known = scorer.is_trained(users) & (user_event_counts[users] > 0)
    per_user: dict[str, Tensor] = {"known": is_known, "rows": row_counts}

    metrics: dict[str, Any] = {}
    if scorer.model.scores_ratings and rows.ratings is not None:
        errors, bias_errors = _absolute_errors(recommender, rows)
        metrics |= _summarize_errors(recommender, rows, errors, bias_errors)
        per_user["rmse"] = _mean_per_user(errors**2, test_user_of_row, row_counts).sqrt()
        per_user["mae"] = _mean_per_user(errors, test_user_of_row, row_counts)
    metrics["fallback_share"] = (~scorer.is_modelled(rows.users, rows.items)).double().mean()

    is_relevant = _is_relevant(rows, catalogue.scale, options.relevant_from)
    # Lists leave out the items that have no training events, and the user's own unless they may repeat.
    rules = Rules([] if catalogue.repeats else [catalogue.seen], new_item_filters(catalogue))

    def list_test(is_wanted: Tensor) -> _ListTest:
        return _ListTest(
            recommender, users, test_user_of_row[is_wanted], rows.items[is_wanted], options.lengths
        )

    if is_relevant.any():
        test = list_test(is_relevant)
        list_metrics, list_metrics_per_user = test.measure(scorer.chain(), rules)
        metrics |= list_metrics
        per_user |= list_metrics_per_user
        if baselines:
            metrics |= _baseline_metrics(test, rules, list_metrics)
    if catalogue.repeats and baselines:
        is_repeat = catalogue.seen.has(rows.users, rows.items)
        metrics["repeat_share"] = is_repeat.double().mean()
        for prefix, keeps_seen in ("repeats/", True), ("new/", False):
            is_in_subset = is_relevant & (is_repeat == keeps_seen)
            if is_in_subset.any():
                subset_rules = replace(rules, seen=[catalogue.seen], keeps_seen=keeps_seen)
                subset_metrics, _ = list_test(is_in_subset).measure(scorer.chain(), subset_rules)
                metrics |= _with_prefix(prefix, subset_metrics)

    columns = {name: values.cpu().numpy() for name, values in per_user.items()}
    table = pd.DataFrame({"user": data.users.take(indices_in_data)} | columns)
    table.attrs["test_rows"] = _fingerprint(data, is_relevant.cpu())
    metrics |= _with_prefix("known_users/", _pooled_metrics(table[table["known"]]))
    metrics |= _with_prefix("new_users/", _pooled_metrics(table[~table["known"]]))
    metrics |= {"users": len(table), "rows": len(rows), "overlap_rows": overlap_rows}
    return Report({name: float(value) for name, value in metrics.items()}, table)


def _is_relevant(rows: Rows, scale: Scale, threshold: float | None) -> Tensor:
    if rows.ratings is None:
        return torch.ones_like(rows.users, dtype=torch.bool)
    return scale.is_relevant(rows.ratings) if threshold is None else rows.ratings >= threshold


def _with_prefix(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in metrics.items()}


def _mean_per_user(values: Tensor, user_of_row: Tensor, row_counts: Tensor) -> Tensor:
    sums = torch.zeros_like(row_counts).double().index_add_(0, user_of_row, values)
    return sums / row_counts


def _pooled_metrics(users: pd.DataFrame) -> dict[str, Any]:
    """Pool some users' rows of metrics, and count those users and their test rows."""
    measured = metric_names(users.dropna(axis="columns", how="all"))
    metrics = {name: pooled(users, name) for name in measured}
    return metrics | {"users": len(users), "rows": users["rows"].sum()}


def _fingerprint(test: Interactions, is_relevant: Tensor) -> str:
    """Hash the ids, ratings and relevance of the test rows. The order of the rows does not matter."""
    rows = test.rows
    user_hashes = pd.util.hash_array(test.users.strings.to_numpy())
    item_hashes = pd.util.hash_array(test.items.strings.to_numpy())
    columns = {
        "user": user_hashes[rows.users.numpy()],
        "item": item_hashes[rows.items.numpy()],
        "relevant": is_relevant.numpy(),
        "rating": 0 if rows.ratings is None else rows.ratings.numpy(),
    }
    row_hashes = pd.util.hash_pandas_object(pd.DataFrame(columns, copy=False), index=False)
    return f"{row_hashes.to_numpy().sum():016x}"


@dataclass(frozen=True)
class _ListTest:
    """The relevant test rows against which lists are measured.

    Attributes:
        recommender: The trained model.
        users: (n_test_users,) each test user's index in the model, or `UNKNOWN`.
        test_user_of_row: (n_rows,) the position in `users` of each row's user, in ascending order.
        items: (n_rows,) each row's item, or `UNKNOWN`.
        lengths: The values of k.
    """

    recommender: Recommender
    users: Tensor
    test_user_of_row: Tensor
    items: Tensor
    lengths: list[int]

    def measure(self, chain: Chain, rules: Rules) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Make a list for each user who has a relevant row, and measure those lists.

        Returns:
            The overall metrics, and the (n_test_users,) metrics per user, with NaN for a user with no list.
        """
        scorer = self.recommender.scorer
        catalogue = self.recommender.catalogue
        users_with_list, list_of_row, n_relevant = self.test_user_of_row.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        relevant_cells = (list_of_row * scorer.n_items + self.items)[self.items != UNKNOWN]
        query = scorer.query(self.users[users_with_list])
        longest_lists = chain.lists(query, rules, max(self.lengths)).items
        _, item_event_counts = catalogue.event_counts
        n_active_users = int(catalogue.seen.degrees().count_nonzero())

        overall = {}
        per_user = {}
        for k in self.lengths:
            lists = longest_lists[:, :k]
            for name, values in _ranking_metrics(
                lists, k, scorer.n_items, relevant_cells, n_relevant
            ).items():
                overall[f"{name}@{k}"] = values.mean()
                column = values.new_full(self.users.shape, torch.nan)
                per_user[f"{name}@{k}"] = column.index_copy_(0, users_with_list, values)
            overall[f"coverage@{k}"] = coverage(lists, item_event_counts)
            overall[f"novelty@{k}"] = novelty(lists, catalogue.item_counts, n_active_users)
            overall[f"diversity@{k}"] = diversity(lists, catalogue.item_counts, catalogue.seen)
        return overall, per_user


def _ranking_metrics(
    lists: Tensor, k: int, n_items: int, relevant_cells: Tensor, n_relevant: Tensor
) -> dict[str, Tensor]:
    """Return each metric's (n_lists,) values. A cell is numbered as list * n_items + item."""
    listed_cells = torch.arange(len(lists), device=lists.device)[:, None] * n_items + lists
    hits = torch.isin(listed_cells, relevant_cells) & (lists != NONE)  # NONE pads a short list.
    # A huge k needs no huge tensor. Ranks beyond this length are all misses, which only precision depends on.
    length = min(k, max(n_items, int(n_relevant.max())))
    hits = pad(hits, (0, length - lists.shape[1]))
    metrics = {name: metric(hits, n_relevant) for name, metric in RANKING_METRICS.items()}
    metrics["precision"] = metrics["precision"] * (length / k)
    return metrics


def _baseline_metrics(test: _ListTest, rules: Rules, model_metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """Measure the other orders with which the model's lists are compared, each under its own prefix."""
    scorer = test.recommender.scorer
    catalogue = test.recommender.catalogue
    metrics: dict[str, Tensor] = {}
    if scorer.model.scores_ratings:
        # An exposure model predicts whether a user will rate an item at all, and orders the lists. Without
        # one, they are by rating already.
        by_rating = model_metrics
        if scorer.exposure is not None:
            by_rating, _ = test.measure(scorer.chain("rating"), rules)
        metrics |= _with_prefix("by_rating/", by_rating)

    chains = {}
    for role, part in scorer.parts().items():
        if role in ("popular", "trending"):
            chains[role] = Scorer(scorer.scale, part, scorer.popular).chain()
    # A user's own history is a baseline if items recur, or if some kinds of event (say, views) are logged but
    # not predicted. `popular.share` holds the items' popularity scores.
    if catalogue.repeats or catalogue.log.kinds.others:
        chains["history"] = OwnHistory.from_catalogue(catalogue, scorer.popular.share).chain()
    for name, chain in chains.items():
        overall, _ = test.measure(chain, rules)
        metrics |= _with_prefix(f"{name}/", overall)
    return metrics


@torch.no_grad()
def error_metrics(recommender: Recommender, rows: Rows) -> dict[str, Tensor]:
    """Return the RMSE and MAE of the model and the bias baseline, on rated `rows` in model indices."""
    errors, bias_errors = _absolute_errors(recommender, rows)
    return _summarize_errors(recommender, rows, errors, bias_errors)


def _absolute_errors(recommender: Recommender, rows: Rows) -> tuple[Tensor, Tensor]:
    """Return the (n_rows,) absolute errors of the model, and of the bias baseline, on the rating scale."""
    scorer = recommender.scorer
    ratings = rows.ratings
    assert ratings is not None

    def errors_of(scores: Tensor) -> Tensor:
        return (recommender.on_rating_scale(scores).double() - ratings).abs()

    model_scores = scorer.score_pairs(rows.users, rows.items, rows.times)
    bias_scores = scorer.fallback_pairs(rows.users, rows.items)
    return errors_of(model_scores), errors_of(bias_scores)


def _summarize_errors(
    recommender: Recommender, rows: Rows, errors: Tensor, bias_errors: Tensor
) -> dict[str, Tensor]:
    metrics = {
        "rmse": errors.square().mean().sqrt(),
        "mae": errors.mean(),
        "bias/rmse": bias_errors.square().mean().sqrt(),
        "bias/mae": bias_errors.mean(),
    }
    # These are the predictions' standard deviations, in units of the ratings' standard deviation.
    deviations = recommender.scorer.deviation(rows.users, rows.items, rows.times)
    if deviations is not None:
        half_widths = Z_90 * recommender.catalogue.scale.std * deviations
        metrics["within_90_interval"] = (errors <= half_widths).double().mean()
    return metrics
