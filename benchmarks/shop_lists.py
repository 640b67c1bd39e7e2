"""A shop's lists with default settings: next items, titles, repeats, kinds of event and a large catalogue."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import recmodels
from benchmarks import shop_data
from benchmarks.harness import best_time, in_fresh_process, peak_gb, real_data, show
from recmodels.data.interactions import Interactions
from recmodels.data.preparation import folds
from recmodels.data.splits import Split
from recmodels.evaluation.report import Evaluation, report
from recmodels.models.registry import recipe
from recmodels.ops.devices import choose_device
from recmodels.serving.recommender import Recommender
from recmodels.training.fitting import fit_to_serve
from recmodels.training.loop import Loop

Figures = dict[str, Any]


def with_cost(fit: Callable[[], Recommender]) -> tuple[Recommender, Figures]:
    start = time.process_time()
    model = fit()
    return model, {"fit CPU s": time.process_time() - start, "peak GB": peak_gb()}


def tested(data: Interactions, test: pd.DataFrame, metric: str, repeats: bool = False) -> Figures:
    fold = next(folds(data, test=recmodels.read(test), repeats=repeats, every_kind=True))
    model, cost = with_cost(
        lambda: fit_to_serve(recipe("hybrid"), fold, Loop(), choose_device("auto"), "auto")
    )
    found = recmodels.evaluate(model, test)
    return {metric: found[f"test/{metric}"], "own history": found[f"test/history/{metric}"], **cost}


def last_row(
    rows: pd.DataFrame, name: str = "hybrid", titles: pd.DataFrame | None = None, **settings: Any
) -> Figures:
    """What `recmodels train split=last data.ordered=true` tests, on the rows in a random order."""
    data = recmodels.read(pd.concat(shop_data.last_rows(rows)), items=titles, ordered=True)
    fold = next(folds(data, Split(kind="last"), every_kind=True))
    plan = recipe(name, **settings)
    model, cost = with_cost(lambda: fit_to_serve(plan, fold, Loop(), choose_device("auto"), "auto"))
    return {"ndcg@10": report(model, fold.test, Evaluation(), yardsticks=False).metrics["ndcg@10"], **cost}


def beauty(with_titles: bool) -> Figures:
    return last_row(shop_data.beauty(), titles=shop_data.beauty_titles() if with_titles else None)


def new_items() -> Figures:
    """A tenth of Beauty's items have titles and no rows, and are ranked among themselves."""
    rows = shop_data.beauty()
    train, test = rows[rows.item % 10 != 3], rows[rows.item % 10 == 3]
    model, cost = with_cost(
        partial(recmodels.fit, "hybrid", recmodels.read(train, items=shop_data.beauty_titles()))
    )
    return {"ndcg@10": shop_data.ndcg(model.recommend(test.user.unique(), new_items=True), test), **cost}


def online_retail() -> Figures:
    train, test = shop_data.online_retail()
    return tested(recmodels.read(train), test, "ndcg@10", repeats=True)


def taobao() -> Figures:
    data = recmodels.read(real_data() / "taobao/train.csv.gz", target=["buy"])
    return tested(data, pd.read_csv(real_data() / "taobao/test.csv"), "hit_rate@10")


def diginetica(name: str = "hybrid", **settings: Any) -> Figures:
    model, cost = with_cost(partial(recmodels.fit, name, shop_data.diginetica(), repeats=True, **settings))
    return shop_data.on_diginetica(model) | cost


def large_catalogue() -> Figures:
    model, cost = with_cost(partial(recmodels.fit, "hybrid", recmodels.read(shop_data.long_tail())))
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    one_list = best_time(lambda: model.recommend([1]), 20)
    return {
        "items": len(model.catalogue.items),
        "model MB": size / 2**20,
        "a list, ms": 1000 * one_list,
        **cost,
    }


WORK: dict[str, Callable[[], Figures]] = {
    "beauty": partial(beauty, False),
    "beauty-titles": partial(beauty, True),
    "new-items": new_items,
    "online-retail": online_retail,
    "taobao": taobao,
    "diginetica": diginetica,
    "large-catalogue": large_catalogue,
}


def main() -> None:
    """Arguments may name some of the work."""
    for name in [name for name in sys.argv[1:] if name in WORK] or WORK:
        show(name, [in_fresh_process(WORK[name])])


if __name__ == "__main__":
    main()
