"""Next-item models, through the GRU of docs/extending.md."""

import json
import sys
from pathlib import Path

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
from recmodels.models.sequence import Prefixes
from tests.runs.test_processes import run
from tests.test_docs import example

N_ITEMS = 40
SMALL = {"window": 3, "epochs": 8, "learning_rate": 0.03}
OVERRIDES = [f"model.{name}={value}" for name, value in SMALL.items()]


def walks(n_users=300, length=8, strides=(-1, 1)):
    """Each user goes up or down a ring of items, so that only the last two together tell the next."""
    random = np.random.default_rng(0)
    steps = random.choice(strides, (n_users, 1)) * np.arange(length)
    items = (random.integers(N_ITEMS, size=(n_users, 1)) + steps) % N_ITEMS
    users, times = np.indices(items.shape)
    return pd.DataFrame({"user": users.ravel(), "item": items.ravel(), "time": 10**9 + 60 * times.ravel()})


def history(*items):
    return pd.DataFrame({"item": items, "time": 10**9 + np.arange(len(items))})


@pytest.fixture(autouse=True)
def gru():
    exec(example("gru"), {"__name__": "gru"})


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=15))
def test_a_target_has_only_the_strictly_earlier_events_of_its_user(events):
    users, items, times = torch.tensor(events).T
    rows = canonical(Rows(users, items, times=times), 4)
    prefixes = Prefixes.of(Histories.of(rows, (3, 4), adds_repeats=True, keeps_events=True).events.in_order())
    ordered = sorted((user, time, item) for user, item, time in events)
    expected = [
        ([9, 9, *earlier][-3:], target)
        for owner, moment, target in ordered
        if (earlier := [item for user, time, item in ordered if user == owner and time < moment])
    ]
    assert list(zip(prefixes.latest(3, 9).tolist(), prefixes.targets.tolist(), strict=True)) == expected


def test_it_learns_planted_sequences_and_serves_them_after_loading(tmp_path):
    rows = walks()
    is_last = rows.time == rows.time.max()
    recmodels.fit("gru", rows[~is_last], device="cpu", **SMALL).save(tmp_path)
    model = recmodels.load(tmp_path)
    metrics = recmodels.evaluate(model, rows[is_last], k=1)
    assert metrics["test/hit_rate@1"] > 0.9 > 0.2 > metrics["test/popular/hit_rate@1"]
    assert int(model.recommend_from_history(history(5, 6, 7)).item[0]) == 8
    assert int(model.recommend_from_history(history(7, 6, 5)).item[0]) == 4
    lists = model.recommend([0, 1])
    np.testing.assert_allclose(model.predict(lists[["user", "item"]]).score, lists.score, atol=1e-4)
    assert len(model.similar(5)) == 10

    warm = recmodels.fit("gru", rows, init=model, device="cpu", **SMALL | {"learning_rate": 1e-9})
    assert int(warm.recommend_from_history(history(7, 6, 5)).item[0]) == 4


def test_it_needs_times_or_an_order():
    rows = walks(20)
    with pytest.raises(recmodels.UserError, match=r"needs a time column.*data.ordered=true"):
        recmodels.fit("gru", rows[["user", "item"]])
    with pytest.raises(recmodels.UserError, match="no next item to learn"):
        recmodels.fit("gru", rows.assign(time=10**9))
    ordered, timed = (
        recmodels.fit("gru", data, epochs=1, device="cpu")
        for data in (
            recmodels.read(rows[["user", "item"]], ordered=True),
            rows.sample(frac=1, random_state=0),
        )
    )
    pd.testing.assert_frame_equal(ordered.recommend(list(range(20))), timed.recommend(list(range(20))))


def test_as_a_source_it_tells_the_hybrid_what_two_events_imply():
    rows = walks(600, length=6, strides=(-7, -3, -1, 2, 9, 11))
    is_last = rows.time == rows.time.max()
    alone, helped = (
        recmodels.evaluate(
            recmodels.fit("hybrid", rows[~is_last], sources=sources, device="cpu"), rows[is_last], k=1
        )
        for sources in ([], [{"name": "gru", **SMALL}])
    )
    assert helped["test/hit_rate@1"] > alone["test/hit_rate@1"] + 0.2


@pytest.mark.exhaustive
def test_two_processes_learn_in_mixed_precision_and_resume_exactly(command):
    Path("gru.py").write_text(example("gru"))
    walks().to_csv("rows.csv", index=False)
    options = "accelerator=cpu devices=2 precision=bf16-mixed gradient_clip_val=1 accumulate_grad_batches=2"
    line = [
        sys.executable,
        "gru.py",
        "train",
        "model=gru",
        "data.path=rows.csv",
        "split=last",
        "evaluation.k=1",
    ]
    line += [*OVERRIDES, "model.batch_size=100", *(f"trainer.{option}" for option in options.split())]
    run(*line, "output_dir=whole")
    assert json.loads(Path("whole/metrics.json").read_text())["test/hit_rate@1"] > 0.9
    run(*line, "output_dir=resumed", "trainer.max_epochs=2")
    run(*line, "output_dir=resumed", "resume=true")
    whole, resumed = (Path(name, "model/tensors.safetensors").read_bytes() for name in ("whole", "resumed"))
    assert whole == resumed
