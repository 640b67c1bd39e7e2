"""The lists of dgd's groups beside those of other groupings, under one order for all.

python -m benchmarks groups-quality
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

import recmodels
from benchmarks.groups_dated_data import by_time, lastfm_events
from benchmarks.harness import ml100k, show
from recmodels.cluster.density_peaks import density_peaks
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source
from recmodels.evaluation.groupings import Grouping, discovered, lgm, orm, random_groups
from recmodels.evaluation.groups import list_quality
from recmodels.models.base import Model
from recmodels.serving.recommender import Recommender

GROUPS, SEEDS = 20, 3


def groupings(data: Interactions, judge: Recommender, seed: int) -> dict[str, Grouping]:
    def fit(name: str, **settings: Any) -> Model:
        return recmodels.fit(name, data, exposure="none", seed=seed, **settings).model

    dgd = fit("dgd", clusters=GROUPS)
    found = {
        "dgd": discovered(dgd, overlap=False),
        "dgd, with overlap": discovered(dgd),
        "dgd_paper": discovered(fit("dgd_paper", clusters=GROUPS), overlap=False),
        "LGM on ials": lgm(fit("ials"), GROUPS, seed),
        "ORM": orm(judge.catalogue.seen, GROUPS),
        "random": random_groups(len(data.users), GROUPS, seed),
    }
    if judge.model.scores_ratings:
        factors = judge.model.tables(judge.catalogue.scale)["users"]["f"].detach()
        found["LGM on svdpp"] = lgm(judge.model, GROUPS, seed)
        found["peaks on svdpp"] = Grouping.from_labels(density_peaks(factors, GROUPS, metric="cosine").labels)
    return found


def compare(title: str, train: Source, test: Source, model: str, exposures: Sequence[str]) -> None:
    data, held_out = recmodels.read(train), recmodels.read(test)
    judges = {exposure: recmodels.fit(model, data, exposure=exposure) for exposure in exposures}
    found = [groupings(data, judges[exposures[0]], seed) for seed in range(SEEDS)]
    for exposure, judge in judges.items():
        results = pd.DataFrame([list_quality(judge, held_out, each) for each in found])
        rows = [{"grouping": name, "nDCG@10": own.mean(), "sd": own.std()} for name, own in results.items()]
        show(f"{title}: {GROUPS} groups, {SEEDS} seeds, model={model} exposure={exposure}", rows)


if __name__ == "__main__":
    compare("ML-100K u1", ml100k() / "u1.base", ml100k() / "u1.test", "svdpp", ["auto", "ease"])
    compare("Last.fm by time", *by_time(lastfm_events()), "hybrid", ["none"])
