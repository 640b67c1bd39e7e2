import numpy as np
import pandas as pd
import pytest
import torch

import recmodels
from recmodels.cluster.kmeans import kmeans
from recmodels.data.preparation import folds
from recmodels.data.splits import Split
from recmodels.models.registry import recipe
from recmodels.ops.tiles import tile_budget
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop

DATA = recmodels.generate(users=150, items=90, ratings=4000)
FRAME = DATA.to_frame()


@pytest.fixture(scope="module")
def model():
    return recmodels.fit("svdpp", DATA, epochs=15)


def test_ids_come_back_as_given():
    items = ["008", "08", "8", "NA", "9007199254740995", "=2+2"]
    model = recmodels.fit(
        "bias", pd.DataFrame({"user": [1, 1, 1, 2, 2, 2], "item": items, "rating": range(6)})
    )
    lists = model.recommend([1, "2"])
    assert set(lists.item) == set(items)
    assert lists.user.tolist() == [1, 1, 1, 2, 2, 2]


def test_predict_keeps_rows_order_and_index(model):
    pairs = FRAME.iloc[[9, 3, 9, 700]]
    predicted = model.predict(pairs)
    pd.testing.assert_frame_equal(predicted[["user", "item"]], pairs[["user", "item"]])
    assert list(predicted.columns) == ["user", "item", "score", "source", "std"]


def test_held_out_rows_are_never_recommended_even_to_an_untrained_user():
    late = pd.DataFrame(
        {"user": 999, "item": FRAME.item.unique()[:40], "rating": 4.0, "time": FRAME.time.max()}
    )
    frame = pd.concat([FRAME, late])
    fold = next(folds(recmodels.read(frame), Split(kind="temporal")))
    model = fit_fold(recipe("bias"), fold, Loop(), torch.device("cpu"))
    lists = model.recommend(k=100)
    assert lists.merge(frame, on=["user", "item"]).empty
    assert set(lists[lists.user == 999].source) == {"fallback"}
    assert recmodels.evaluate(model, fold.test)["test/recall@10"] > 0


def test_ranking_by_rating_follows_predict(model):
    lists = model.recommend([1, 2], rank_by="rating")
    np.testing.assert_allclose(lists.score, model.predict(lists[["user", "item"]]).score, atol=1e-5)
    assert lists["rank"].tolist() == [*range(1, 11)] * 2


def test_candidates_and_exclusions(model):
    best = model.recommend(1, k=6).item.tolist()
    assert model.recommend(1, k=4, exclude=best[:2]).item.tolist() == best[2:]
    assert model.recommend(1, candidates=[*best[3:], "nothing"], exclude=best[4]).item.tolist() == [
        best[3],
        best[5],
    ]
    assert model.recommend(1, candidates=[]).empty
    assert model.recommend([]).empty


@pytest.mark.parametrize(("strategy", "combine"), [("average", "mean"), ("least_misery", "min")])
def test_a_group_combines_its_members_ratings_over_items_that_none_has_seen(model, strategy, combine):
    members = [1, 2, 3]
    unseen = sorted(set(FRAME.item) - set(FRAME[FRAME.user.isin(members)].item))
    pairs = pd.MultiIndex.from_product([members, unseen], names=["user", "item"]).to_frame(index=False)
    expected = model.predict(pairs).groupby("item").score.agg(combine)
    with tile_budget(5000):
        found = (
            model.recommend_group(members, k=100, strategy=strategy, rank_by="rating").set_index("item").score
        )
    np.testing.assert_allclose(found.sort_index(), expected, atol=0.05)
    assert len(model.recommend_group(members, k=100, include_seen=True)) == FRAME.item.nunique()


def test_a_group_of_one_gets_that_users_list(model):
    pd.testing.assert_frame_equal(
        model.recommend_group([5, 5]), model.recommend(5).drop(columns=["user", "source"])
    )


def test_an_unknown_member_counts_as_an_average_user_and_is_named(model, caplog):
    assert len(model.recommend_group([1, "stranger"])) == 10
    assert "'stranger'" in caplog.text


def test_each_discovered_group_gets_its_members_list():
    model = recmodels.fit("kmeans_knn", DATA, clusters=3)
    lists = model.recommend_group(include_seen=True)
    for group, members in model.groups().groupby("group").user:
        assert (
            lists[lists.group == group].item.tolist()
            == model.recommend_group(members, include_seen=True).item.tolist()
        )


