"""Kinds of event and repeats: from a file, through the splits, to the rows that are trained and tested on."""

import numpy as np
import pandas as pd
import pytest

import recmodels
from recmodels import UserError, read
from recmodels.data.preparation import folds
from recmodels.data.splits import Split

LOG = "user,item,Event Type\nann,a,View\nann,a,buy\nbo,b,view\nbo,a,\n"


def funnel(seed=0):
    """Each purchase is viewed an hour before and an hour after."""
    random = np.random.default_rng(seed)
    buys = pd.DataFrame(
        {"user": np.arange(60).repeat(8), "item": random.integers(40, size=480)}
    ).drop_duplicates()
    buys = buys.assign(time=10**9 + 10**5 * random.permutation(len(buys)), event="buy")
    views = [buys.assign(time=buys.time + shift, event="view") for shift in (-3600, 3600)]
    return pd.concat([buys, *views], ignore_index=True)


def trained_events(fold):
    catalogue, events = fold.catalogue, fold.catalogue.log.learned().events
    columns = {"user": catalogue.users.take(events.users), "item": catalogue.items.take(events.items)}
    return pd.DataFrame(columns | {"event": np.array(catalogue.log.kinds.names)[events.kinds]})


def test_kinds_are_read_in_any_case_and_listed(tmp_path):
    (path := tmp_path / "log.csv").write_text(LOG)
    data = read(path)
    assert data.to_frame().event.tolist() == ["view", "buy", "view", "unnamed"]
    assert "buy (1), unnamed (1), view (2). Every kind counts" in repr(data)
    assert read(path, target="BUY").kinds.targets == ("buy",)
    with pytest.raises(UserError, match=r"'bye'.*buy"):
        read(path, target=["bye"])
    with pytest.raises(UserError, match="needs a column of the kinds"):
        read(path, target=["buy"], columns={"event": None})


def test_kinds_may_be_numbers_and_a_column_of_ids_is_none():
    rows = pd.DataFrame({"user": 1, "item": range(200), "behavior": [1, 4] * 100, "event": range(200)})
    assert read(rows.drop(columns="event"), target=[4]).kinds.others == ("1",)
    assert not read(rows.drop(columns="behavior")).kinds


def test_only_the_target_kinds_need_a_rating():
    rows = pd.DataFrame(
        {"user": 1, "item": [1, 2, 3], "rating": [None, 4, 0], "event": ["view", "rate", "view"]}
    )
    assert "1 rating," in repr(data := read(rows, target=["rate"]))
    assert data.rows.ratings.isnan().tolist() == [True, False, True]
    with pytest.raises(UserError, match="name those in target="):
        read(rows)
    with pytest.raises(UserError, match="not a finite number"):
        read(rows, target=["view"])


@pytest.mark.parametrize("kind", ["temporal", "last", "random"])
def test_a_split_tests_targets_and_keeps_only_the_views_that_came_before_them(kind):
    data = read(funnel(), target=["buy"])
    fold = next(folds(data, Split(kind=kind), every_kind=True))
    test, trained = fold.test.to_frame(), trained_events(fold)
    assert set(test.event) == {"buy"}
    of_tested_pairs = trained.merge(test[["user", "item"]])
    assert set(of_tested_pairs.event) == {"view"} and not of_tested_pairs.duplicated().any()
    assert len(of_tested_pairs) == (1 if kind == "temporal" else len(test))
    assert fold.catalogue.seen.n_entries == (trained.event == "buy").sum()
    past, future = recmodels.split(data, kind)
    assert (len(past), len(future)) == (len(trained), len(test))


def test_a_real_order_keeps_the_view_of_the_same_day():
    rows = pd.DataFrame({"user": 1, "item": [1, 2, 2, 3], "event": ["buy", "view", "buy", "view"]})
    rows["time"] = ["2024-01-01", *["2024-01-02"] * 3]
    for ordered, expected in (True, [1, 2]), (False, [1]):
        fold = next(folds(read(rows, target="buy", ordered=ordered), Split(kind="last"), every_kind=True))
        assert trained_events(fold).item.tolist() == expected


def test_the_side_table_is_one_more_kind_and_its_undated_rows_give_no_dated_test_row_away():
    rows = funnel()
    buys, views = (rows[rows.event == kind].drop(columns="event") for kind in ("buy", "view"))
    for events, n_kept in (views, 1), (views.drop(columns="time"), 0):
        fold = next(folds(read(buys, events=events), Split(kind="last"), every_kind=True))
        trained = trained_events(fold)
        assert set(trained.event) == {"unnamed", "browsed"}
        assert len(trained.merge(fold.test.to_frame()[["user", "item"]])) == n_kept * len(fold.test)


def test_a_model_of_targets_alone_gets_no_user_or_item_that_has_only_views():
    rows = pd.concat(
        [funnel(), pd.DataFrame({"user": [99], "item": [99], "time": [10**9], "event": ["view"]})]
    )
    shapes = [
        next(folds(read(rows, target="buy"), every_kind=every)).training.shape for every in (False, True)
    ]
    assert shapes == [(60, 40), (61, 41)]


@pytest.mark.parametrize("kind", ["temporal", "random"])
def test_repeats_are_tested_only_if_asked_for_and_a_run_says_what_it_leaves_out(kind):
    data = read(funnel().assign(item=lambda rows: rows.item % 4).drop(columns="event"))
    without, with_repeats = (
        next(folds(data, Split(kind=kind), repeats=repeats)) for repeats in (False, True)
    )
    assert "set repeats=true" in without.notes[-1] and not with_repeats.notes
    assert len(with_repeats.test) > 2 * len(without.test)
    assert with_repeats.overlap_rows == 0
