"""dgd's groups beside the paper's form, LGM, ORM and random groups, with one predictor for all.

python -m benchmarks groups-quality
"""

import recmodels
from benchmarks.groups_dated_data import by_time, lastfm_events, movielens
from benchmarks.harness import ml100k, show
from recmodels.data.io.reading import Source
from recmodels.evaluation.groupings import discovered, lgm, orm, random_groups
from recmodels.evaluation.groups import compare_groupings
from recmodels.serving.strategies import Strategy

CASES: list[tuple[Strategy, int]] = [
    *(("average", size) for size in (2, 4, 8, 16)),
    *(("least_misery", size) for size in (4, 16)),
]


def compare(title: str, train: Source, test: Source) -> None:
    data, held_out = recmodels.read(train), recmodels.read(test)
    dgd = recmodels.fit("dgd", data, exposure="none")
    count = discovered(dgd.model).n_groups
    static = recmodels.fit("svdpp" if dgd.model.scores_ratings else "ials", data, exposure="none")
    groupings = {
        "dgd": discovered(dgd.model),
        "dgd, no overlap": discovered(dgd.model, overlap=False),
        "dgd_paper": discovered(recmodels.fit("dgd_paper", data, exposure="none", clusters=count).model),
        "LGM": lgm(static.model, count),
        "ORM": orm(dgd.catalogue.seen, count),
        "random": random_groups(len(data.users), count),
    }
    results = {case: compare_groupings(dgd, held_out, groupings, case[1], case[0], draws=5) for case in CASES}
    for metric in ("ndcg", "rmse") if dgd.model.scores_ratings else ("ndcg",):
        rows = [
            {"strategy": strategy, "size": size, "users": result["dgd"]["users"]}
            | {name: metrics[metric] for name, metrics in result.items()}
            for (strategy, size), result in results.items()
        ]
        show(f"{title}, {count} groups: {metric}", rows)


if __name__ == "__main__":
    compare("ML-100K u1", ml100k() / "u1.base", ml100k() / "u1.test")
    compare("ML-100K by time", *by_time(movielens()))
    compare("Last.fm by time", *by_time(lastfm_events()))
