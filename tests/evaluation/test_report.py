import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

import recmodels
from recmodels.evaluation import ranking


@given(st.lists(st.booleans(), min_size=2, max_size=20).filter(any), st.integers(1, 20))
def test_ranking_metrics_match_scikit_learn(relevant, k):
    k, scores = (
        min(k, len(relevant)),
        -np.arange(len(relevant)),
    )  # scores of 0 and below count like any others
    hits, count, listed = (
        torch.tensor([relevant[:k]]),
        torch.tensor([sum(relevant)]),
        np.arange(len(relevant)) < k,
    )
    assert ranking.ndcg(hits, count).item() == pytest.approx(reference.ndcg_score([relevant], [scores], k=k))
    assert ranking.recall(hits, count).item() == pytest.approx(reference.recall_score(relevant, listed))
    assert ranking.precision(hits, count).item() == pytest.approx(reference.precision_score(relevant, listed))
    first = relevant.index(True)
    assert ranking.reciprocal_rank(hits, count).item() == pytest.approx((first < k) / (first + 1))
    assert ranking.hit_rate(hits, count).item() == (first < k)
    whole = ranking.average_precision(torch.tensor([relevant]), count).item()
    assert whole == pytest.approx(reference.average_precision_score(relevant, scores))


def test_the_report_agrees_with_predict_and_recommend():
    frame = recmodels.generate(users=120, items=80, ratings=3000).to_frame()
    strangers = pd.DataFrame({"user": [901, 902, 1], "item": [1, 2, 999], "rating": 5.0})
    training, test = frame[frame.index % 5 > 0], pd.concat([frame[::5].drop(columns="time"), strangers])
    model = recmodels.fit("svdpp", training, epochs=10)
    report = recmodels.evaluate(model, test, relevant_from=4)

    predicted = model.predict(test)
    assert report["test/rmse"] == pytest.approx(
        reference.root_mean_squared_error(test.rating, predicted.score)
    )
    assert report["test/mae"] == pytest.approx(reference.mean_absolute_error(test.rating, predicted.score))
    assert report["test/fallback_share"] == pytest.approx(3 / len(test))

    liked = test[test.rating >= 4].groupby("user").item.agg(set)
    lists = model.recommend(liked.index).groupby("user").item.agg(list)
    recalls = [len(liked[user] & set(lists[user])) / len(liked[user]) for user in liked.index]
    assert report["test/recall@10"] == pytest.approx(np.mean(recalls))
    assert report["test/coverage@10"] == pytest.approx(lists.explode().nunique() / training.item.nunique())
    audiences = training.groupby("item").user.agg(set)
    shares = audiences.map(len) / training.user.nunique()
    assert report["test/novelty@10"] == pytest.approx(-np.log2(shares[lists.explode()]).mean())
    cosines = [
        len(a & b) / (len(a) * len(b)) ** 0.5
        for items in lists
        for a, b in itertools.combinations(audiences[items], 2)
    ]
    assert report["test/diversity@10"] == pytest.approx(1 - np.mean(cosines), abs=1e-5)

    is_new = test.user > 900
    for name, part in ("known_users", test[~is_new]), ("new_users", test[is_new]):
        alone = recmodels.evaluate(model, part, relevant_from=4)
        for metric in "rmse", "mae", "ndcg@10", "mrr@10", "users", "rows":
            assert report[f"test/{name}/{metric}"] == pytest.approx(alone[f"test/{metric}"])
    assert report["test/new_users/users"] == 2

    each = recmodels.evaluate(model, test, per_user=True, k=(3, 10), relevant_from=4).set_index("user")
    np.testing.assert_allclose(each["recall@10"][liked.index], recalls)
    assert each["ndcg@3"].mean() == pytest.approx(
        recmodels.evaluate(model, test, k=3, relevant_from=4)["test/ndcg@3"]
    )
    assert each.known.sum() == len(each) - 2
    for name, key in ("bias", "rmse"), ("popular", "ndcg@10"):
        yardstick = recmodels.evaluate(recmodels.fit(name, training), test, relevant_from=4)
        assert report[f"test/{name}/{key}"] == pytest.approx(yardstick[f"test/{key}"])


def test_a_k_past_the_catalogue_ranks_everything():
    frame = recmodels.generate(users=30, items=20, ratings=300).to_frame()
    model = recmodels.fit("ease", frame[frame.index % 5 > 0])
    huge, whole = (recmodels.evaluate(model, frame[::5], k=k) for k in (10**9, 20))
    assert huge["test/ndcg@1000000000"] == whole["test/ndcg@20"]
    assert huge["test/precision@1000000000"] * 10**9 == pytest.approx(whole["test/precision@20"] * 20)