@pytest.mark.parametrize(
    "name", ["svdpp", "r_crbm", "crbm", "hybrid", "ease", "ials", "item_knn", "user_knn", "wpa_fcm"]
)
def test_a_history_gets_much_the_same_list_as_the_trained_user(name):
    model, history = recmodels.fit(name, DATA, trainer={"max_epochs": 15}), FRAME[FRAME.user <= 20]
    folded = model.recommend_from_history(history.assign(user=history.user + 1000))
    folded["user"] -= 1000
    assert folded.merge(history, on=["user", "item"]).empty
    assert len(folded.merge(model.recommend(history.user.unique()), on=["user", "item"])) > 0.75 * len(folded)


@pytest.mark.parametrize("items", [[], ["nothing", "nowhere"]])
def test_an_empty_or_unknown_history_falls_back_and_says_so(model, items, caplog):
    lists = model.recommend_from_history(pd.DataFrame({"item": items, "rating": 4}))
    assert lists.item.tolist() == model.recommend("nobody").item.tolist()
    assert set(lists.source) == {"fallback"}
    assert "No known item" in caplog.text


def test_reasons_are_the_history_items_with_the_largest_weights():
    model = recmodels.fit("ease", DATA)
    weights = model.factors()["weights"]
    weights = weights[weights.from_item.isin(FRAME[FRAME.user == 4].item)]
    for row in model.recommend(4, k=3, explain=2).itertuples():
        assert [row.because_1, row.because_2] == weights[weights.item == row.item].nlargest(
            2, "weight"
        ).from_item.tolist()
    assert model.recommend("nobody", explain=1).because_1.isna().all()


@pytest.mark.parametrize("name", ["ease", "ials", "dpf"])
def test_the_only_item_of_a_history_is_the_reason_for_every_item_that_it_gives_a_score(name):
    model = recmodels.fit(name, DATA)
    rarest = FRAME.item.value_counts().index[-1]
    lists = model.recommend_from_history(pd.DataFrame({"item": [rarest]}), k=90, explain=1)
    assert lists.score[0] > 0
    assert lists.because_1.fillna(-1).tolist() == np.where(lists.score > 0, rarest, -1).tolist()


def test_similar_items_are_the_nearest_by_cosine(model):
    factors = model.factors()["items"].set_index("item").filter(regex=r"^f")
    unit = factors.div(np.linalg.norm(factors, axis=1), axis=0)
    assert model.similar(7, k=5).item.tolist() == (unit @ unit.loc[7]).drop(7).nlargest(5).index.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.recommend(1, k=0), "k must be above 0"),
        (lambda model: model.recommend(1, k=2.5), "k must be a whole number"),
        (lambda model: model.recommend(FRAME), "users takes an id or a list of ids, not a DataFrame"),
        (lambda model: model.recommend_group({1: 2}), "members takes an id"),
        (lambda model: model.similar({1: 2}), "item takes an id or a list of ids"),
        (lambda model: model.save(7), "folder must be"),
        (lambda model: model.export("out", format="xml"), "format must be 'parquet'"),
        (lambda model: model.user_indices([1, "nobody"]), "user 'nobody' was not in training"),
        (lambda model: recmodels.evaluate("run", FRAME), "recommender must be a Recommender"),
        (lambda model: recmodels.fit("svdpp", [1, 2]), "list"),
        (lambda model: recmodels.fit(FRAME, "svdpp"), "model must be"),
        (
            lambda model: recmodels.fit("svdpp", DATA, trainer={"callbacks": [print]}),
            "callbacks must be a Callback",
        ),
        (lambda model: recmodels.fit("ials", DATA, rank=10**5), "needs about .* Lower model.rank"),
        (lambda model: recmodels.generate(users="many"), "users must be a whole number"),
        (lambda model: kmeans(np.zeros((5, 2)), 2), "points must be a Tensor, not a ndarray"),
        (lambda model: model.recommend(1, rank_by="price"), "rank_by must be 'relevance' or 'rating'"),
        (lambda model: model.recommend_group([]), "at least one member"),
        (lambda model: model.recommend_group([1], strategy="vote"), "strategy must be"),
        (lambda model: recmodels.fit("svdpp", DATA, exposure="eas"), "exposure 'eas'"),
        (lambda model: recmodels.fit("svdpp", DATA, exposure={"rnak": 3}), "setting 'rnak'"),
        (lambda model: model.similar("nothing"), "was not in training"),
        (lambda model: model.groups(), "finds no groups"),
        (lambda model: recmodels.fit("svdpp", FRAME[["user", "item"]]), "For clicks, use hybrid"),
        (lambda model: recmodels.fit("svdpp", DATA, rank=0), "rank must be at least 1"),
        (lambda model: recmodels.fit("svdpp", DATA, rank="big"), "rank must be a whole number"),
        (lambda model: recmodels.fit("svdpp", DATA, rank=10**5), "needs about .* Lower model.rank"),
    ],
)
def test_mistakes_are_named(model, call, message):
    with pytest.raises(recmodels.UserError, match=message):
        call(model)
