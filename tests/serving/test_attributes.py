"""A column's type holds from training through saving, updates and conditions."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import recmodels
from recmodels.serving.recommender import Recommender

RATINGS = recmodels.generate(users=30, items=12, ratings=200, side_tables=False).to_frame().query("item <= 6")
ITEMS = pd.DataFrame(
    {
        "item": range(1, 9),  # the last two have no rows
        "title": [f"Film {number}" for number in range(1, 9)],
        "genre": ["Comedy, Drama", "Comedy, War", "Comedy", "Comedy", "Drama", "War", "War", "Drama"],
        "released": [f"{day}.0{day - 12}.{2006 + day}" for day in range(13, 21)],
        "price": ["4,50 €", "12,00 €", "19,99 €", "30,25 €", "1.041,00 €", "unknown", "5,00 €", "6,00 €"],
        "dept": [11, 11, 42, 42, 23, 23, 11, 42],
        "city": ["Salem, OR", "Salem, MA", "Bend, OR", "Bend, OR", "Salem, OR", "Salem, MA", "OR", ""],
    }
)
USERS = pd.DataFrame({"user": range(1, 33), "age": range(20, 52), "town": ["x", "y"] * 16})


@cache
def fitted(name="svdpp", described=True):
    sides = {"items": ITEMS, "users": USERS, "item_types": {"dept": "category"}} if described else {}
    return recmodels.fit(name, recmodels.read(RATINGS, **sides), trainer={"max_epochs": 3}, device="cpu")


def reloaded(model, folder):
    model.save(folder)
    return recmodels.load(folder)


def kept(model, where):
    items = model.catalogue.items.strings
    return sorted(model.recommend(1, k=99, where=where, candidates=items, include_seen=True).item)


def assert_same_scores(model, other):
    options = {"k": 99, "candidates": other.catalogue.items.strings, "include_seen": True}
    pairs = other.recommend(**options)
    np.testing.assert_allclose(model.recommend(**options).score, pairs.score, atol=1e-6)  # sums are reordered
    np.testing.assert_array_equal(*(one.predict(pairs[["user", "item"]]).score for one in (model, other)))


@pytest.mark.parametrize(
    ("where", "items"),
    [
        ("genre=Comedy", [1, 2, 3, 4]),
        ("Genre!=comedy|war", [5, 8]),
        ("released>=2022-01-01", [4, 5, 6, 7, 8]),
        ("released<=14.02.2020", [1, 2]),
        ("released<01.03.2021", [1, 2]),  # in the file's order of day and month
        ("released<=2020", [1, 2]),
        ("released=2021-03", [3]),
        ({"released": pd.Timestamp("2021-03-15")}, [3]),
        ("price<20", [1, 2, 3, 7, 8]),
        ("price=19.99", [3]),
        ("price>=1.000,00 €", [5]),
        ("dept=42", [3, 4, 8]),
        ("city=Salem, OR", [1, 5]),
    ],
)
def test_conditions_follow_the_saved_types(tmp_path, where, items):
    assert kept(reloaded(fitted(), tmp_path), where) == items


@pytest.mark.parametrize(
    ("where", "message"),
    [("released>soon", "holds dates"), ("released>7", "holds dates"), ("dept>20", "holds text")],
)
def test_a_value_of_another_type_is_refused(where, message):
    with pytest.raises(recmodels.UserError, match=message):
        kept(fitted(), where)


@pytest.mark.parametrize("is_read_first", [False, True])
def test_an_update_is_read_with_the_types_of_training(tmp_path, is_read_first):
    new = pd.DataFrame({"Item": [9], "Genre": ["Opera, Comedy"], "dept": [42], "price": ["1,25"]})
    model = reloaded(fitted(), tmp_path / "old")
    model = model.update(recmodels.read(RATINGS[:1], items=new)) if is_read_first else model.update(items=new)
    model = model.update(items=pd.DataFrame({"item": [9], "released": ["03.04.2030"]}))
    conditions = ["genre=Opera", "dept=42", "price=1.25", "released=2030-04-03"]
    assert kept(reloaded(model, tmp_path / "new"), conditions) == [9]


def test_new_ids_are_not_looked_for_in_a_column_of_small_numbers():
    model = fitted().update(items=pd.DataFrame({"item": [901, 902], "genre": "War", "stock": [2, 3]}))
    assert kept(model, "stock>0") == [901, 902]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"items": pd.DataFrame({"item": [1], "price": ["dear"]})}, "is no number"),
        ({"items": ITEMS, "item_types": {"dept": "number"}}, "dept has the type category"),
    ],
)
def test_an_update_cannot_change_a_type(options, message):
    with pytest.raises(recmodels.UserError, match=message):
        fitted().update(**options)


def test_an_update_with_some_columns_leaves_the_others():
    before = fitted()
    after = before.update(
        items=pd.DataFrame({"item": [1, 2], "price": [99, None]}),
        users=pd.DataFrame({"user": [1], "age": [70]}),
    )
    assert kept(after, "price<20") == [3, 7, 8]
    assert after.catalogue.titles == before.catalogue.titles
    for side, changed in ("item_attributes", "price"), ("user_attributes", "age"):
        old, new = (
            getattr(model.catalogue, side).drop(columns=changed).sort_index() for model in (before, after)
        )
        pd.testing.assert_frame_equal(new, old, check_index_type=False)
    retitled = before.update(items=pd.DataFrame({"item": [2], "title": ["Other (1999)"]}))
    assert retitled.catalogue.titles[:3] == ["Film 1", "Other (1999)", "Film 3"]
    assert retitled.catalogue.item_attributes.equals(before.catalogue.item_attributes)


@pytest.mark.parametrize(
    ("name", "described"), [("svdpp", True), ("svdpp", False), ("hybrid", True), ("ease", False)]
)
def test_a_new_column_filters_and_moves_no_score(tmp_path, name, described):
    before = fitted(name, described)
    stock = pd.DataFrame({"item": range(1, 7), "in_stock": ["yes", "no"] * 3})
    after = reloaded(before.update(items=stock, users=USERS[["user"]].assign(plan=["a", "b"] * 16)), tmp_path)
    assert kept(after, "in_stock=yes") == kept(after, {"in_stock": True}) == [1, 3, 5]
    assert_same_scores(after, before)
    after = after.update(items=stock.assign(in_stock=1))
    assert kept(after, "in_stock=no") == []
    assert_same_scores(after, before)
    new = pd.DataFrame({"item": [9], "genre": ["War"], "in_stock": ["no"]})
    assert_same_scores(after.update(items=new), before.update(items=new))


@pytest.mark.parametrize("name", ["svdpp", "hybrid", "ials"])
def test_the_same_table_again_moves_no_score(tmp_path, name):
    table = pd.concat([ITEMS[1:], ITEMS[:1].assign(item=9), ITEMS[:1].assign(genre="War")])
    once = reloaded(fitted(name).update(items=table, users=USERS), tmp_path).update(
        RATINGS[:20].assign(user=77)
    )
    assert 9 in kept(once, "genre=Comedy")
    assert_same_scores(once.update(items=table, users=USERS), once)


def test_a_changed_attribute_moves_an_item_with_no_rows():
    pair = pd.DataFrame({"user": [1], "item": [7]})
    changed = fitted().update(items=pd.DataFrame({"item": [7], "genre": ["Comedy"]}))
    assert changed.predict(pair).score[0] != fitted().predict(pair).score[0]


def test_vectors_in_an_update_must_be_whole():
    vectors = pd.DataFrame({"item": range(1, 7), "e": np.random.default_rng(0).normal(size=(6, 5)).tolist()})
    model = recmodels.fit("ials", recmodels.read(RATINGS, items=vectors), trainer={"max_epochs": 1})
    assert "9" in model.update(items=vectors[:1].assign(item=9)).catalogue.items.strings
    with pytest.raises(recmodels.UserError, match="have 4 numbers, and the model's have 5"):
        model.update(items=pd.DataFrame({"item": [9], "e": [[0.5] * 4]}))


def test_a_table_with_no_types_filters_and_takes_updates_as_in_format_2():
    table = pd.DataFrame(
        {
            "genre:token_seq": ["Comedy, Drama", "Comedy| War", "Comedy", "Comedy", "War", "Comedy, Drama"],
            "released": [2019.04, 2020.12, 2021.2, 2022.29, 2023.38, 2024.46],
            "price": np.float32([4.5, 12, 19.99, 30, 41, 99]).astype(float),
        },
        list("123456"),
    )
    model = Recommender("svdpp", fitted().scorer, replace(fitted().catalogue, item_attributes=table))
    assert kept(model, "genre:token_seq=Comedy") == [2, 3, 4]
    assert kept(model, ["released>=2021", "price<=19.99"]) == [3]
    new = {"item": [9], "genre:token_seq": ["Comedy, Drama"], "released": ["2030-07-01"]}
    model = model.update(items=pd.DataFrame(new))
    assert kept(model, "genre:token_seq=Comedy, Drama") == [1, 6, 9]
    assert kept(model, ["released>2030.4", "released<2030.6"]) == [9]
