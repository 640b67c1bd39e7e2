"""Error of the clustering and neighbourhood models on MovieLens 100K, and how crisp the clusters are."""

from typing import Any

import recmodels
from benchmarks.harness import ml100k, real_data, show

CONTENDERS: list[tuple[str, dict[str, Any]]] = [
    *((name, {}) for name in ("bias", "user_knn", "item_knn", "filled_knn", "kmeans_knn", "fcm_knn")),
    *((name, {}) for name in ("item_fcm_knn", "wpa_fcm", "wpa_fcm_paper")),
    ("wpa_fcm_paper", {"clustering": "none"}),
    ("svdpp", {"times": False}),
    ("kmeans_svdpp", {}),
    ("kmeans_svdpp", {"item_factors": "independent"}),
    ("kmeans_svdpp_paper", {}),
    ("kmeans_svdpp_paper", {"clusters": 1}),
]


def main() -> None:
    training, test = recmodels.read(ml100k() / "u1.base"), recmodels.read(ml100k() / "u1.test").to_frame()
    rows = []
    for name, settings in CONTENDERS:
        model = recmodels.fit(name, training, exposure="none", **settings)
        errors = model.predict(test).score - test.rating
        label = " ".join([name, *(f"{key}={value}" for key, value in settings.items())])
        rows.append({"model": label, "RMSE": errors.pow(2).mean() ** 0.5, "MAE": errors.abs().mean()})
    show("MovieLens 100K, fold u1", rows)

    rows = []
    small = recmodels.read(real_data() / "ml-latest-small/ratings.csv")
    for title, data in ("MovieLens 100K u1", training), ("ml-latest-small", small):
        for name in "wpa_fcm", "wpa_fcm_paper":
            groups = recmodels.fit(name, data, exposure="none").groups()
            largest = groups.group.value_counts(normalize=True).max()
            rows.append(
                {"data": title, "model": name, "top membership": groups.membership.mean(), "largest": largest}
            )
    show("10 fuzzy clusters", rows)


if __name__ == "__main__":
    main()
