"""The users for an item, and what caps and diversity cost a list."""

import numpy as np
import pandas as pd

import recmodels
from benchmarks import shop_data
from benchmarks.harness import real_data, show
from recmodels.evaluation.variety import diversity

_ITEMS = 300  # of those that the test users take


def audience_precision(train: pd.DataFrame, test: pd.DataFrame, repeats: bool) -> dict[str, object]:
    model = recmodels.fit("hybrid", train, repeats=repeats)
    owned, wanted = (set(zip(rows.item, rows.user, strict=True)) for rows in (train, test))
    known = sorted(set(test.item) & set(train.item))
    items = np.random.default_rng(0).choice(known, _ITEMS, replace=False).tolist()
    by_activity = train.groupby("user").item.nunique().sort_values(ascending=False).index.tolist()
    scores = model.predict(
        pd.MultiIndex.from_product([by_activity, items], names=["user", "item"]).to_frame(index=False)
    )

    def precision(ranked: dict[str, list[int]]) -> float:
        lists = {
            item: [user for user in users if repeats or (item, user) not in owned][:100]
            for item, users in ranked.items()
        }
        return float(np.mean([(item, user) in wanted for item, users in lists.items() for user in users]))

    return {
        "repeats": repeats,
        "audience": precision(model.audience(items).groupby("item").user.agg(list).to_dict()),
        "most active": precision(dict.fromkeys(items, by_activity)),
        "by predict": precision(
            scores.sort_values("score", ascending=False).groupby("item").user.agg(list).to_dict()
        ),
    }


def variety() -> None:
    folder = real_data() / "ml-latest-small"
    train, test = recmodels.split(
        recmodels.read(folder / "ratings.csv", items=folder / "movies.csv"), "random"
    )
    model = recmodels.fit("svdpp", train, validation=test)  # which says how rows are cut; nothing stops early
    liked = test.to_frame().query("rating >= 3.5")
    genres = pd.read_csv(folder / "movies.csv", index_col="movieId").genres.str.split("|")
    rows = []
    for name, options in {
        "neither": {},
        "genres=3": {"max_per": "genres=3"},
        **{f"diversity {value}": {"diversity": value} for value in (0.1, 0.3, 0.6)},
    }.items():
        lists = model.recommend(liked.user.unique(), **options)
        catalogue, listed = model.catalogue, model.item_indices(lists.item).view(-1, 10)
        counts = (
            lists.assign(genre=lists.item.map(genres)).explode("genre").groupby("user").genre.value_counts()
        )
        rows.append(
            {
                "options": name,
                "ndcg@10": shop_data.ndcg(lists, liked),
                "diversity@10": float(diversity(listed, catalogue.item_counts, catalogue.seen)),
                "genres in a list": counts.groupby("user").size().mean(),
                "most of one genre": counts.max(),
                "shortest list": lists.groupby("user").size().min(),
            }
        )
    show("ml-latest-small, a random fifth", rows)


def main() -> None:
    train, test = shop_data.online_retail()
    show(
        "Online Retail, precision@100",
        [audience_precision(train, test, repeats) for repeats in (False, True)],
    )
    variety()


if __name__ == "__main__":
    main()
