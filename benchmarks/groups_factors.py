"""dpf and tucker beside their one-period forms.

python -m benchmarks groups-factors
"""

from typing import Any

import recmodels
from benchmarks.groups_dated_data import by_time, lastfm_events, movietweetings
from benchmarks.harness import ml100k, show
from recmodels.data.io.reading import Source

POISSON_FORMS: dict[str, dict[str, Any]] = {
    "one period": {"periods": 1},
    "8 periods": {},
    "8 periods, recency=1": {"recency": 1.0},
    "8 periods, bursts=false": {"bursts": False},
}


def poisson_row(name: str, train: Source, test: Source) -> dict[str, object]:
    row: dict[str, object] = {"data": name}
    for form, settings in POISSON_FORMS.items():
        metrics = recmodels.evaluate(recmodels.fit("dpf", train, **settings), test, relevant_from=0)
        row |= {"popular": metrics["test/popular/ndcg@10"], form: metrics["test/ndcg@10"]}
    return row


def rating_row(name: str, train: Source, test: Source) -> dict[str, object]:
    def rmse(model: str, **settings: Any) -> float:
        return recmodels.evaluate(recmodels.fit(model, train, exposure="none", **settings), test)["test/rmse"]

    forms = {"tucker, one period": rmse("tucker", periods=1), "tucker": rmse("tucker")}
    forms |= {"tucker, sgd": rmse("tucker", solver="sgd"), "dgd": rmse("dgd")}
    return {"data": name, "bias": rmse("bias"), **forms}


if __name__ == "__main__":
    rated = {
        "ML-100K u1": (ml100k() / "u1.base", ml100k() / "u1.test"),
        "MovieTweetings by time": by_time(movietweetings()),
    }
    dated = rated | {"Last.fm by time": by_time(lastfm_events())}
    show(
        "dpf: nDCG@10, every test item relevant", [poisson_row(name, *parts) for name, parts in dated.items()]
    )
    show("RMSE", [rating_row(name, *parts) for name, parts in rated.items()])
