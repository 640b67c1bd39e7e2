"""Top-N lists on real data with default settings: accuracy, each source's worth, retrieval and confidence."""

import sys
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

import recmodels
from benchmarks.harness import DEVICE, in_fresh_process, ml100k, peak_gb, real_data, show
from recmodels.data.preparation import Fold, folds
from recmodels.data.splits import Split
from recmodels.models.registry import recipe
from recmodels.ranking.rules import Rules
from recmodels.serving.recommender import Recommender
from recmodels.serving.retrieval import LIST_LENGTH, retrieval_vectors
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop

GOWALLA, PLAYS, U1 = "Gowalla, recall@20", "Last.fm plays, random", "ML-100K u1, no times"


def cut(source: object, kind: str) -> Fold:
    return next(folds(recmodels.read(source), Split(kind=kind)))


def given(train: object, test: object) -> Fold:
    return next(folds(recmodels.read(train), Split(), test=recmodels.read(test)))


def undated(name: str) -> pd.DataFrame:
    return pd.read_csv(ml100k() / name, sep="\t", names=["user", "item", "rating"], usecols=range(3))


def plays() -> pd.DataFrame:
    return pd.read_csv(
        real_data() / "lastfm/user_artists.dat", sep="\t", header=0, names=["user", "item", "rating"]
    )


# The model that is tested, and its rows.
WORK: dict[str, tuple[str, Callable[[], Fold]]] = {
    "ML-100K, by time": ("svdpp", lambda: cut(ml100k() / "u.data", "temporal")),
    "MovieTweetings, by time": ("svdpp", lambda: cut(real_data() / "movietweetings/ratings.dat", "temporal")),
    "ml-latest-small, by time": (
        "svdpp",
        lambda: cut(real_data() / "ml-latest-small/ratings.csv", "temporal"),
    ),
    "ML-100K, last basket": ("svdpp", lambda: cut(ml100k() / "u.data", "last")),
    "Amazon Beauty, last basket": (
        "hybrid",
        lambda: cut(real_data() / "amazon-beauty/events.csv.gz", "last"),
    ),
    U1: ("svdpp", lambda: given(undated("u1.base"), undated("u1.test"))),
    "ml-latest-small, random": ("svdpp", lambda: cut(real_data() / "ml-latest-small/ratings.csv", "random")),
    PLAYS: ("hybrid", lambda: cut(plays(), "random")),
    GOWALLA: (
        "hybrid",
        lambda: given(*(real_data() / f"gowalla/{part}.csv.gz" for part in ("train", "test"))),
    ),
}


def fitted(name: str, fold: Fold, **settings: object) -> Recommender:
    return fit_fold(recipe(name, **settings), fold, Loop(), DEVICE)


def quality(work: str, model: Recommender, fold: Fold) -> dict[str, float]:
    """Of the model's lists, and of the yardsticks that were evaluated beside them."""
    metric, k = ("recall", 20) if work == GOWALLA else ("ndcg", 10)
    found = recmodels.evaluate(model, fold.test, k=k)
    keys = {"lists": "test", "trending": "test/trending", "popular": "test/popular"}
    return {name: found.get(f"{key}/{metric}@{k}", np.nan) for name, key in keys.items()}


def measured(work: str) -> dict[str, object]:
    name, fold = WORK[work][0], WORK[work][1]()
    start = time.process_time()
    model = fitted(name, fold)
    cost = {"fit CPU s": time.process_time() - start, "peak GB": peak_gb()}
    return {"work": work, "model": name, **quality(work, model, fold), **cost}


def accuracy() -> None:
    show("nDCG@10", [in_fresh_process(measured, work) for work in WORK])


def worth() -> None:
    """What the fit itself reports: how far its held-out loss rises without each source."""
    rows = []
    for work, (name, prepare) in WORK.items():
        model = fitted(name, prepare())
        hybrid = model.scorer.exposure or model.model
        of_sources = dict(zip(hybrid.feature_names, hybrid.worth.tolist(), strict=True))
        rows.append({"work": work, **of_sources, "trust": float(hybrid.ranker.trust)})
    show("Rise of the cross-entropy without a source, and the trust in the network", rows)


def sources() -> None:
    rows = []
    for work in U1, "ML-100K, last basket", "ml-latest-small, random", PLAYS:
        name, fold = WORK[work][0], WORK[work][1]()
        row = {"work": work}
        for source in None, "dpf", "r_crbm", "ials":
            needs_periods = source == "dpf" and fold.training.rows.times is None
            settings = {
                "sources": [{"name": source, "periods": 1} if needs_periods else source] * bool(source)
            }
            plan, exposure = (
                (recipe(name, **settings), "auto") if name == "hybrid" else (recipe(name), settings)
            )
            row[source or "none"] = quality(work, fit_fold(plan, fold, Loop(), DEVICE, exposure), fold)[
                "lists"
            ]
        rows.append(row)
    show("nDCG@10 with a further source", rows)


@torch.no_grad()
def retrieval() -> None:
    """The exact inner-product search that FAISS's IndexFlatIP makes, with seen items left in."""
    rows = []
    for work in U1, "ML-100K, by time", PLAYS:
        name, fold = WORK[work][0], WORK[work][1]()
        model = fitted(name, fold)
        users = torch.arange(0, fold.training.n_users, 1 + fold.training.n_users // 2000, device=DEVICE)
        lists = (
            model.scorer.chain()
            .lists(model.scorer.query(users), Rules([model.catalogue.seen]), LIST_LENGTH)
            .items
        )
        user_vectors, item_vectors = retrieval_vectors(
            (model.scorer.exposure or model.model).item_vectors(), lists
        )
        retrieved = (user_vectors @ item_vectors.T).topk(200).indices
        rows.append(
            {"work": work, "share": float((lists[:, :10, None] == retrieved[:, None]).any(2).float().mean())}
        )
    show("Share of the top 10 among 200 retrieved", rows)


def confidence() -> None:
    train, test = recmodels.split(plays(), "random")
    shuffled = train.assign(rating=np.random.default_rng(0).permutation(train["rating"]))
    parts = [(PLAYS, "as given", WORK[PLAYS][1]()), (PLAYS, "shuffled", given(shuffled, test))]
    parts += [(work, "as given", WORK[work][1]()) for work in (U1, GOWALLA)]
    rows = []
    for work, counts, part in parts:
        found = {name: quality(work, fitted(name, part), part) for name in ("ials", "ease")}
        lists = {name: figures["lists"] for name, figures in found.items()}
        rows.append({"work": work, "counts": counts, **lists, "popular": found["ials"]["popular"]})
    show("nDCG@10 of ials and ease", rows)


def main() -> None:
    """Arguments may name some of the tables."""
    tables = {table.__name__: table for table in (accuracy, worth, sources, retrieval, confidence)}
    for name in [name for name in sys.argv[1:] if name in tables] or tables:
        tables[name]()


if __name__ == "__main__":
    main()
