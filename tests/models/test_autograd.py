"""A model from outside the package."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import recmodels
from recmodels.models.registry import REGISTERED

FRAME = recmodels.generate().to_frame()
TRAIN, TEST = FRAME[FRAME.index % 5 > 0], FRAME[::5]


class Dropped(recmodels.AutogradModel):
    class Settings(recmodels.AutogradModel.Settings):
        rank: int = 8

    def __init__(self, settings, sizes):
        super().__init__(settings, sizes)
        self.people, self.things = (
            nn.Embedding(sizes.users, settings.rank),
            nn.Embedding(sizes.items, settings.rank),
        )
        self.dropout = nn.Dropout(0.05)

    def forward(self, users, items):
        return self.dropout(self.people(users) * self.things(items)).sum(1) / 9


@pytest.mark.parametrize(("columns", "metric"), [(["rating"], "rmse"), ([], "ndcg@10")])
def test_it_learns_ratings_or_clicks_and_repeats_by_seed(columns, metric):
    state, train, test = torch.get_rng_state(), *(rows[["user", "item", *columns]] for rows in (TRAIN, TEST))
    model, twin = (
        recmodels.fit(Dropped, train, learning_rate=0.1, weight_decay=1e-5, device="cpu") for _ in range(2)
    )
    metrics = recmodels.evaluate(model, test)
    if metric == "rmse":
        assert metrics["test/rmse"] < metrics["test/bias/rmse"] - 0.05
    else:
        assert metrics["test/ndcg@10"] > metrics["test/popular/ndcg@10"] + 0.03
    pd.testing.assert_frame_equal(model.predict(test), twin.predict(test))
    assert torch.equal(torch.get_rng_state(), state)


def test_it_gets_every_command_and_its_saved_form_names_no_code(command):
    with pytest.raises(recmodels.UserError, match=r"recmodels.register\(NAME, Dropped\)"):
        recmodels.fit(Dropped, TEST, epochs=1, device="cpu").save("model")
    recmodels.register("mine", Dropped)
    settings = ["model=mine", "model.rank=3", "model.epochs=4", "exposure=none", "trainer.accelerator=cpu"]
    assert "batch_size: 1024" in command("train", *settings, "--cfg", "job").out
    command("train", *settings, "output_dir=run")
    command("train", *settings, "output_dir=resumed", "trainer.max_epochs=2")
    command("train", *settings, "output_dir=resumed", "resume=true")
    assert command("recommend", "run", "--all").out == command("recommend", "resumed", "--all").out
    assert len(EventAccumulator("run/tensorboard").Reload().Scalars("val/rmse")) == 4
    assert len(command("similar", "run", "--item", 3).out.splitlines()) == 11
    command("export", "run", "factors")
    assert list(pd.read_parquet("factors/items.parquet")) == ["item", "things_0", "things_1", "things_2"]
    assert "Dropped" not in Path("run/model/manifest.json").read_text()

    REGISTERED.clear()
    with pytest.raises(recmodels.UserError, match=r"recmodels.register\('mine'"):
        recmodels.load("run")


@pytest.mark.parametrize(
    ("name", "family", "message"),
    [("svdpp", Dropped, "built-in model"), ("../x", Dropped, "one word"), ("mine", nn.Linear, "subclass of")],
)
def test_a_taken_name_or_another_class_is_refused(name, family, message):
    with pytest.raises(recmodels.UserError, match=message):
        recmodels.register(name, family)


class Padded(recmodels.AutogradModel):
    class Settings(recmodels.AutogradModel.Settings):
        rank: int = 4
        padding: int = 0

    def __init__(self, settings, sizes):
        super().__init__(settings, sizes)
        self.users = nn.Embedding(sizes.users, settings.rank)
        self.items = nn.Embedding(sizes.items + 1, settings.rank, padding_idx=settings.padding)
        self.head = nn.Linear(settings.rank, sizes.items)
        self.mix = nn.Linear(settings.rank, 1)
        self.user_bias = nn.Parameter(torch.randn(sizes.users))
        self.items.weight.data[settings.padding] = torch.rand(settings.rank)

    def forward(self, users, items):
        vectors = self.users(users) * self.items(items + (self.settings.padding == 0))
        return self.mix(vectors + self.head.weight[items])[:, 0] + self.user_bias[users]


class Epochs(Callback):
    count = 0

    def on_train_epoch_end(self, trainer, module):
        self.count += 1


QUICK = {"exposure": "none", "device": "cpu"}
EARLIER = TRAIN[(TRAIN.user % 50 != 1) & (TRAIN.item % 50 != 1)]


@pytest.mark.parametrize("padding", [0, -1])
def test_init_carries_rows_by_id_and_takes_fewer_epochs(padding):
    first = recmodels.fit(Padded, EARLIER, padding=padding, epochs=1, **QUICK)
    trainer = {"callbacks": (epochs := Epochs())}
    second = recmodels.fit(
        Padded, TRAIN, init=first, padding=padding, learning_rate=1e-9, seed=1, trainer=trainer, **QUICK
    )
    assert 1 < epochs.count < 8
    before, after = (
        fit.model(fit.user_indices(EARLIER.user), fit.item_indices(EARLIER.item)) for fit in (first, second)
    )
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
    torch.testing.assert_close(second.model.items.weight[padding], first.model.items.weight[padding])
    with pytest.raises(recmodels.UserError, match="init has rank=4"):
        recmodels.fit(Padded, TRAIN, init=first, padding=padding, rank=5, **QUICK)


def test_a_table_that_cannot_be_matched_by_id_starts_afresh(caplog):
    class Joint(recmodels.AutogradModel):
        def __init__(self, settings, sizes):
            super().__init__(settings, sizes)
            self.table = nn.Embedding(sizes.users + sizes.items, 2)

        def forward(self, users, items):
            return (self.table(users) * self.table(items + self.sizes.users)).sum(1)

    cold = recmodels.fit(Joint, TRAIN, epochs=2, **QUICK)
    warm = recmodels.fit(Joint, TRAIN, epochs=2, init=cold, **QUICK)
    assert "table.weight cannot be matched" in caplog.text
    pd.testing.assert_frame_equal(warm.predict(TEST), cold.predict(TEST))


@pytest.mark.parametrize("padding", [0, -1])
def test_an_embedding_is_exported_without_its_padding_row(padding):
    model = recmodels.fit(Padded, TRAIN, padding=padding, epochs=1, **QUICK)
    table = model.factors()["items"].reset_index()
    expected = model.model.items(model.item_indices(table.item) + (padding == 0))
    np.testing.assert_array_equal(table.filter(like="items_"), expected)
    assert len(model.similar(3)) == 10


def test_forward_gets_times_in_training_validation_and_predictions():
    class Seasonal(recmodels.AutogradModel):
        def __init__(self, settings, sizes):
            super().__init__(settings, sizes)
            self.by_parity = nn.Parameter(torch.zeros(2))

        def forward(self, users, items, times=None):
            return torch.zeros(len(users)) if times is None else self.by_parity[times // 10**6 % 2]

    class Errors(Callback):
        def on_train_epoch_end(self, trainer, module):
            self.last = module.metrics["val/rmse"]

    rows = FRAME.assign(time=10**9 + FRAME.index, rating=1.0 + 4 * (FRAME.index % 2))
    trainer = {"callbacks": (errors := Errors())}
    test = rows.loc[TEST.index]
    model = recmodels.fit(
        Seasonal, rows.loc[TRAIN.index], validation=test, learning_rate=0.1, trainer=trainer, **QUICK
    )
    assert errors.last < 0.1
    predicted = model.predict(test)
    assert np.abs(predicted.score - test.rating.to_numpy())[predicted.source == "model"].max() < 0.1
    assert len(model.recommend(1)) == 10
