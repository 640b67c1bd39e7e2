"""An update is a union with the model's event log."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from threading import Barrier

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recmodels
from recmodels.cli import commands
from recmodels.cli.arguments import parser
from recmodels.data.interactions import Interactions
from recmodels.models.ease import ease_columns, ease_weights
from tests.support import ragged_matrix

ROWS = recmodels.generate(200, 120, 7000, side_tables=False).to_frame().sample(frac=1, random_state=0)
TEST, TRAIN = ROWS[:1400], ROWS[1400:]
LATE_ITEMS = TRAIN.item.value_counts().index[1:12:2]
IS_LATE = TRAIN.item.isin(LATE_ITEMS) | (TRAIN.user % 25 == 0)
PAIRS = ROWS[["user", "item"]]
SAVED = Path(__file__).parents[1] / "saved_models"

every_family = pytest.mark.parametrize("name", ["svdpp", "hybrid", "ease", "ials"])


@cache
def older(name):
    return recmodels.fit(name, TRAIN[~IS_LATE], trainer={"max_epochs": 20}, device="cpu")


def log_of(model):
    known = model.catalogue
    frame = Interactions(known.users, known.items, known.log.events).to_frame()
    return frame.assign(status=known.log.status.numpy()).sort_values(list(frame), ignore_index=True)


def assert_same_answers(found, expected):
    pd.testing.assert_frame_equal(found.predict(PAIRS), expected.predict(PAIRS), check_exact=True)
    pd.testing.assert_frame_equal(found.recommend(), expected.recommend(), check_exact=True)


@every_family
@settings(max_examples=3)
@given(st.integers(0, 2**31))
def test_updates_in_any_batches_and_any_order_give_the_same_log(name, seed):
    late = TRAIN[IS_LATE].sample(frac=1, random_state=seed)
    model = older(name)
    for _, batch in late.groupby(np.random.default_rng(seed).integers(3, size=len(late))):
        model = model.update(batch)
    pd.testing.assert_frame_equal(log_of(model), log_of(older(name).update(TRAIN[IS_LATE])))


@every_family
@pytest.mark.parametrize("columns", [["user", "item", "rating", "time"], ["user", "item", "rating"]])
@settings(max_examples=2)
@given(st.integers(0, 2**31))
def test_a_replay_changes_no_score(name, columns, seed):
    model = older(name).update(TRAIN[IS_LATE][columns])
    assert_same_answers(model.update(TRAIN[columns].sample(frac=0.5, random_state=seed)), model)


@every_family
def test_the_order_of_an_updates_rows_changes_no_score(name):
    late = TRAIN[IS_LATE].assign(time=TRAIN.time.max())
    assert_same_answers(older(name).update(late), older(name).update(late[::-1]))


def test_a_rating_is_replaced_only_by_a_later_one():
    model, row = older("svdpp"), TRAIN[~IS_LATE & (TRAIN.rating == 5)][:1]
    before = model.predict(row).score.item()
    earlier, later = (row.assign(rating=1, time=row.time + pd.Timedelta(days=days)) for days in (-1, 1))
    assert_same_answers(model.update(earlier), model)
    assert model.update(later).predict(row).score.item() < before - 0.05
    assert model.update(later.drop(columns="time")).predict(row).score.item() < before - 0.05


def test_a_backfill_moves_no_trend():
    burst = pd.DataFrame({"user": range(1000, 1400), "item": 999, "rating": 5})
    for time, is_trending in (TRAIN.time.min(), False), (TRAIN.time.max(), True):
        scorer = older("hybrid").update(burst.assign(time=time)).scorer
        assert (scorer.trending.share.argmax() == scorer.n_items - 1) == is_trending
        assert (scorer.model.signals.of_items[-1].argmax() == scorer.n_items - 1) == is_trending


@pytest.mark.parametrize("name", ["hybrid", "ease", "ials"])
@pytest.mark.parametrize("in_training", [False, True], ids=["first by update", "first in training"])
def test_an_item_keeps_learning(name, in_training):
    late = TRAIN[IS_LATE]
    firsts = late.groupby("item").head(1)

    def hits(model):
        return len(model.recommend().merge(TEST[TEST.item.isin(LATE_ITEMS)], on=["user", "item"]))

    model = older(name).update(firsts)
    if in_training:
        model = recmodels.fit(name, pd.concat([TRAIN[~IS_LATE], firsts]), trainer={"max_epochs": 20})
    at_once = hits(older(name).update(late))
    assert hits(model.update(late.drop(firsts.index))) > 0.8 * at_once > 40


@pytest.mark.parametrize("name", ["hybrid", "ease"])
def test_an_item_keeps_learning_from_a_few_rows_a_night(name):
    rows, test = (part[part.item == LATE_ITEMS[0]] for part in (TRAIN, TEST))
    model = older(name)
    for start in range(0, len(rows), 12):
        model = model.update(rows[start : start + 12])
    found, expected = (
        len(one.recommend().merge(test, on=["user", "item"])) for one in (model, older(name).update(rows))
    )
    assert found > 0.8 * expected > 5


def test_a_few_rows_leave_the_hybrids_factors_until_enough_have_come():
    model = older("hybrid")
    rows = TEST[~TEST.item.isin(LATE_ITEMS)].assign(user=999).drop_duplicates("item")[:30]
    moves = []
    for row in range(len(rows)):
        before, model = model.model.item_vectors(), model.update(rows[row : row + 1])
        moves.append(not torch.equal(model.model.item_vectors(), before))
    assert 2 <= sum(moves) <= 8


def test_single_columns_of_ease_equal_those_of_the_whole():
    by_user = ragged_matrix(40, 12).binarized()
    sources, targets, weights = ease_weights(by_user.transposed(), 5.0, 8, 12)
    whole = torch.zeros(12, 12).index_put_((sources[:, None], targets), weights)
    is_source = torch.zeros(12, dtype=torch.bool).index_fill_(0, sources, True)
    [(_, columns)] = ease_columns(by_user, is_source, torch.arange(12), 5.0)
    torch.testing.assert_close(columns, whole, atol=1e-3, rtol=0)


@pytest.mark.parametrize("rating", [0, 5.5, 6])
def test_a_rating_off_the_scale_is_refused(rating):
    rows = TEST[:3].assign(rating=[4, rating, 2])
    for call in older("svdpp").update, older("svdpp").recommend_from_history:
        with pytest.raises(
            recmodels.UserError, match=f"outside the model's scale of 1 to 5, such as {rating}"
        ):
            call(rows)


@pytest.mark.parametrize("exists", [False, True], ids=["new folder", "empty folder"])
def test_of_two_updates_that_race_to_one_folder_one_fails(exists, tmp_path, monkeypatch):
    output, both_checked, save = tmp_path / "newer", Barrier(2), commands.save
    older("ials").save(tmp_path / "model")
    if exists:
        output.mkdir()

    def save_together(*arguments, **options):
        both_checked.wait(60)
        save(*arguments, **options)

    def update(user):
        TEST[:5].assign(user=user).to_csv(rows := tmp_path / f"{user}.csv", index=False)
        line = ["update", str(tmp_path / "model"), str(rows), "--output", str(output), "--device", "cpu"]
        try:
            commands.execute(parser().parse_args(line))
        except recmodels.UserError as error:
            assert "is not empty" in str(error)
            return None
        return user

    monkeypatch.setattr(commands, "save", save_together)
    with ThreadPoolExecutor(2) as pool:
        [winner] = filter(None, pool.map(update, ["901", "902"]))
    assert {"901", "902"} & set(recmodels.load(output).catalogue.users.strings) == {winner}


@every_family
@pytest.mark.parametrize("is_updated", [False, True])
def test_the_rows_are_saved_once(name, is_updated, tmp_path):
    model = older(name).update(TRAIN[IS_LATE]) if is_updated else older(name)
    model.save(tmp_path)
    keys = safetensors.torch.load_file(tmp_path / "tensors.safetensors").keys()
    assert "log.times" in keys and not [key for key in keys if ".history." in key]
    assert_same_answers(recmodels.load(tmp_path), model)


@pytest.mark.parametrize(
    "name", ["svdpp", "ease", "ials", *(f"format-2/{name}" for name in ("svdpp", "hybrid", "ease", "ials"))]
)
def test_a_model_of_an_earlier_format_takes_updates_and_replays(name, tmp_path):
    old = recmodels.load(SAVED / name)
    trained = recmodels.generate(users=16, items=14, ratings=130, groups=2).to_frame()
    pd.testing.assert_frame_equal(old.update(trained).recommend(), old.recommend(), check_exact=True)

    rows = pd.DataFrame(
        {"user": [1, 500, 500], "item": [500, 500, 2], "rating": [5, 4, 1], "time": "2030-01-01"}
    )
    old.update(rows).save(tmp_path)
    newer = recmodels.load(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 3
    assert set(newer.predict(rows).source) == {"model"}
    assert np.isfinite(newer.recommend().score).all()
    pd.testing.assert_frame_equal(newer.update(rows).recommend(), newer.recommend(), check_exact=True)
    if "ease" not in name:
        heir = recmodels.fit(newer.name, trained, init=newer, trainer={"max_epochs": 3})
        assert heir.model.item_vectors().shape[1] == old.model.item_vectors().shape[1]


def test_a_model_shares_no_memory_with_the_callers_table():
    """Rows that are in order already are not copied to sort them."""
    table = recmodels.generate(users=30, items=20, ratings=200, side_tables=False).to_frame()
    events = recmodels.fit("bias", table, exposure="none").catalogue.log.events
    assert not np.shares_memory(events.ratings.numpy(), table["rating"].to_numpy())
    assert not np.shares_memory(events.times.numpy(), table["time"].to_numpy())
