"""A model from outside the package."""

from pathlib import Path

import pandas as pd
import pytest
import torch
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
