"""SVD++ on real ratings with default settings, and what times, attributes and trust links add to it."""

from typing import Any

import numpy as np
import pandas as pd

import recmodels
from benchmarks.datasets import Parts, ml100k, ml100k_fold, read_frame, real_data, shuffled
from benchmarks.harness import run_tables, show

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "svdpp": ("svdpp", {}),
    "svdpp times=false": ("svdpp", {"times": False}),
    "svdpp solver=adam": ("svdpp", {"solver": "adam"}),
    "bias": ("bias", {}),
}
_RANDOMLY_SPLIT = ["filmtrust/ratings.txt", "ml-latest-small/ratings.csv", "movietweetings/ratings.dat"]
_NORMAL_90 = 1.645  # standard deviations on each side of the mean that hold 90 % of a normal distribution


def _random_split(file: str) -> Parts:
    return recmodels.split(read_frame(real_data() / file), "random")


def _errors(parts: Parts, label: str = "svdpp", **side_tables: Any) -> dict[str, float]:
    train, test = parts
    name, settings = MODELS[label]
    model = recmodels.fit(name, recmodels.read(train, **side_tables), exposure="none", **settings)
    predicted = model.predict(test)
    errors = predicted["score"].to_numpy() - test["rating"].to_numpy()
    found = {"RMSE": np.mean(errors**2) ** 0.5}
    if "std" in predicted:
        found["within the 90 % interval"] = np.mean(np.abs(errors) <= _NORMAL_90 * predicted["std"])
    return found


def _rmse(parts: Parts, label: str = "svdpp", **side_tables: Any) -> float:
    return _errors(parts, label, **side_tables)["RMSE"]


def _ml100k_attributes() -> dict[str, pd.DataFrame]:
    return {side: pd.read_csv(ml100k() / f"{side}.csv") for side in ("items", "users")}


def defaults() -> None:
    splits = {"ML-100K, 5 folds": [ml100k_fold(number) for number in range(1, 6)]}
    splits |= {file.split("/")[0]: [_random_split(file)] for file in _RANDOMLY_SPLIT}
    rows = []
    for data_name, folds in splits.items():
        for label in MODELS:
            errors = pd.DataFrame(_errors(parts, label) for parts in folds)
            rows.append({"data": data_name, "model": label, **errors.mean()})
    show("Without attributes", rows)


def attributes() -> None:
    """The first two rows have the splits of `defaults`."""
    by_fold = [_rmse(ml100k_fold(number), **_ml100k_attributes()) for number in range(1, 6)]
    films = real_data() / "ml-latest-small/movies.csv"
    douban = real_data() / "douban"
    douban_parts = read_frame(douban / "train.csv.gz"), read_frame(douban / "test.csv.gz")
    figures = {
        "ML-100K, 5 folds, with attributes": np.mean(by_fold),
        "ml-latest-small, with attributes": _rmse(_random_split("ml-latest-small/ratings.csv"), items=films),
        "Douban": _rmse(douban_parts),
        "Douban, with trust links": _rmse(douban_parts, trust=douban / "trust.csv"),
    }
    show("With side tables", [{"data": name, "RMSE": rmse} for name, rmse in figures.items()])


def useless_inputs() -> None:
    """An input that cannot help should do no harm: shuffled attributes, and times when testing the future."""
    mixed_up = {}
    for side, table in _ml100k_attributes().items():
        id_column = side.removesuffix("s")
        mixed_up[side] = table.assign(**{id_column: shuffled(table)[id_column].to_numpy()})
    changes = {"u1, shuffled attributes": _rmse(ml100k_fold(), **mixed_up) - _rmse(ml100k_fold())}
    for path in ml100k() / "u.data", real_data() / "ml-latest-small/ratings.csv":
        parts = recmodels.split(read_frame(path), "temporal")
        changes[f"{path.parent.name} by time, times"] = _rmse(parts) - _rmse(parts, "svdpp times=false")
    show("Inputs that cannot help", [{"input": name, "change of RMSE": by} for name, by in changes.items()])


def new_items() -> None:
    folder = real_data() / "ml-latest-small"
    rows = read_frame(folder / "ratings.csv")
    films = shuffled(rows.drop_duplicates("item")).item
    is_new = rows.item.isin(films[: len(films) // 5])
    parts = rows[~is_new], rows[is_new].drop(columns="time")
    figures = {"fallback": _rmse(parts), "attributes": _rmse(parts, items=folder / "movies.csv")}
    show("RMSE on a fifth of ml-latest-small's films, held out whole", [figures])


if __name__ == "__main__":
    run_tables(__doc__, defaults, attributes, useless_inputs, new_items)
