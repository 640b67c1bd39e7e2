"""The transformer: its maths against slow references, and the whole model on generated sequences."""

import json
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback

import recmodels
from recmodels.data.indexed import Sizes
from recmodels.models.registry import recipe
from recmodels.models.sasrec.network import BasketOrder, Windows
from recmodels.models.sasrec.training import NextItemTraining
from tests.support import prepared

SMALL = {"width": 16, "dropout": 0.0, "batch_size": 256, "device": "cpu"}
HOUR = 3600


def frame(items, **columns):
    users, steps = np.indices(items.shape)
    own = {"user": users, "item": items, "time": 10**9 + HOUR * steps} | columns
    return pd.DataFrame({name: np.ravel(values) for name, values in own.items()})


def walks(n_items=40):
    return (np.arange(200)[:, None] + np.arange(8)) % n_items


@cache
def walker():
    return recmodels.fit("sasrec", frame(walks()), device="cpu")


def best(model, items, **columns):
    history = frame(np.array([items]), **columns).drop(columns="user")
    return model.recommend_from_history(history, k=1, include_seen=True).item[0]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), min_size=1, max_size=12))
def test_the_order_of_a_window_is_that_of_each_historys_baskets(events):
    events = sorted(events)
    owners, times = torch.tensor(events).T[:, None]
    order = BasketOrder.of(Windows(owners, times, owners, owners))
    for row, (owner, time) in enumerate(events):
        previous = max((then for other, then in events if other == owner and then < time), default=None)
        assert order.gaps[0, row] == (-1 if previous is None else time - previous)
        for column, (other, then) in enumerate(events):
            assert order.is_visible[0, row, column] == (other == owner and then <= time)
            assert order.is_previous[0, row, column] == (other == owner and then == previous)
            if order.is_visible[0, row, column]:
                assert order.distances[0, row, column] == sum(
                    o == owner and then < t <= time for o, t in events
                )


@pytest.mark.parametrize("negatives", [512, 14], ids=["full", "sampled"])
def test_the_loss_is_the_cross_entropy_of_each_event_given_its_users_earlier_baskets(negatives):
    random = np.random.default_rng(0)
    rows = frame(random.permutation(45).reshape(9, 5) % 30, time=10**9 + HOUR * random.integers(3, size=45))
    data = prepared(rows)
    model = recipe("sasrec", width=8, window=45, dropout=0.0, negatives=negatives).build(
        replace(data.sizes, repeats=True)
    )
    stage = next(model.stages(data))
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    events, losses = model.history.histories, []
    for user in range(9):
        own = events[torch.tensor([user])]
        for item, time in zip(own.columns, own.times, strict=True):
            if (own.times < time).any():
                losses.append(
                    -model.score_histories(own.where(own.times < time)).double().log_softmax(1)[0, item]
                )
    found = torch.stack(
        [stage.step(0, stage.examples)["loss"] for _ in range(1 if negatives == 512 else 200)]
    ).mean()
    if negatives == 512:
        assert float(found) == pytest.approx(float(torch.stack(losses).mean()), abs=1e-4)
    else:  # under logQ, each term counts over its chance of being drawn
        expected = torch.nn.functional.softplus(torch.stack(losses) + math.log(negatives / 30)).mean()
        assert float(found) == pytest.approx(float(expected), abs=0.15)


def test_what_a_user_had_before_a_basket_is_no_negative_and_no_target():
    rows = frame(np.array([[0, 1, 2, 0], [3, 2, 1, 4]]), time=10**9 + np.array([[0, 1, 1, 2], [0, 1, 2, 3]]))
    data = prepared(rows)
    stream = next(recipe("sasrec").build(data.sizes).stages(data)).stream
    assert stream.is_unseen.tolist() == [True, True, True, False, True, True, True, True]
    seen = stream.has_seen(torch.arange(8)[None], torch.arange(5))[0]
    expected = [[], [0], [0], [0, 1, 2], [], [3], [2, 3], [1, 2, 3]]
    assert [row.nonzero()[:, 0].tolist() for row in seen] == expected


