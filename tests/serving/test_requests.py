"""Filters in every form, labels that are no clicks, and histories of known users."""

from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import recmodels

FRAME = recmodels.generate(users=40, items=30, ratings=400).to_frame()


@pytest.fixture(scope="module")
def model():
    return recmodels.fit("svdpp", FRAME, epochs=8)


def lists(frame):
    return frame.groupby("user").item.agg(list).to_dict()


def as_file(table, kind):
    table.to_csv("filter.csv", index=False)
    return kind("filter.csv")


TABLES = [
    lambda table: table,
    pa.table,
    lambda table: as_file(table, Path),
    lambda table: as_file(table, str),
]
FOR_ALL = [
    *TABLES,
    lambda table: table.item,
    lambda table: set(table.item),
    lambda table: table.item.to_numpy(),
]


@pytest.mark.parametrize("form", FOR_ALL)
def test_a_filter_of_items_applies_to_everyone(model, command, form):
    everything, chosen = model.recommend(k=99), pd.DataFrame({"item": [3, 5, 8, 999]})
    is_chosen = everything.item.isin(chosen.item)
    assert lists(model.recommend(k=99, candidates=form(chosen))) == lists(everything[is_chosen])
    assert lists(model.recommend(k=99, exclude=form(chosen))) == lists(everything[~is_chosen])


@pytest.mark.parametrize("form", [*TABLES, lists])
def test_a_filter_with_users_applies_to_each_alone(model, command, form):
    everything = model.recommend([1, 2, 3], k=99)
    is_chosen = (everything["rank"] <= 2) & (everything.user != 3)
    chosen = everything[is_chosen][["user", "item"]]
    assert lists(model.recommend([3, 2, 1], k=99, candidates=form(chosen))) == lists(chosen)
    assert lists(model.recommend([3, 2, 1], k=99, exclude=form(chosen))) == lists(everything[~is_chosen])


def test_filters_follow_new_users_group_members_and_the_command(model, command):
    history = pd.DataFrame({"user": ["p", "q"], "item": 4, "rating": 5})
    best = lists(model.recommend_from_history(history, k=2))["p"]
    assert lists(model.recommend_from_history(history, k=1, exclude={"p": best[0]})) == {
        "p": best[1:],
        "q": best[:1],
    }

    first, second = model.recommend_group([1, 2], k=2).item
    assert model.recommend_group([1, 2], k=1, exclude={2: [first], 3: [second]}).item.tolist() == [second]

    model.save("model")
    top = model.recommend([1, 2], k=2)
    Path("own.csv").write_text(f"user,item\n1,{top.item[0]}\n3,{top.item[2]}\n")
    printed = command("recommend", "model", "--user", 1, 2, "-k", 1, "--exclude", "own.csv").out
    assert pd.read_csv(StringIO(printed)).item.tolist() == top.item[1:3].tolist()


@pytest.mark.parametrize(
    "wrong", [[(1, 3)], np.ones((2, 2)), [True, False], {1: {2: 3}}, "absent.csv", print, [None]]
)
def test_any_other_filter_is_an_error(model, wrong):
    with pytest.raises(recmodels.UserError, match=r"^exclude\S* takes |absent.csv: no such file"):
        model.recommend(1, exclude=wrong)


@pytest.mark.parametrize("name", ["ease", "ials", "popular", "dpf", "dgd", "svdpp"])
@pytest.mark.parametrize("rejection", [0, -1])
def test_what_everyone_rejected_does_not_come_first(name, rejection):
    rows = [(user, "staple", 1) for user in "abcdez"] + [(user, "dud", rejection) for user in "abcde"]
    frame = pd.DataFrame([*rows, ("a", "hit", 1), ("b", "hit", 1)], columns=["user", "item", "label"])
    model = recmodels.fit(name, frame, **{"periods": 1} if name in ("dpf", "dgd") else {})
    for user in "z", "stranger":
        assert model.recommend(user, exclude="staple").item.tolist() == ["hit", "dud"]
    assert model.recommend("c").item.tolist() == ["hit"]


def test_a_rejection_in_a_history_is_no_click_but_is_seen():
    model = recmodels.fit("ease", FRAME)
    clicked = model.recommend_from_history(pd.DataFrame({"item": [4]}), k=99, exclude=[7])
    labelled = model.recommend_from_history(pd.DataFrame({"item": [4, 7], "label": [1, 0]}), k=99)
    pd.testing.assert_frame_equal(labelled, clicked)
    with pytest.raises(recmodels.UserError, match="no row has a value above 0"):
        recmodels.fit("ease", FRAME.assign(rating=0))


@pytest.mark.parametrize("name", ["svdpp", "ease"])
def test_a_known_users_history_adds_to_their_trained_one(name):
    frame = FRAME.drop(columns="time").astype({"user": str}).replace({"user": {"1": "new"}})
    model, trained = recmodels.fit(name, frame, trainer={"max_epochs": 8}), frame[frame.user == "new"]
    later = pd.DataFrame(
        {"item": [trained.item.iloc[0], model.recommend("new").item[0]], "rating": [1.0, 5.0]}
    )

    def served(history):
        return model.recommend_from_history(history)[["item", "score"]]

    joined = pd.concat([trained, later]) if name == "ease" else pd.concat([trained[1:], later])
    pd.testing.assert_frame_equal(served(later.assign(user="new")), served(joined.assign(user="x")))
    pd.testing.assert_frame_equal(
        served(later), served(later.assign(user="x"))
    )  # nobody, though called "new"
