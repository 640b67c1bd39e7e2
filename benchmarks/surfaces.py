"""Lists other than a user's plain one: an item's audience, capped and diverse lists, and households'."""

import numpy as np
import pandas as pd

import recmodels
from benchmarks import shop_data
from benchmarks.datasets import ml100k_fold, real_data
from benchmarks.harness import run_tables, show
from recmodels.evaluation.variety import diversity

_AUDIENCE_ITEMS = 300
_AUDIENCE_SIZE = 100
_HOUSEHOLD_SIZE = 4
_HOUSEHOLD_SEEDS = 4
_FAVOURITES = 50  # the length of a member's own list


def _audience_precision(train: pd.DataFrame, test: pd.DataFrame, repeats: bool) -> dict[str, object]:
    model = recmodels.fit("hybrid", train, repeats=repeats)
    train_pairs = set(zip(train.item, train.user, strict=True))
    test_pairs = set(zip(test.item, test.user, strict=True))
    known_items = sorted(set(test.item) & set(train.item))
    items = np.random.default_rng(0).choice(known_items, _AUDIENCE_ITEMS, replace=False).tolist()
    by_activity = train.groupby("user").item.nunique().sort_values(ascending=False).index.tolist()
    every_pair = pd.MultiIndex.from_product([by_activity, items], names=["user", "item"]).to_frame(
        index=False
    )
    by_prediction = model.predict(every_pair).sort_values("score", ascending=False)

    def precision(users_by_item: dict[str, list[int]]) -> float:
        hits = []
        for item, users in users_by_item.items():
            eligible = [user for user in users if repeats or (item, user) not in train_pairs]
            hits += [(item, user) in test_pairs for user in eligible[:_AUDIENCE_SIZE]]
        return float(np.mean(hits))

    return {
        "repeats": repeats,
        "audience": precision(model.audience(items).groupby("item").user.agg(list).to_dict()),
        "most active": precision(dict.fromkeys(items, by_activity)),
        "by predict": precision(by_prediction.groupby("item").user.agg(list).to_dict()),
    }


def audiences() -> None:
    train, test = shop_data.online_retail()
    rows = [_audience_precision(train, test, repeats) for repeats in (False, True)]
    show(f"Online Retail, precision@{_AUDIENCE_SIZE}", rows)


def variety() -> None:
    folder = real_data() / "ml-latest-small"
    data = recmodels.read(folder / "ratings.csv", items=folder / "movies.csv")
    train, test = recmodels.split(data, "random")
    # The held-out rows only show the fit that the split is random. Nothing stops early on them.
    model = recmodels.fit("svdpp", train, validation=test)
    liked = test.to_frame().query("rating >= 3.5")
    genres = pd.read_csv(folder / "movies.csv", index_col="movieId").genres.str.split("|")
    variants = {"neither": {}, "genres=3": {"max_per": "genres=3"}}
    variants |= {f"diversity {weight}": {"diversity": weight} for weight in (0.1, 0.3, 0.6)}
    rows = []
    for label, options in variants.items():
        lists = model.recommend(liked.user.unique(), **options)
        listed = model.item_indices(lists.item).view(-1, 10)
        by_genre = lists.assign(genre=lists.item.map(genres)).explode("genre")
        genre_counts = by_genre.groupby("user").genre.value_counts()
        figures = {
            "ndcg@10": shop_data.ndcg(lists, liked),
            "diversity@10": float(diversity(listed, model.catalogue.item_counts, model.catalogue.seen)),
            "genres in a list": genre_counts.groupby("user").size().mean(),
            "most of one genre": genre_counts.max(),
            "shortest list": lists.groupby("user").size().min(),
        }
        rows.append({"options": label, **figures})
    show("ml-latest-small, a random fifth", rows)


def households() -> None:
    """The gap is between the members who get the most and the fewest items from their own lists."""
    train, test = (rows.drop(columns="time") for rows in ml100k_fold())
    model = recmodels.fit("svdpp", train)
    liked = test[test.rating >= 4].groupby("user").item.agg(set)
    favourites = model.recommend(k=_FAVOURITES).groupby("user").item.agg(set)
    discounts = 1 / np.log2(np.arange(2, 12))
    users = liked.index[: len(liked) // _HOUSEHOLD_SIZE * _HOUSEHOLD_SIZE]
    orders = [np.random.default_rng(seed).permutation(users) for seed in range(_HOUSEHOLD_SEEDS)]
    groups = np.concatenate(orders).reshape(-1, _HOUSEHOLD_SIZE)
    rows = []
    for strategy in "average", "least_misery", "fair":
        gaps = []
        ndcgs = []
        for members in groups:
            items = model.recommend_group(members, strategy=strategy).item
            gaps.append(np.ptp([items.isin(favourites[user]).sum() for user in members]))
            for user in members:
                ideal = discounts[: len(liked[user])].sum()
                ndcgs.append(items.isin(liked[user]) @ discounts / ideal)
        rows.append({"strategy": strategy, "gap": np.mean(gaps), "nDCG@10": np.mean(ndcgs)})
    show(f"{len(groups)} random households of {_HOUSEHOLD_SIZE}, from ML-100K u1", rows)


if __name__ == "__main__":
    run_tables(__doc__, audiences, variety, households)