def test_it_learns_walks_for_users_and_strangers_and_updates_extend_them():
    model = walker()
    assert model.recommend(range(200), k=1).item.tolist() == ((np.arange(200) + 8) % 40).tolist()
    assert best(model, [30, 5, 6]) == 7
    assert set(model.similar(20, k=2).item) <= {*range(17, 24)}
    later = pd.DataFrame(
        {"user": [0, 0, 500, 500], "item": [25, 26, 999, 11], "time": 2 * 10**9 + np.arange(4)}
    )
    newer = model.update(later)
    assert newer.recommend([0, 500, 1], k=1).item.tolist() == [27, 12, 9]
    assert torch.equal(newer.model.items.weight[:40], model.model.items.weight)


def test_the_order_within_a_basket_changes_no_vector():
    model = walker().model
    items, times = torch.tensor([[3, 9, 4, 17, 8, 30]]), torch.tensor([[0, 0, 5, 9, 9, 9]]) * 10**9
    vector = model.encode(items, times, 0 * items)
    torch.testing.assert_close(model.encode(items[:, [1, 0, 2, 5, 3, 4]], times, 0 * items), vector)
    assert not torch.allclose(model.encode(items[:, [2, 1, 0, 3, 4, 5]], times, 0 * items), vector, atol=1e-3)
    padded = [torch.nn.functional.pad(column, (3, 0), value=-1) for column in (items, times)]
    torch.testing.assert_close(model.encode(*padded, 0 * padded[0]), vector)


@pytest.mark.parametrize("signal", ["event", "time"])
def test_the_kind_of_the_last_event_or_the_gap_before_it_can_decide_the_next(signal):
    flags = np.random.default_rng(0).integers(2, size=(300, 8))
    steps = np.where(flags, 1, -3)
    items = (np.arange(300)[:, None] + steps.cumsum(1) - steps) % 20

    def columns(flags):
        gaps = np.where(flags, 60, 100 * HOUR)
        return (
            {"event": np.where(flags, "up", "down")}
            if signal == "event"
            else {"time": 10**9 + gaps.cumsum(-1)}
        )

    model = recmodels.fit("sasrec", frame(items, **columns(flags)), repeats=True, epochs=25, **SMALL)
    assert [best(model, [9, 10], **columns(np.array([1, flag]))) for flag in (1, 0)] == [11, 7]


def test_it_predicts_the_target_kind_and_not_the_next_view():
    starts = np.arange(400)[:, None] % 20
    rows = frame(np.hstack([starts, (starts + np.where(np.arange(400) < 300, 1, 5)[:, None]) % 20]))
    rows["event"] = np.where((rows.user >= 300) & (rows.index % 2 == 1), "buy", "view")
    model = recmodels.fit("sasrec", recmodels.read(rows, target="buy"), epochs=80, **SMALL)
    assert np.mean([best(model, [item], event=["view"]) == (item + 5) % 20 for item in range(20)]) > 0.9


def test_attributes_tell_of_items_with_few_events_or_none():
    random = np.random.default_rng(0)
    topics = np.arange(300)[:, None] % 5
    rows = frame(topics + 5 * random.integers(200, size=(300, 4)))
    items = pd.DataFrame({"item": range(1020), "topic": [f"t{item % 5}" for item in range(1020)]})

    def fitted(**settings):
        return recmodels.fit("sasrec", recmodels.read(rows, items=items), epochs=10, **SMALL, **settings)

    def on_topic(lists):
        return (lists.item % 5 == lists.user % 5).mean()

    model = fitted()
    assert on_topic(model.recommend()) > 0.97 > 0.8 > on_topic(fitted(content=False).recommend())
    assert on_topic(model.recommend(new_items=True)) > 0.97


