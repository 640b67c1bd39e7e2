"""item_knn beside Surprise, wpa_fcm at MovieLens 1M's shape, and the search time that clusters save."""

import pandas as pd
import surprise

import recmodels
from benchmarks.harness import SHAPES, best_time, ml100k, show, timed


def beside_surprise() -> None:
    """Each side starts from a DataFrame and ends with the predictions for the test rows."""
    training, test = (recmodels.read(ml100k() / name).to_frame() for name in ("u1.base", "u1.test"))
    columns = ["user", "item", "rating"]

    def peer() -> pd.Series:
        data = surprise.Dataset.load_from_df(training[columns], surprise.Reader(rating_scale=(1, 5)))
        model = surprise.KNNBaseline(
            sim_options={"name": "pearson_baseline", "user_based": False}, verbose=False
        )
        model.fit(data.build_full_trainset())
        return pd.Series([each.est for each in model.test(test[columns].itertuples(index=False))])

    jobs = {
        "Surprise KNNBaseline": peer,
        "item_knn": lambda: recmodels.fit("item_knn", training, exposure="none").predict(test).score,
        "item_knn with exposure": lambda: recmodels.fit("item_knn", training).predict(test).score,
    }
    rows = [
        {"model": name, "RMSE": (job() - test.rating).pow(2).mean() ** 0.5, "seconds": best_time(job)}
        for name, job in jobs.items()
    ]
    show("Fit and predict u1", [row | {"speed-up": rows[0]["seconds"] / row["seconds"]} for row in rows])


def at_ml1m_shape() -> None:
    data = recmodels.generate(*SHAPES["ml-1m"], side_tables=False)
    model, fit = timed(lambda: recmodels.fit("wpa_fcm", data))
    show(
        "wpa_fcm, generated data of ML-1M's shape",
        [{"fit s": fit, "top 10 for all s": timed(model.recommend)[1]}],
    )

    rows = []
    for clusters in 1, 4, 16:
        fitted = recmodels.fit("kmeans_knn", data, clusters=clusters, exposure="none").model
        rows.append({"clusters": clusters, "search s": best_time(fitted.search_neighbours, 2)})
    show("kmeans_knn, the same data", rows)


if __name__ == "__main__":
    beside_surprise()
    at_ml1m_shape()
