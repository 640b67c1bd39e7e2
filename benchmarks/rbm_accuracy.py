"""RMSE of the RBM presets, and what tags and trust add.

python -m benchmarks rbm-accuracy [presets] [tags] [paper] [trust]
"""

import sys
from typing import Any

import numpy as np
import pandas as pd

import recmodels
from benchmarks.harness import DEVICE, ml100k, real_data, show
from recmodels.data.interactions import Interactions
from recmodels.data.preparation import Fold, folds
from recmodels.data.side_data import with_min_tags
from recmodels.data.splits import Split
from recmodels.models.registry import recipe
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop
from tests.models.rbm.tagged_data import generate_tagged

SEEDS = (0, 1, 2)


def rmse(name: str, fold: Fold, seed: int = 0, **settings: Any) -> float:
    assert fold.test is not None
    test = fold.test.to_frame()
    model = fit_fold(recipe(name, **settings), fold, Loop(seed), DEVICE, exposure="none")
    errors = model.predict(test[["user", "item"]]).score.to_numpy() - test.rating.to_numpy()
    return float(np.sqrt(np.mean(errors**2)))


def mean_rmse(name: str, data: Interactions, seeds: tuple[int, ...] = SEEDS, **settings: Any) -> float:
    """Over random 80/20 splits."""
    splits = {seed: next(folds(data, Split(kind="random", validation=0), seed)) for seed in seeds}
    return float(np.mean([rmse(name, fold, seed, **settings) for seed, fold in splits.items()]))


def lastfm() -> Interactions:
    """Play counts span six orders of magnitude, so their logs stand in for ratings."""
    folder = real_data() / "lastfm"
    plays = pd.read_csv(folder / "user_artists.dat", sep="\t", header=0, names=["user", "item", "rating"])
    tags = pd.read_csv(folder / "user_taggedartists.dat", sep="\t", usecols=range(3))
    tags.columns = ["user", "item", "tag"]
    return recmodels.read(plays.assign(rating=np.log(plays.rating)), tags=tags)


def latest_small() -> Interactions:
    folder = real_data() / "ml-latest-small"
    return recmodels.read(folder / "ratings.csv", tags=folder / "tags.csv")


def presets() -> None:
    base, test = (recmodels.read(ml100k() / name) for name in ("u1.base", "u1.test"))
    fold = next(folds(base, test=test))
    rows = [
        {"model": name} | {side: rmse(name, fold, orientation=side) for side in ("both", "user", "item")}
        for name in ("r_crbm", "s_rbm", "crbm", "rbm")
    ]
    show("RMSE on MovieLens 100K u1, by orientation", [*rows, {"model": "bias", "both": rmse("bias", fold)}])


def tags() -> None:
    sets = {
        "generated, with genome": generate_tagged(),
        "generated, no genome": generate_tagged(genome=False),
        "generated, shuffled tags": generate_tagged(shuffled=True),
        "ml-latest-small": latest_small(),
        "Last.fm, log plays": lastfm(),
    }
    rows = [
        {"data": title} | {name: mean_rmse(name, data) for name in ("r_crbm", "r_crbm_c", "tag_r_crbm")}
        for title, data in sets.items()
    ]
    show("RMSE with and without tags", rows)


def paper() -> None:
    data = with_min_tags(latest_small(), 11)
    variants: dict[str, tuple[str, dict[str, Any]]] = {
        "tag_r_crbm_paper": ("tag_r_crbm_paper", {}),
        "tag_r_crbm_paper, no pseudo-ratings": ("tag_r_crbm_paper", {"pseudo_ratings": "none"}),
        "tag_r_crbm": ("tag_r_crbm", {}),
        "bias": ("bias", {}),
    }
    rows = [
        {"model": title, "rmse": mean_rmse(name, data, **settings)}
        for title, (name, settings) in variants.items()
    ]
    show("RMSE for ml-latest-small's users with over 10 tags", rows)


def trust() -> None:
    folder = real_data() / "filmtrust"
    data = recmodels.read(folder / "ratings.txt", trust=folder / "trust.txt")
    show("RMSE on FilmTrust", [{name: mean_rmse(name, data) for name in ("r_crbm", "r_crbm_trust")}])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (presets, tags, paper, trust)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
