"""Conditions on attributes, lists for households, descriptions of groups, and ONNX."""

import json
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import recmodels
from recmodels.data.generator import generate_with_truth

DATA, TRUTH = generate_with_truth(200, 300, 8000, groups=3, overlap=0)
FRAME = DATA.to_frame()
ITEMS = pd.DataFrame(
    {
        "item": DATA.items.strings.astype(int),
        "genres": np.array(["Comedy|Drama", "Drama", "War"])[TRUTH.item_groups],
        "year": 1950 + np.arange(len(DATA.items)) % 70,
    }
)
CAMPS = pd.Series(TRUTH.user_groups[:, 0], DATA.users.strings.astype(int))


@cache
def fitted(name="svdpp", **settings):
    users = pd.DataFrame({"user": CAMPS.index, "town": np.array(["x", "y", "z"])[CAMPS]})
    return recmodels.fit(
        name,
        recmodels.read(FRAME, items=ITEMS, users=users, tags=DATA.tags),
        trainer={"max_epochs": 20},
        **settings,
    )


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ("genres=comedy", "genres == 'Comedy|Drama'"),
        ({"genres": ["Comedy", "War"]}, "genres != 'Drama'"),
        (["genres != Drama", "year>=1990"], "genres == 'War' and year >= 1990"),
        ({"year": 1960}, "year == 1960"),
    ],
)
def test_where_keeps_the_items_that_meet_every_condition(where, query):
    whole = fitted().recommend(1, k=300)
    assert (
        fitted().recommend(1, k=300, where=where).item.tolist()
        == whole.merge(ITEMS.query(query)).item.tolist()
    )
    assert set(fitted().similar(1, where=where).item) <= set(ITEMS.query(query).item)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("genre=War", "attribute 'genre'"),
        ("genres=Wars", "'Wars'"),
        ("genres>3", "holds text"),
        ("year=old", "holds numbers"),
        ("War", "is like genres=Comedy"),
    ],
)
def test_a_wrong_condition_is_named(where, message):
    with pytest.raises(recmodels.UserError, match=message):
        fitted().recommend(1, where=where)


def test_fair_serves_the_member_whom_the_average_neglects():
    household = [*CAMPS[CAMPS == 0].index[:3], CAMPS[CAMPS == 1].index[0]]
    favourites = fitted().recommend(household, k=50).groupby("user").item.agg(set)

    def served(**options):
        items = set(fitted().recommend_group(household, **options).item)
        return np.array([len(items & favourites[member]) for member in household])

    assert np.ptp(served(strategy="fair")) < np.ptp(served()) / 2
    for strategy in "average", "fair":
        assert served(strategy=strategy, weights={household[3]: 20})[3] > served(strategy=strategy)[3]


def test_weights_and_each_members_score():
    lists = fitted().recommend_group([1, 2], rank_by="rating", weights=[3, 1], member_scores=True)
    np.testing.assert_allclose(
        lists.score_2, fitted().predict(lists[["item"]].assign(user=2)).score, atol=1e-5
    )
    inside = lists[lists[["score_1", "score_2"]].max(axis=1) < 5]
    np.testing.assert_allclose(inside.score, (3 * inside.score_1 + inside.score_2) / 4, atol=1e-4)
    for weights in [1], [1, 0], {3: 1}:
        with pytest.raises(recmodels.UserError, match="weights"):
            fitted().recommend_group([1, 2], weights=weights)


def test_each_group_is_described_by_what_was_planted_in_it():
    model = fitted("wpa_fcm", clusters=3)
    homes = model.groups().drop_duplicates("user")
    for row in model.describe_groups(k=3).itertuples():
        camp = CAMPS[homes[homes.group == row.group].user].mode()[0]
        assert row.members.startswith(f"town={'xyz'[camp]} ")
        items = [int(label.split()[0]) for label in row.items.split("; ")]
        assert (TRUTH.item_groups[DATA.items.find(items)] == camp).sum() >= 2
        assert row.attributes and row.size == (model.groups().group == row.group).sum()


@pytest.mark.parametrize(
    "name",
    ["svdpp", "ials", "dpf", "tucker", "dgd", "crbm", "r_crbm", "svdpp-lopsided"],
)
def test_onnx_gives_what_predict_does(name, tmp_path):
    rows = FRAME[:1500].assign(rating=FRAME.rating >= 2) if "-" in name else FRAME[:1500]
    model = recmodels.fit(name.partition("-")[0], rows, exposure="none", trainer={"max_epochs": 4})
    model.export(tmp_path, "onnx")
    assert "model.onnx" in json.loads((tmp_path / "export.json").read_text())["files"]
    assert b"recmodels/" not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    ids = {side: pd.read_parquet(tmp_path / f"{side}s.parquet")[side].to_numpy() for side in ("user", "item")}
    for count in 1, 500:
        places = {
            side: np.random.default_rng(count).integers(len(known), size=count) for side, known in ids.items()
        }
        (scores,) = session.run(["scores"], {f"{side}s": rows for side, rows in places.items()})
        expected = model.predict(pd.DataFrame({side: ids[side][rows] for side, rows in places.items()})).score
        np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=1e-4)


def test_a_model_that_needs_whole_histories_has_no_onnx_form(tmp_path):
    with pytest.raises(recmodels.UserError, match="no ONNX form"):
        fitted("ease").export(tmp_path, "onnx")


@pytest.mark.parametrize("name", ["dgd", "kmeans_svdpp", "wpa_fcm"])
def test_a_newcomer_is_placed_where_the_user_with_their_history_is(name):
    model, history = fitted(name, clusters=3), FRAME[FRAME.user <= 60]
    unknown = pd.DataFrame({"user": [-99], "item": 9999, "rating": 3, "time": FRAME.time.max()})
    placed = model.groups(pd.concat([history.assign(user=-history.user), unknown])).set_index("user").group
    homes = model.groups().drop_duplicates("user").set_index("user").group
    assert pd.isna(placed[-99])
    assert np.mean([placed[-user] == homes[user] for user in range(1, 61)]) > 0.8
