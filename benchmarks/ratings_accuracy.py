"""The error of every rating model on MovieLens 100K's fold u1, with default settings."""

import pandas as pd

import recmodels
from benchmarks.datasets import ml100k_fold
from benchmarks.harness import run_tables, show
from recmodels.models.registry import preset_names, recipe


def _rating_presets() -> list[str]:
    """Return the presets that predict ratings and need no table that MovieLens 100K lacks."""
    recipes = [recipe(name) for name in preset_names()]
    rating_recipes = [one for one in recipes if one.family.learns_from != "clicks"]
    return [one.name for one in rating_recipes if not one.needs & {"tags", "trust"}]


def _errors(name: str, train: pd.DataFrame, test: pd.DataFrame) -> dict[str, object]:
    model = recmodels.fit(name, train, exposure="none")
    errors = model.predict(test).score - test.rating
    return {"model": name, "RMSE": errors.pow(2).mean() ** 0.5, "MAE": errors.abs().mean()}


def stars() -> None:
    train, test = ml100k_fold()
    show("MovieLens 100K, fold u1", [_errors(name, train, test) for name in _rating_presets()])


def lopsided() -> None:
    """Each rating becomes 1 if it is at least 2, and otherwise 0, so that 94 % of the values are equal."""
    train, test = (rows.assign(rating=(rows.rating >= 2).astype(float)) for rows in ml100k_fold())
    names = [name for name in _rating_presets() if not name.endswith("_paper")]
    show("Fold u1, with lopsided binary ratings", [_errors(name, train, test) for name in names])


if __name__ == "__main__":
    run_tables(__doc__, stars, lopsided)
