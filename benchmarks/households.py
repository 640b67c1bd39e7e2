"""How evenly each strategy serves random households of MovieLens 100K, and at what cost in accuracy."""

import numpy as np

import recmodels
from benchmarks.harness import ml100k, show

if __name__ == "__main__":
    train, test = (
        recmodels.read(ml100k() / name).to_frame().drop(columns="time") for name in ("u1.base", "u1.test")
    )
    model, liked = recmodels.fit("svdpp", train), test[test.rating >= 4].groupby("user").item.agg(set)
    favourites, discounts = model.recommend(k=50).groupby("user").item.agg(set), 1 / np.log2(np.arange(2, 12))
    users = liked.index[: len(liked) // 4 * 4]
    households, rows = (
        np.concatenate([np.random.default_rng(seed).permutation(users).reshape(-1, 4) for seed in range(4)]),
        [],
    )
    for strategy in "average", "least_misery", "fair":
        gaps, gains = [], []
        for members in households:
            items = model.recommend_group(members, strategy=strategy).item
            gaps.append(np.ptp([items.isin(favourites[user]).sum() for user in members]))
            gains += [
                items.isin(liked[user]) @ discounts / discounts[: len(liked[user])].sum() for user in members
            ]
        rows.append({"strategy": strategy, "gap": np.mean(gaps), "nDCG@10": np.mean(gains)})
    show(f"{len(households)} households of four", rows)
