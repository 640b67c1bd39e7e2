"""The parts of dynamic group discovery: dpf and tucker over periods, density peaks, and groups' lists."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import adjusted_rand_score

import recmodels
from benchmarks.datasets import Parts, known_pairs_by_time, lastfm_events, ml100k_fold, read_frame, real_data
from benchmarks.harness import DEVICE, run_tables, show
from recmodels.cluster.density_peaks import density_peaks
from recmodels.data.interactions import Interactions
from recmodels.evaluation.groupings import Grouping, discovered, lgm, orm, random_groups
from recmodels.evaluation.groups import list_quality
from recmodels.models.base import Model
from recmodels.serving.recommender import Recommender

GROUPS = 20
SEEDS = 3
DPF_VARIANTS: dict[str, dict[str, Any]] = {
    "one period": {"periods": 1},
    "default": {},
    "recency=1": {"recency": 1.0},
    "bursts=false": {"bursts": False},
}
TUCKER_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "tucker, one period": ("tucker", {"periods": 1}),
    "tucker, solver=sgd": ("tucker", {"solver": "sgd"}),
    "dgd": ("dgd", {}),
    "bias": ("bias", {}),
}


def _dated_ratings() -> dict[str, Parts]:
    movietweetings = read_frame(real_data() / "movietweetings/ratings.dat")
    return {"ML-100K u1": ml100k_fold(), "MovieTweetings by time": known_pairs_by_time(movietweetings)}


def dpf() -> None:
    splits = _dated_ratings() | {"Last.fm by time": known_pairs_by_time(lastfm_events())}
    rows = []
    for data_name, (train, test) in splits.items():
        row = {"data": data_name}
        for label, settings in DPF_VARIANTS.items():
            model = recmodels.fit("dpf", train, **settings)
            metrics = recmodels.evaluate(model, test, relevant_from=0)
            row |= {"popular": metrics["test/popular/ndcg@10"], label: metrics["test/ndcg@10"]}
        rows.append(row)
    show("nDCG@10 of dpf, with every test item relevant", rows)


def _rmse(parts: Parts, name: str, settings: dict[str, Any]) -> float:
    train, test = parts
    model = recmodels.fit(name, train, exposure="none", **settings)
    return recmodels.evaluate(model, test)["test/rmse"]


def tucker() -> None:
    rows = []
    for data_name, parts in _dated_ratings().items():
        default = _rmse(parts, "tucker", {})
        gaps = {label: _rmse(parts, *variant) - default for label, variant in TUCKER_VARIANTS.items()}
        rows.append({"data": data_name, **gaps})
    show("RMSE, minus that of the default tucker", rows)


def peaks() -> None:
    rows = []
    for name in "aggregation", "spiral", "r15", "d31", "flame":
        points = torch.from_numpy(np.loadtxt(real_data() / f"shapes/{name}.data")).float().to(DEVICE)
        true_labels = np.loadtxt(real_data() / f"shapes/{name}.labels0")
        n_clusters = len(set(true_labels))
        labels = density_peaks(points, n_clusters).labels.cpu()
        figures = {
            "clusters": n_clusters,
            "adjusted Rand index, count given": adjusted_rand_score(true_labels, labels),
            "count found": len(density_peaks(points).centres),
        }
        rows.append({"set": name, **figures})
    show("Density peaks on labelled shapes", rows)


def _groupings(data: Interactions, ranker: Recommender, seed: int) -> dict[str, Grouping]:
    def fit(name: str, **settings: Any) -> Model:
        return recmodels.fit(name, data, exposure="none", seed=seed, **settings).model

    dgd = fit("dgd", clusters=GROUPS)
    found = {
        "dgd": discovered(dgd, overlap=False),
        "dgd, with overlap": discovered(dgd),
        "dgd_paper": discovered(fit("dgd_paper", clusters=GROUPS), overlap=False),
        "LGM on ials": lgm(fit("ials"), GROUPS, seed),
        "ORM": orm(ranker.catalogue.seen, GROUPS),
        "random": random_groups(len(data.users), GROUPS, seed),
    }
    if ranker.model.scores_ratings:
        factors = ranker.model.tables(ranker.catalogue.scale)["users"]["f"].detach()
        found["LGM on svdpp"] = lgm(ranker.model, GROUPS, seed)
        found["peaks on svdpp"] = Grouping.from_labels(density_peaks(factors, GROUPS, metric="cosine").labels)
    return found


def _compare_groupings(title: str, parts: Parts, model: str) -> None:
    """One model ranks the items for every grouping, so that only the groups differ."""
    train, test = map(recmodels.read, parts)
    ranker = recmodels.fit(model, train)
    results = pd.DataFrame(
        list_quality(ranker, test, _groupings(train, ranker, seed)) for seed in range(SEEDS)
    )
    rows = [{"grouping": name, "nDCG@10": ndcg.mean(), "sd": ndcg.std()} for name, ndcg in results.items()]
    show(f"{title}: {GROUPS} groups, {SEEDS} seeds, ranked by {model}", rows)


def lists() -> None:
    _compare_groupings("ML-100K u1", ml100k_fold(), "svdpp")
    _compare_groupings("Last.fm by time", known_pairs_by_time(lastfm_events()), "hybrid")


if __name__ == "__main__":
    run_tables(__doc__, dpf, tucker, peaks, lists)
