"""The order of a file's rows changes nothing, unless it is declared real."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recmodels
from tests.support import preset_cases

DATA = recmodels.generate(users=60, items=40, ratings=900, seed=3)
_ROWS = DATA.to_frame()
# Most rows share their month with others, and some pairs have two ratings in one month.
ROWS = pd.concat([_ROWS, _ROWS[::9].assign(rating=3.0)], ignore_index=True)
ROWS["time"] = ROWS.time.dt.to_period("M").dt.start_time
SIDES = {"tags": DATA.tags, "trust": DATA.trust, "genome": DATA.genome, "events": DATA.tags[["user", "item"]]}


def state(name, rows, **options):
    data = recmodels.read(rows, **options)
    exposure = "auto" if name == "svdpp" else "none"
    return recmodels.fit(
        name, data, trainer={"max_epochs": 2}, exposure=exposure, device="cpu"
    ).scorer.state_dict()


@cache
def unshuffled(name):
    return state(name, ROWS, **SIDES)


@pytest.mark.parametrize("name", preset_cases())
@settings(max_examples=2)
@given(st.integers(0, 2**31))
def test_shuffling_the_files_changes_nothing(name, seed):
    rows, *sides = (table.sample(frac=1, random_state=seed) for table in (ROWS, *SIDES.values()))
    found = state(name, rows, **dict(zip(SIDES, sides, strict=True)))
    torch.testing.assert_close(found, unshuffled(name), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["hybrid", "svdpp", "ease"])
def test_one_date_on_every_row_is_no_date(name):
    dated, undated = (
        recmodels.fit(name, rows, trainer={"max_epochs": 2}, device="cpu").recommend()
        for rows in (ROWS.sort_values("item").assign(time="2024-05-01"), ROWS.drop(columns="time"))
    )
    pd.testing.assert_frame_equal(dated, undated, check_exact=True)


def walks():
    """300 users each walk 8 steps round a ring of 60 items. Returns the rows, and their next items."""
    users, steps = np.arange(300).repeat(8), np.tile(np.arange(8), 300)
    return pd.DataFrame({"user": users, "item": (users + steps) % 60}), (np.arange(300) + 8) % 60


@pytest.mark.parametrize("kind", ["no times", "equal times", "lists"])
def test_a_declared_order_is_learned_and_holds_for_histories_and_updates(kind, tmp_path):
    rows, expected = walks()
    options = {}
    if kind == "equal times":
        rows["time"] = 1_700_000_000 + rows.user
    elif kind == "lists":
        lines = [" ".join(map(str, [user, *own.item])) for user, own in rows.groupby("user")]
        rows, options = tmp_path / "lists.txt", {"layout": "lists"}
        rows.write_text("\n".join(lines))

    def hit_rate(model):
        return (model.recommend(range(300), k=1).item == expected).mean()

    assert hit_rate(recmodels.fit("hybrid", recmodels.read(rows, **options))) < 0.7  # either end of a walk
    recmodels.fit("hybrid", recmodels.read(rows, ordered=True, **options)).save(tmp_path / "model")
    model = recmodels.load(tmp_path / "model")
    assert hit_rate(model) > 0.95
    for items, best in ([10, 11, 30, 31], 32), ([30, 31, 10, 11], 12):
        history = pd.DataFrame({"user": 999, "item": items})
        assert model.recommend_from_history(history, k=1).item[0] == best
        assert model.update(history).recommend(999, k=1).item[0] == best


def test_weights_are_not_learned_from_a_few_users_many_rows():
    rng = np.random.default_rng(0)
    early = pd.DataFrame({"user": np.arange(100).repeat(10), "item": rng.integers(300, size=1000), "time": 1})
    late = pd.DataFrame({"user": np.arange(2).repeat(125), "item": np.arange(250), "time": 2})
    rows = recmodels.read(pd.concat([early, late]), time_format="s")
    weights = recmodels.fit("hybrid", rows, validation=late[:1].assign(item=299, time=10**9)).model.ranker
    assert not weights.of_users[1].any()  # these are 0 until they are learned
