"""kmeans_svdpp beside svdpp, on generated ratings whose groups each have item factors of their own."""

import recmodels
from benchmarks.harness import show
from tests.models.kmeans_svdpp.planted import GROUPS, NOISE, RANK, planted, recovery, rmse


def main() -> None:
    training, test = planted()
    rows = []
    for rank in RANK, 15:
        shared = recmodels.fit("svdpp", training, rank=rank, exposure="none")
        rows.append({"model": "svdpp", "rank": rank, "RMSE": rmse(shared, test)})
        for name in "kmeans_svdpp", "kmeans_svdpp_paper":
            model = recmodels.fit(name, training, rank=rank, clusters=GROUPS, exposure="none")
            rows.append(
                {"model": name, "rank": rank, "RMSE": rmse(model, test), "Rand index": recovery(model)}
            )
    show(f"Generated: {GROUPS} groups, each of rank {RANK}, with noise {NOISE}", rows)


if __name__ == "__main__":
    main()
