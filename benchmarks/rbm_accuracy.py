"""What an RBM's orientation, tags, pseudo-ratings and trust links do to its RMSE."""

from typing import Any

import numpy as np
import pandas as pd

import recmodels
from benchmarks.datasets import lastfm_plays, ml100k, real_data
from benchmarks.harness import DEVICE, run_tables, show
from recmodels.data.interactions import Interactions
from recmodels.data.preparation import Fold, folds
from recmodels.data.side_data import with_min_tags
from recmodels.data.splits import Split
from recmodels.models.registry import recipe
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop
from tests.models.rbm.tagged_data import generate_tagged

SEEDS = 3


def _rmse(name: str, fold: Fold, seed: int = 0, **settings: Any) -> float:
    test = fold.test.to_frame()
    model = fit_fold(recipe(name, **settings), fold, Loop(seed), DEVICE, exposure="none")
    errors = model.predict(test[["user", "item"]]).score.to_numpy() - test.rating.to_numpy()
    return float(np.sqrt(np.mean(errors**2)))


def _mean_rmse(name: str, data: Interactions, **settings: Any) -> float:
    """Return the mean over a random 80/20 split for each seed."""
    errors = []
    for seed in range(SEEDS):
        fold = next(folds(data, Split(kind="random", validation=0), seed))
        errors.append(_rmse(name, fold, seed, **settings))
    return float(np.mean(errors))


def _lastfm() -> Interactions:
    """Play counts span six orders of magnitude, so their logarithms stand in for ratings."""
    plays = lastfm_plays()
    tags = pd.read_csv(real_data() / "lastfm/user_taggedartists.dat", sep="\t", usecols=range(3))
    tags.columns = ["user", "item", "tag"]
    return recmodels.read(plays.assign(rating=np.log(plays.rating)), tags=tags)


def _latest_small() -> Interactions:
    folder = real_data() / "ml-latest-small"
    return recmodels.read(folder / "ratings.csv", tags=folder / "tags.csv")


def orientations() -> None:
    """The default joins a machine of each orientation. The suite ratings-accuracy measures that."""
    fold = next(folds(recmodels.read(ml100k() / "u1.base"), test=recmodels.read(ml100k() / "u1.test")))
    rows = [
        {"model": name} | {side: _rmse(name, fold, orientation=side) for side in ("user", "item")}
        for name in ("r_crbm", "s_rbm", "crbm", "rbm")
    ]
    show("RMSE on MovieLens 100K u1, with one orientation", rows)


def tags() -> None:
    data_sets = {
        "generated, with genome": generate_tagged(),
        "generated, no genome": generate_tagged(genome=False),
        "generated, shuffled tags": generate_tagged(shuffled=True),
        "ml-latest-small": _latest_small(),
        "Last.fm, log plays": _lastfm(),
    }
    rows = [
        {"data": title} | {name: _mean_rmse(name, data) for name in ("r_crbm", "r_crbm_c", "tag_r_crbm")}
        for title, data in data_sets.items()
    ]
    show("RMSE with and without tags", rows)


def pseudo_ratings() -> None:
    data = with_min_tags(_latest_small(), 11)
    errors = {
        "tag_r_crbm_paper": _mean_rmse("tag_r_crbm_paper", data),
        "tag_r_crbm_paper, no pseudo-ratings": _mean_rmse("tag_r_crbm_paper", data, pseudo_ratings="none"),
        "tag_r_crbm": _mean_rmse("tag_r_crbm", data),
        "bias": _mean_rmse("bias", data),
    }
    rows = [{"model": label, "RMSE": rmse} for label, rmse in errors.items()]
    show("The users of ml-latest-small who have over 10 tags", rows)


def trust() -> None:
    folder = real_data() / "filmtrust"
    data = recmodels.read(folder / "ratings.txt", trust=folder / "trust.txt")
    show("RMSE on FilmTrust", [{name: _mean_rmse(name, data) for name in ("r_crbm", "r_crbm_trust")}])


if __name__ == "__main__":
    run_tables(__doc__, orientations, tags, pseudo_ratings, trust)
