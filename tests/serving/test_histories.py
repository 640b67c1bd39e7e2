"""Histories in their order, bare clicks, buying again, and the lists of newcomers."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recmodels
from recmodels.data.events import canonical
from recmodels.data.histories import Histories
from recmodels.data.indexed import Rows
from recmodels.data.preparation import folds
from recmodels.data.splits import Split
from recmodels.models.hybrid.fixed_weights import fix_weights

FRAME = recmodels.generate(users=150, items=90, ratings=4000).to_frame()
PLAYS = pd.concat([FRAME, FRAME[::3], FRAME[::7]]).drop(columns="rating")


@cache
def fitted(name, clicks=False):
    return recmodels.fit(name, PLAYS if clicks else FRAME, trainer={"max_epochs": 10})


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=12))
def test_steps_back_count_the_later_entries_of_a_row(entries):
    users, places = torch.tensor(entries).T
    events = Rows(users, torch.arange(len(users)), times=(places - 2) * 10**17)
    histories = Histories.of(canonical(events, 12), (4, 12), adds_repeats=True)
    expected = [sum(u == user and p > place for u, p in entries) for user, place in entries]
    assert histories.n_later_entries().tolist() == [expected[item] for item in histories.columns]


@pytest.mark.parametrize(("name", "clicks"), [("hybrid", False), ("hybrid", True), ("ease", True)])
def test_a_trained_users_rows_as_a_history_give_that_users_list(name, clicks):
    model, rows = fitted(name, clicks), PLAYS if clicks else FRAME
    found = model.recommend_from_history(rows[rows.user == 7].drop(columns="user"))
    np.testing.assert_allclose(found.score, model.recommend(7).score, atol=1e-4)


def test_a_known_users_new_click_stands_at_its_time_or_else_last():
    users, times = np.arange(300).repeat(8), np.tile(np.arange(8), 300)
    walks = pd.DataFrame({"user": users, "item": (users + times) % 60, "time": 10**9 + 8 * users + times})
    model = recmodels.fit("hybrid", walks[times < 7])
    fix_weights(model.model.ranker, "last")
    assert model.recommend(0, k=1).item.tolist() == [7]

    def score(**history):
        return model.recommend_from_history(pd.DataFrame(history), candidates=[31]).score[0]

    in_order = 10**9 + np.arange(8)
    latest, earliest = (score(item=items, time=in_order) for items in ([*range(7), 30], [30, *range(7)]))
    assert latest > earliest + 0.5
    assert score(user=0, item=[30]) == score(user=0, item=[30], time=10**9 + 7) == pytest.approx(latest)
    assert score(user=0, item=[30], time=10**9 - 1) == pytest.approx(earliest)


@pytest.mark.parametrize("name", ["svdpp", "r_crbm", "item_knn"])
def test_bare_clicks_give_a_rating_model_much_the_same_list(name):
    model, history = fitted(name), FRAME[FRAME.user <= 20].assign(user=lambda rows: -rows.user)
    bare, rated = (
        model.recommend_from_history(history.drop(columns="rating")),
        model.recommend_from_history(history),
    )
    assert set(bare.source) == {"model"}
    assert bare.merge(history, on=["user", "item"]).empty
    assert len(bare.merge(rated, on=["user", "item"])) > 0.5 * len(bare)


def test_a_bare_click_on_a_rated_item_keeps_the_rating():
    model, own = fitted("svdpp"), FRAME[FRAME.user == 7].sort_values("time", kind="stable")[-1:]
    pd.testing.assert_frame_equal(
        model.recommend_from_history(own[["user", "item"]]), model.recommend_from_history(own)
    )


def test_seen_items_can_be_included():
    model, history = fitted("svdpp"), FRAME[FRAME.user == 7]
    for lists in (
        model.recommend(7, k=100, include_seen=True),
        model.recommend_from_history(history, k=100, include_seen=True),
    ):
        assert set(lists.item) == set(FRAME.item)


@pytest.mark.parametrize("name", ["svdpp", "hybrid", "ease", "ials", "trending"])
def test_a_newcomer_gets_what_is_current(name):
    users = np.arange(1500)
    rows = pd.DataFrame(
        {"user": users, "item": np.maximum(users // 100 - 5, 0), "rating": 4.0, "time": 10**9 + users}
    )
    assert recmodels.fit(name, rows, trainer={"max_epochs": 5}).recommend("new", k=1).item.tolist() == [9]


def test_trending_is_a_yardstick_only_where_there_are_times():
    train, test = FRAME[500:], FRAME[:500]
    dated, undated = (
        recmodels.fit("bias", rows, exposure="none") for rows in (train, train.drop(columns="time"))
    )
    expected = recmodels.evaluate(recmodels.fit("trending", train), test)["test/ndcg@10"]
    assert recmodels.evaluate(dated, test)["test/trending/ndcg@10"] == expected
    assert "test/trending/ndcg@10" not in recmodels.evaluate(undated, test)


def test_held_out_rows_are_cut_as_the_test_rows_were():
    ordered = FRAME.sort_values("time")
    last = ordered.groupby("user").tail(1)

    def cut(train, test=None, kind="random"):
        return next(
            folds(
                recmodels.read(train), Split(kind=kind), test=None if test is None else recmodels.read(test)
            )
        ).training.cut

    assert [cut(FRAME, kind=kind) for kind in ("random", "kfold", "temporal", "last", "none")] == [
        "random",
        "random",
        "temporal",
        "last",
        "temporal",
    ]
    assert cut(FRAME.drop(columns="time"), kind="none") == "random"
    assert cut(ordered[:3000], ordered[3000:]) == "temporal"
    assert cut(ordered.drop(last.index), last) == "last"
    assert cut(ordered.drop(ordered.index[::5]), ordered[::5]) == "random"