def test_defaults_follow_the_data():
    settings = recipe("sasrec").settings
    small, large = (
        Sizes(*shape, shape[1], events=events)
        for shape, events in (((20_000, 12_000), 10**5), ((138_000, 27_000), 2 * 10**7))
    )
    assert settings.dropout_for(small) > 0.4 > 0.2 > settings.dropout_for(large)
    assert settings.epochs_for(small) == 2 * settings.epochs_for(large)
    assert [(own.width, own.window) for own in map(settings.with_architecture, (small, large))] == [
        (64, 20),
        (128, 100),
    ]
    with pytest.raises(recmodels.UserError, match="heads=3 must divide"):
        recipe("sasrec", heads=3).build(small)


def test_a_warm_start_is_short_and_keeps_what_was_learned():
    epochs = []

    class Count(Callback):
        def on_train_epoch_end(self, trainer, module):
            epochs.append(module.stage.name)

    rows = frame(walks()).assign(item=lambda rows: rows.item.where(rows.index > 0, 77))
    model = recmodels.fit("sasrec", rows, init=walker(), trainer={"callbacks": [Count()]})
    assert len(epochs) <= 3
    assert model.recommend(range(200), k=1).item.tolist() == ((np.arange(200) + 8) % 40).tolist()


def test_the_exported_vectors_and_the_onnx_graph_give_the_scores(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = walker()
    model.export(tmp_path, "onnx")
    users, items = (
        pd.read_parquet(tmp_path / f"{side}s.parquet").set_index(side) for side in ("user", "item")
    )
    pairs = pd.DataFrame({"user": 3, "item": items.index})
    np.testing.assert_allclose(items.to_numpy() @ users.loc[3], model.predict(pairs).score, atol=1e-4)

    assert json.loads((tmp_path / "export.json").read_text())["files"]["model.onnx"][:2] == ["items", "times"]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    rows = np.pad(
        items.index.get_indexer(walks()[[3, 4, 5]].ravel()).reshape(3, 8),
        ((0, 0), (2, 0)),
        constant_values=-1,
    )
    inputs = {"items": rows, "times": np.tile(10**6 * HOUR * np.arange(10), (3, 1)), "kinds": 0 * rows}
    np.testing.assert_allclose(session.run(["vectors"], inputs)[0], users.loc[[3, 4, 5]], atol=1e-4)


def test_as_a_source_it_is_trained_once_without_the_rankers_targets_and_finds_a_rule_of_two_items(
    monkeypatch,
):
    random = np.random.default_rng(0)
    classes = random.integers(3, size=(1200, 12))
    for step in range(2, 12):
        classes[:, step] = (classes[:, step - 1] + classes[:, step - 2]) % 3
    rows = frame(classes + 3 * random.integers(30, size=classes.shape))
    train, test = recmodels.split(rows, "last")
    streams, build = [], NextItemTraining.__init__

    def spy(stage, *arguments):
        build(stage, *arguments)
        streams.append(len(stage.stream))

    monkeypatch.setattr(NextItemTraining, "__init__", spy)

    def in_class(model):
        lists = model.recommend(test.user, k=1)
        return np.mean(lists.item.to_numpy() % 3 == test.item.to_numpy() % 3)

    source = {"name": "sasrec", "width": 16, "dropout": 0.0, "epochs": 30}
    fit = {"validation": test.assign(item=test.item[::-1].to_numpy()), "repeats": True, "network_epochs": 0}
    model = recmodels.fit("hybrid", train, sources=[source], **fit)
    assert in_class(model) > 0.9 > 0.7 > in_class(recmodels.fit("hybrid", train, **fit))
    assert streams == [9 * 1200]  # the cuts by time hold out the last two steps


def test_it_needs_an_order():
    with pytest.raises(recmodels.UserError, match="needs a time column"):
        recmodels.fit("sasrec", frame(walks()).drop(columns="time"))
    with pytest.raises(recmodels.UserError, match="no next item to learn"):
        recmodels.fit("sasrec", frame(walks()).assign(time=lambda rows: 10**9 + rows.user))
