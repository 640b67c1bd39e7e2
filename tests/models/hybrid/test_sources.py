"""Other models as the hybrid's sources, and as exposure models."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import recmodels
from recmodels.models.base import user_and_item_tables
from recmodels.models.hybrid.sources import without_events
from tests.support import prepared, preset_cases, timeline_of

DATA = recmodels.generate(users=120, items=80, ratings=2600)
FRAME = DATA.to_frame()
SHORT = {"max_epochs": 2}


class Diagonal(recmodels.Model):
    """Knows that user u takes the items i with u + i divisible by 7, whatever it is shown."""

    learns_from = "clicks"
    formula = "(user + item) % 7 == 0"

    def __init__(self, settings, sizes):
        super().__init__(settings, sizes)
        self.known = nn.Buffer(torch.zeros(sizes.users, sizes.items))

    def stages(self, data):
        self.known.copy_((torch.arange(data.n_users)[:, None] + torch.arange(data.n_items)) % 7 == 0)
        yield from ()

    def forward(self, users, items):
        return self.known[users, items]

    def score_users(self, users):
        return self.known[users]

    def tables(self, scale):
        return user_and_item_tables({"known": self.known}, {"count": self.known.sum(0)})


class Memory(Diagonal):
    """Knows only the rows that it was trained on."""

    def stages(self, data):
        self.known[data.rows.users, data.rows.items] = 1
        yield from ()


def test_a_source_is_weighted_by_what_it_knows_of_rows_that_it_has_not_seen():
    recmodels.register("diagonal", Diagonal)
    recmodels.register("memory", Memory)
    cells = (torch.arange(200)[:, None] + torch.arange(700)) % 7 == 0
    users, items = (torch.rand(200, 700) < 0.07 * cells + 0.002).nonzero().T
    items[:700] = torch.arange(700)  # so that an index is its id
    rows = pd.DataFrame({"user": [f"{user:03}" for user in users], "item": [f"{item:03}" for item in items]})

    def right(model):
        lists = model.recommend(k=5)
        return ((lists.user.astype(int) + lists.item.astype(int)) % 7 == 0).mean()

    model = recmodels.fit("hybrid", rows, sources=["diagonal", "memory"], device="cpu")
    assert right(model) > 0.9 > 0.6 > right(recmodels.fit("hybrid", rows, device="cpu"))
    weights = dict(zip(model.model.ranker.names, model.model.ranker.of_users[0].tolist(), strict=True))
    assert weights["source_diagonal"] > 2 and weights["source_memory"] == pytest.approx(0.5, abs=0.2)
    with pytest.raises(recmodels.UserError, match="source diagonal cannot score a history"):
        model.recommend_from_history(rows[:3][["item"]])


def test_hidden_pairs_leave_the_rows_and_the_side_tables_and_nobody_is_left_without_a_row():
    data = prepared(DATA)
    timeline = timeline_of(data)
    is_hidden = (torch.rand(len(timeline)) < 0.3) | (timeline.users == 4) | (timeline.items == 9)
    hidden, shown = timeline[is_hidden], without_events(data, timeline, ~is_hidden)
    assert len(shown.rows.users.unique()) == data.n_users and len(shown.rows.items.unique()) == data.n_items
    keys = hidden.users.long() * data.n_items + hidden.items
    assert 2 <= torch.isin(shown.events.pair_keys(data.n_items), keys).sum() < 6
    assert not torch.isin(shown.tags.users * data.n_items + shown.tags.items, keys).any()
    assert 0 < len(shown.tags.users) < len(data.tags.users)


@pytest.mark.parametrize("name", preset_cases())
def test_any_preset_is_a_source_for_users_histories_and_updates(name, tmp_path):
    model = recmodels.fit("hybrid", DATA, sources=[name], trainer=SHORT, device="cpu")
    late = pd.concat([FRAME[FRAME.user == 3].assign(user=900), FRAME[:9].assign(item=900)])
    model.update(late).save(tmp_path)
    newer = recmodels.load(tmp_path)
    pd.testing.assert_frame_equal(newer.recommend(), model.update(late).recommend())
    assert np.isfinite(newer.recommend().score).all()
    # A user who came by update is scored from their history.
    from_history = newer.recommend_from_history(late[late.user == 900].drop(columns="user"), explain=1)
    np.testing.assert_allclose(newer.recommend(900).score, from_history.score, atol=1e-3)

    before = model.recommend(3).score
    model.model.ranker.of_users[0, model.model.ranker.names.index(f"source_{name}")] += 1
    assert not np.allclose(model.recommend(3).score, before)


@cache
def with_sources():
    exposure = {"sources": ["dpf", {"name": "r_crbm", "hidden": 3}]}
    return recmodels.fit("svdpp", DATA, exposure=exposure, trainer=SHORT, device="cpu")


def test_a_saved_model_holds_its_sources_settings_and_exports_their_tables(tmp_path):
    with_sources().save(tmp_path)
    sources = json.loads((tmp_path / "manifest.json").read_text())["parts"]["exposure"]["settings"]["sources"]
    assert [(one["name"], one["family"]) for one in sources] == [("dpf", "dpf"), ("r_crbm", "rbm")]
    assert sources[1]["hidden"] == 3
    assert {"exposure_source_dpf_items", "exposure_source_r_crbm_users"} <= with_sources().factors().keys()


def test_the_command_takes_sources_and_resumes_exactly(command):
    FRAME.to_csv("rows.csv", index=False)
    line = "train", "data.path=rows.csv", "model=hybrid", "model.sources=[{name: ials, epochs: 4}, bias]"
    command(*line, "output_dir=whole")
    command(*line, "output_dir=resumed", "trainer.max_epochs=2")
    command(*line, "output_dir=resumed", "resume=true")
    assert command("recommend", "whole", "--all").out == command("recommend", "resumed", "--all").out
    command("train", "--config-path", "whole", "--config-name", "config", "output_dir=again")
    assert (
        Path("again/model/tensors.safetensors").read_bytes()
        == Path("whole/model/tensors.safetensors").read_bytes()
    )


@pytest.mark.parametrize("name", ["dpf", "dgd", "mine"])
def test_any_model_of_clicks_can_be_the_exposure(command, name):
    class Mine(recmodels.AutogradModel):
        def __init__(self, settings, sizes):
            super().__init__(settings, sizes)
            self.items = nn.Embedding(sizes.items, 1)

        def forward(self, users, items):
            return self.items(items)[:, 0]

    recmodels.register("mine", Mine)
    FRAME.to_csv("rows.csv", index=False)
    choices = (
        "model=bias",
        f"exposure={name}",
        "split=none",
        "trainer.max_epochs=2",
        "trainer.accelerator=cpu",
    )
    command("train", "data.path=rows.csv", *choices, "output_dir=run")
    model = recmodels.load("run")
    assert not model.scorer.exposure.scores_ratings
    assert model.recommend(1).item.tolist() != model.recommend(1, rank_by="rating").item.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exposure": "r_crbm"}, r"exposure\.sources=\[r_crbm\]"),
        ({"exposure": {"sources": ["dfp"]}}, "Unknown model 'dfp'"),
        ({"exposure": {"sources": [{"rank": 2}]}}, "needs a name"),
        ({"exposure": {"sources": ["ease", "ease"]}}, "named once"),
        ({"exposure": {"sources": [{"name": "ease", "rank": 2}]}}, "setting 'rank'"),
        ({"exposure": {"sources": ["tag_r_crbm"]}}, "needs tags"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(recmodels.UserError, match=message):
        recmodels.fit("bias", FRAME, **options)


@pytest.mark.cuda
def test_sources_train_and_serve_on_a_gpu():
    exposure = {"sources": ["ials", "bias"]}
    model = recmodels.fit("bias", DATA, exposure=exposure, trainer=SHORT, device="cuda")
    model = model.update(FRAME[:9].assign(user=900))
    on_gpu = model.recommend([1, 900], explain=1)
    np.testing.assert_allclose(on_gpu.score, model.to("cpu").recommend([1, 900]).score, atol=2e-3)


def test_a_source_of_ratings_trains_when_an_item_was_only_viewed():
    views = FRAME[:30].assign(item=999, event="view")
    data = recmodels.read(pd.concat([FRAME.assign(event="buy"), views]), target=["buy"])
    model = recmodels.fit("hybrid", data, sources=[{"name": "svdpp", "solver": "adam"}], trainer=SHORT)
    assert np.isfinite(model.recommend([1]).score).sum() == 10
