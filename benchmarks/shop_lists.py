"""A shop's lists with default settings: next items, titles, repeats, kinds of event and a large catalogue."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import recmodels
from benchmarks import shop_data
from benchmarks.datasets import real_data
from benchmarks.harness import DEVICE, best_time, cpu_timed, in_fresh_process, peak_gb, run_tables, show
from recmodels.data.interactions import Interactions
from recmodels.data.preparation import folds
from recmodels.data.splits import Split
from recmodels.evaluation.report import Evaluation, report
from recmodels.models.registry import recipe
from recmodels.serving.recommender import Recommender
from recmodels.training.fitting import fit_to_serve
from recmodels.training.loop import Loop

Figures = dict[str, Any]


def _fit_with_cost(fit: Callable[[], Recommender]) -> tuple[Recommender, Figures]:
    model, seconds = cpu_timed(fit)
    return model, {"fit CPU s": seconds, "peak GB": peak_gb()}


def _beside_own_history(
    data: Interactions, test: pd.DataFrame, metric: str, repeats: bool = False
) -> Figures:
    """Return the hybrid's metric, and that of the baseline which lists each user's own items."""
    fold = next(folds(data, test=recmodels.read(test), repeats=repeats, every_kind=True))
    model, cost = _fit_with_cost(partial(fit_to_serve, recipe("hybrid"), fold, Loop(), DEVICE, "auto"))
    found = recmodels.evaluate(model, test)
    return {metric: found[f"test/{metric}"], "own history": found[f"test/history/{metric}"], **cost}


def last_row(
    rows: pd.DataFrame, name: str = "hybrid", titles: pd.DataFrame | None = None, **settings: Any
) -> Figures:
    """Test as `recmodels train split=last data.ordered=true` does, with equal times in a random order."""
    data = recmodels.read(pd.concat(shop_data.last_rows(rows)), items=titles, ordered=True)
    fold = next(folds(data, Split(kind="last"), every_kind=True))
    model, cost = _fit_with_cost(
        partial(fit_to_serve, recipe(name, **settings), fold, Loop(), DEVICE, "auto")
    )
    return {"ndcg@10": report(model, fold.test, Evaluation(), baselines=False).metrics["ndcg@10"], **cost}


def next_in_session(name: str = "hybrid", **settings: Any) -> Figures:
    fit = partial(recmodels.fit, name, shop_data.diginetica(), repeats=True, **settings)
    model, cost = _fit_with_cost(fit)
    return shop_data.on_diginetica(model) | cost


def _new_items() -> Figures:
    """A tenth of Beauty's items have titles and no rows, and are ranked among themselves."""
    rows = shop_data.beauty()
    is_new = rows.item % 10 == 3
    train = recmodels.read(rows[~is_new], items=shop_data.beauty_titles())
    model, cost = _fit_with_cost(partial(recmodels.fit, "hybrid", train))
    lists = model.recommend(rows[is_new].user.unique(), new_items=True)
    return {"ndcg@10": shop_data.ndcg(lists, rows[is_new]), **cost}


def _online_retail() -> Figures:
    train, test = shop_data.online_retail()
    return _beside_own_history(recmodels.read(train), test, "ndcg@10", repeats=True)


def _taobao() -> Figures:
    data = recmodels.read(real_data() / "taobao/train.csv.gz", target=["buy"])
    return _beside_own_history(data, pd.read_csv(real_data() / "taobao/test.csv"), "hit_rate@10")


def _large_catalogue() -> Figures:
    model, cost = _fit_with_cost(partial(recmodels.fit, "hybrid", recmodels.read(shop_data.long_tail())))
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        n_bytes = sum(path.stat().st_size for path in Path(folder).iterdir())
    return {
        "items": len(model.catalogue.items),
        "model MB": n_bytes / 2**20,
        "a list, ms": 1000 * best_time(lambda: model.recommend([1]), 20),
        **cost,
    }


def beauty() -> None:
    rows = shop_data.beauty()
    show("Beauty", [in_fresh_process(last_row, rows)])
    show("Beauty, with titles", [in_fresh_process(last_row, rows, "hybrid", shop_data.beauty_titles())])


def new_items() -> None:
    show("Beauty's items that have no rows", [in_fresh_process(_new_items)])


def online_retail() -> None:
    show("Online Retail, with repeats", [in_fresh_process(_online_retail)])


def taobao() -> None:
    show("Taobao", [in_fresh_process(_taobao)])


def diginetica() -> None:
    show("Diginetica", [in_fresh_process(next_in_session)])


def large_catalogue() -> None:
    show("A generated catalogue with a long tail", [in_fresh_process(_large_catalogue)])


if __name__ == "__main__":
    run_tables(__doc__, beauty, new_items, online_retail, taobao, diginetica, large_catalogue)
