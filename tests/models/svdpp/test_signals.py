"""Attributes, tags, trust and times, each on generated data that was planted for it."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest

import recmodels

RANDOM = np.random.default_rng(0)
USERS = pd.DataFrame({"user": range(400), "camp": RANDOM.choice(["north", "south"], 400)})
ITEMS = pd.DataFrame(
    {"item": range(300), "genres": RANDOM.choice(["a|b", "c"], 300), "year": RANDOM.uniform(1950, 2020, 300)}
)
CELLS = USERS.merge(ITEMS, how="cross").sample(2400, random_state=0)
CELLS["rating"] = (
    3
    + np.where((CELLS.camp == "north") == (CELLS.genres == "c"), 1, -1)
    + (CELLS.year - 1985) / 50
    + RANDOM.normal(0, 0.3, 2400)
)
TRAIN, TEST = (part[["user", "item", "rating"]] for part in (CELLS[400:], CELLS[:400]))


def fit(rows=TRAIN, **sides):
    return recmodels.fit(
        "svdpp", recmodels.read(rows, **sides), epochs=50, rank=3, exposure="none", device="cpu"
    )


def error(model, rows=TEST):
    return ((model.predict(rows).score - rows.rating) ** 2).mean() ** 0.5


@cache
def plain_error():
    return error(fit())


def tags():
    return pd.concat(
        [CELLS[400:][["user", "item"]].assign(tag=CELLS[column]) for column in ("camp", "genres")]
    )


def trust():
    return USERS.merge(USERS[:20].rename(columns={"user": "trusted"}))[["user", "trusted"]]


def vectors():
    meaning = np.column_stack([ITEMS.genres == "c", ITEMS.year / 50]) @ np.random.default_rng(1).normal(
        size=(2, 100)
    )
    return pd.DataFrame({"item": ITEMS.item, "embedding": list(meaning)})


@pytest.mark.parametrize(
    "sides",
    [{"items": ITEMS, "users": USERS}, {"items": vectors()}, {"tags": tags()}, {"trust": trust()}],
    ids=["attributes", "vectors", "tags", "trust"],
)
def test_each_source_helps_where_ratings_are_few(sides):
    assert error(fit(**sides)) < 0.9 * plain_error()


def test_a_useless_block_shrinks_away():
    model = fit(
        items=ITEMS.assign(noise=RANDOM.integers(40, size=300).astype(str) + np.array(["x"], dtype=object)),
        users=USERS,
    )
    sizes = model.model.contributions
    assert sizes["item noise"] < 0.2 * min(sizes["item genres"], sizes["item year"])
    assert error(model) < error(fit(items=ITEMS, users=USERS)) + 0.02


def test_users_and_items_with_no_row_are_placed_by_their_attributes():
    is_new = (TRAIN.item < 40) | (TRAIN.user < 40)
    model = fit(TRAIN[~is_new], items=ITEMS, users=USERS)
    predicted = model.predict(TRAIN[is_new])
    assert set(predicted.source) == {"attributes"}
    assert error(model, TRAIN[is_new]) < 0.6 * error(fit(TRAIN[~is_new]), TRAIN[is_new])
    assert (predicted["std"] > 0).all() and np.isfinite(predicted["std"]).all()


def test_a_sessions_mood_is_learned_and_the_export_rebuilds_it(tmp_path):
    rows = (
        CELLS[["user", "item"]]
        .assign(user=CELLS.user % 40, day=RANDOM.integers(6, size=2400))
        .drop_duplicates(["user", "item"])
    )
    rows["time"] = 10**9 + rows.day * 86_400 * 3 + RANDOM.integers(60, size=len(rows))
    rows["rating"] = 3 + RANDOM.normal(size=(40, 6))[rows.user, rows.day] + RANDOM.normal(0, 0.3, len(rows))
    train, test = rows[400:].drop(columns="day"), rows[:400].drop(columns="day")
    model = fit(train, scale=(-9, 15))
    undated = test.drop(columns="time")
    assert error(model, test) < 0.45 < 0.8 < error(model, undated)
    assert model.predict(test)["std"].mean() < 0.6 * model.predict(undated)["std"].mean()
    assert (
        model.predict(test.assign(time=2 * 10**9)).score - model.predict(undated).score
    ).abs().mean() < 0.1

    model.export(tmp_path)
    test = test[model.predict(test).source == "model"]
    users, items = (
        pd.read_parquet(tmp_path / f"{side}s.parquet").set_index(side).loc[test[side]]
        for side in ("user", "item")
    )
    mean = json.loads((tmp_path / "export.json").read_text())["global_mean"]
    rebuilt = (
        mean
        + users.bias.to_numpy()
        + items.bias.to_numpy()
        + (users.filter(regex="^f").to_numpy() * items.filter(regex="^f").to_numpy()).sum(1)
    )
    np.testing.assert_allclose(rebuilt, model.predict(test.drop(columns="time")).score, atol=1e-4)
    for path in tmp_path.glob("time_*.parquet"):
        terms = pd.read_parquet(path)
        owner = [name for name in ("user", "item") if name in terms]
        found = (
            test.reset_index(drop=True)
            .reset_index()
            .merge(terms, **({"on": owner} if owner else {"how": "cross"}))
        )
        found = found[(found.start <= found.time * 10**6) & (found.time * 10**6 < found.end)]
        rebuilt[found["index"]] += found.term
    np.testing.assert_allclose(rebuilt, model.predict(test).score, atol=1e-4)


def test_the_weights_of_attributes_are_exported_by_name():
    tables = fit(items=ITEMS, users=USERS).factors()
    weights = tables["item_features"].set_index("item_feature").bias
    assert {"genres=a", "genres=b", "genres=c"} < set(weights.index)
    assert weights.filter(like="year=").iloc[-1] > weights.filter(like="year=").iloc[0] + 0.5
    assert set(tables["user_features"].user_feature) == {"camp=north", "camp=south"}
    assert len(tables["implicit"]) == len(tables["items"])
