import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm, truncnorm

import recmodels
from recmodels.models.svdpp.probit import Probit
from recmodels.ops.sparse import SparseRows

FRAME = recmodels.generate(users=200, items=120, ratings=7000).to_frame()
FRAME["rating"] = FRAME.rating.map({1: 1, 2: 2, 3: 5, 4: 5, 5: 5})
TRAIN, TEST = FRAME[FRAME.index % 5 > 0], FRAME[::5]


@pytest.mark.parametrize("score", [-2.0, 0.3])
@pytest.mark.parametrize("level", [0, 1, 2])
def test_latent_values_follow_the_truncated_normal(score, level):
    probit, count = Probit(), 20_000
    probit.fit(torch.tensor([0.0] * 2 + [1] * 3 + [2] * 15))
    np.testing.assert_allclose(norm.cdf(probit.cuts / 1.2), [0.1, 0.25], atol=1e-6)
    ratings = SparseRows.from_pairs(
        torch.zeros(count).long(), torch.arange(count), torch.full((count,), level * 1.0), (1, count)
    )
    lower, upper = np.array([-np.inf, *probit.cuts, np.inf])[level : level + 2] - score
    expected, scores = truncnorm(lower, upper, loc=score), torch.full((count,), score)
    drawn = probit.draw(ratings, scores).values
    assert [drawn.mean(), drawn.std()] == pytest.approx([expected.mean(), expected.std()], abs=0.02)
    assert probit.expect(ratings, scores).values[0] == pytest.approx(expected.mean(), abs=1e-4)


def test_many_distinct_ratings_share_levels_that_keep_their_mean():
    probit, ratings = Probit(), torch.cat([torch.zeros(800), torch.rand(200) ** -0.5])
    probit.fit(ratings)
    assert 5 < len(probit.levels) <= 24
    assert float(probit.levels[torch.bucketize(ratings, probit.tops)].mean()) == pytest.approx(
        float(ratings.mean()), abs=1e-5
    )


@pytest.mark.parametrize("name", ["svdpp", "kmeans_svdpp"])
def test_the_export_rebuilds_predict_and_new_users_fold_in(name, tmp_path):
    settings = {"blend": 0, "clusters": 1} if name == "kmeans_svdpp" else {}
    model = recmodels.fit(name, TRAIN, epochs=40, **settings)
    model.export(tmp_path)
    assert "step * normal_cdf((users.bias" in json.loads((tmp_path / "export.json").read_text())["formula"]
    users, items, levels = (
        pd.read_parquet(tmp_path / f"{table}.parquet") for table in ("users", "items", "levels")
    )
    users, items = users.set_index("user").loc[TRAIN.user], items.set_index("item").loc[TRAIN.item]
    dots = (users.filter(regex=r"^f\d").to_numpy() * items.filter(regex=r"^f\d").to_numpy()).sum(1)
    score = users.bias.to_numpy() + items.bias.to_numpy() + dots
    rebuilt = sum(row.step * norm.cdf((score - row.cut) / row.spread) for row in levels.itertuples())
    np.testing.assert_allclose(rebuilt, model.predict(TRAIN[["user", "item"]]).score, atol=1e-4)

    folded = model.recommend_from_history(TRAIN.assign(user=TRAIN.user + 1000), k=999, rank_by="rating")
    folded = TEST.merge(folded.assign(user=folded.user - 1000))
    trained = (model.predict(folded).score - folded.rating).pow(2).mean() ** 0.5
    assert (folded.score - folded.rating).pow(2).mean() ** 0.5 < 1.04 * trained


def test_the_deviation_matches_the_errors():
    predicted = recmodels.fit("svdpp", TRAIN, epochs=40).predict(TEST)
    assert predicted["std"].pow(2).mean() == pytest.approx(
        (predicted.score - TEST.rating).pow(2).mean(), rel=0.2
    )


def test_likes_and_dislikes_on_movielens(ml100k):
    train, test = (recmodels.read(ml100k / name).to_frame() for name in ("u1.base", "u1.test"))
    model = recmodels.fit("svdpp", train.assign(rating=train.rating >= 2), exposure="none")
    assert recmodels.evaluate(model, test.assign(rating=test.rating >= 2))["test/rmse"] < 0.220
