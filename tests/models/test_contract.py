"""What every model owes its users. A preset in conf/model is tested here by being there.

`make test` takes one preset of each family, and `make exhaustive` the rest.
"""

import copy
import sys
from dataclasses import replace
from functools import cache
from typing import Literal, get_args, get_origin

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback

import recmodels
from recmodels.data.content import item_content
from recmodels.data.preparation import folds
from recmodels.data.splits import Split
from recmodels.models.registry import preset_names, recipe
from recmodels.ops.tiles import tile_budget
from recmodels.ranking.sources import Factored
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings
from tests.support import case, plainest_presets, preset_cases, ring_sessions

SHORT = {"max_epochs": 4}
DATA = recmodels.generate(users=90, items=60, ratings=1800, seed=1)
FRAME = DATA.to_frame()
PAIRS = pd.MultiIndex.from_product(
    [FRAME.user.unique()[:12], FRAME.item.unique()], names=["user", "item"]
).to_frame(index=False)


def fit(name, data=DATA, exposure="none", **options):
    return recmodels.fit(name, data, exposure=exposure, **{"device": "cpu", "trainer": SHORT} | options)


@cache
def fitted(name, exposure):
    return fit(name, exposure=exposure)


def scores_ratings(name):
    return recipe(name).build(next(folds(DATA)).training.sizes).scores_ratings


RATING_MODELS = [name for name in preset_names() if scores_ratings(name)]
CLICK_MODELS = [name for name in preset_names() if name not in RATING_MODELS]
BASELINES = ["popular", "trending"]
PLAINEST = plainest_presets()
# The model that orders a rating model's lists costs more than that model, so it joins one preset a family.
PAIRINGS = [
    *(case(name, "none", is_quick=name in PLAINEST) for name in preset_names()),
    *(case(name, "auto", is_quick=name == "svdpp") for name in PLAINEST if name in RATING_MODELS),
]
every_model = pytest.mark.parametrize("name", preset_cases())
every_pairing = pytest.mark.parametrize(("name", "exposure"), PAIRINGS)


def scores(model):
    return model.predict(PAIRS).score.to_numpy()


def with_side_tables(frame):
    frame = frame.assign(time=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(len(frame)) * 30, "D"))
    trust = pd.DataFrame({"user": frame.user, "trusted": frame.user.to_numpy()[::-1]})
    return recmodels.read(frame, tags=frame[["user", "item"]].assign(tag="good"), trust=trust)


@every_model
def test_scores_are_finite_and_within_the_scale(name):
    model = fitted(name, "none")
    assert np.isfinite(scores(model)).all()
    assert np.ptp(scores(model)) > 0
    if model.model.scores_ratings:
        assert 1 <= scores(model).min() <= scores(model).max() <= 5


@every_pairing
def test_a_saved_model_loads_whole(name, exposure, tmp_path):
    model = fitted(name, exposure)
    model.save(tmp_path / "model")
    loaded = recmodels.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.predict(PAIRS), model.predict(PAIRS))
    pd.testing.assert_frame_equal(loaded.recommend(), model.recommend())
    for table, frame in model.factors().items():
        pd.testing.assert_frame_equal(loaded.factors()[table], frame)


@every_pairing
def test_the_same_seed_gives_the_same_result_and_leaves_the_callers_random_state(name, exposure):
    expected = fitted(name, exposure)
    torch.manual_seed(123)
    state = torch.get_rng_state()
    again = fit(name, exposure=exposure)
    np.testing.assert_array_equal(scores(again), scores(expected))
    pd.testing.assert_frame_equal(again.recommend(), expected.recommend(), check_exact=True)
    assert torch.equal(torch.get_rng_state(), state)


@every_model
def test_a_batch_equals_its_single_calls(name):
    model = fitted(name, "none").model
    users, items = torch.tensor([7, 0, 31, 7]), torch.arange(fitted(name, "none").scorer.n_items)
    together = model.score_users(users)
    for row, user in enumerate(users):
        torch.testing.assert_close(model.score_users(user[None])[0], together[row], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            model.score_pairs(user.repeat(len(items)), items), together[row], atol=1e-4, rtol=1e-4
        )
    if isinstance(model, Factored) and (factors := model.factored(users)):
        torch.testing.assert_close(factors[0] @ factors[1].T, together, atol=1e-4, rtol=1e-4)


@every_pairing
def test_the_tile_size_changes_nothing(name, exposure):
    with tile_budget(30_000):
        tiled = scores(fit(name, exposure=exposure))
    np.testing.assert_allclose(tiled, scores(fitted(name, exposure)), atol=0.02, rtol=0.01)


@every_pairing
def test_unknown_ids_get_a_marked_fallback(name, exposure):
    user, item = FRAME.user[0], FRAME.item[0]
    pairs = pd.DataFrame(
        {"user": [user, "nobody", user, "nobody"], "item": [item, item, "nothing", "nothing"]}
    )
    predicted = fitted(name, exposure).predict(pairs)
    assert list(predicted.source) == ["model", "fallback", "fallback", "fallback"]
    assert np.isfinite(predicted.score).all()
    assert list(fitted(name, exposure).recommend("nobody", k=3).source) == ["fallback"] * 3


@every_pairing
def test_lists_hold_every_unseen_item_and_no_seen_one(name, exposure):
    lists = fitted(name, exposure).recommend(k=1000)
    assert lists.merge(FRAME, on=["user", "item"]).empty
    assert len(lists) == FRAME.user.nunique() * FRAME.item.nunique() - len(FRAME)
    assert (lists.groupby("user").score.diff().dropna() <= 0).all()


@pytest.mark.parametrize(("name", "exposure"), [one for one in PAIRINGS if one.values[0] in RATING_MODELS])
def test_rescaled_ratings_give_rescaled_predictions(name, exposure):
    rescaled = replace(
        DATA, scale=(-30.0, 50.0), rows=replace(DATA.rows, ratings=DATA.rows.ratings * 20 - 50)
    )
    np.testing.assert_allclose(
        (scores(fit(name, rescaled, exposure)) + 50) / 20, scores(fitted(name, exposure)), atol=0.02
    )


@cache
def lopsided_fold():
    data = recmodels.generate(users=200, items=120, ratings=6000)
    data = replace(data, rows=replace(data.rows, ratings=(data.rows.ratings >= 2.5).float()), scale=None)
    liked = torch.rand(len(data.rows), generator=torch.Generator().manual_seed(0)) < 0.5
    fold = next(
        folds(
            replace(data, rows=replace(data.rows, ratings=data.rows.ratings.maximum(liked))),
            Split(kind="random"),
        )
    )
    assert (fold.training.events.ratings == 1).float().mean() > 0.9
    return fold


@cache
def lopsided_metrics(name):
    model = fit_fold(recipe(name), lopsided_fold(), Loop(), torch.device("cpu"), exposure="none")
    return recmodels.evaluate(model, lopsided_fold().test)


@pytest.mark.parametrize(
    "name", [case(name, is_quick=name in PLAINEST) for name in RATING_MODELS if not name.endswith("_paper")]
)
def test_on_lopsided_ratings_no_default_loses_to_the_biases(name):
    assert lopsided_metrics(name)["test/rmse"] < lopsided_metrics("bias")["test/rmse"] + 0.002


@pytest.mark.parametrize("name", CLICK_MODELS)
def test_on_lopsided_ratings_a_click_model_beats_chance_and_keeps_up_with_popularity(name):
    metrics, training = lopsided_metrics(name), lopsided_fold().training
    unseen_pairs = training.n_users * training.n_items - len(training.events)
    precision_by_chance = metrics["test/rows"] / unseen_pairs
    assert metrics["test/precision@10"] > 2 * precision_by_chance
    if name not in [*BASELINES, "sasrec"]:  # which lists what comes next, where this split tests any row
        assert metrics["test/ndcg@10"] > lopsided_metrics("popular")["test/ndcg@10"] - 0.01


@every_pairing
def test_one_epoch_gives_a_usable_model(name, exposure):
    model = fit(name, exposure=exposure, trainer={"max_epochs": 1})
    assert np.isfinite(scores(model)).all()
    assert np.isfinite(model.recommend().score).all()


@every_pairing
@pytest.mark.parametrize("format", ["parquet", "npz", "safetensors", "csv"])
def test_export_has_users_and_items(name, exposure, format, tmp_path):
    fitted(name, exposure).export(tmp_path, format)
    assert {f"users.{format}", f"items.{format}", "export.json"} <= {path.name for path in tmp_path.iterdir()}
    tables = fitted(name, exposure).factors()
    assert set(tables["users"].user) == set(FRAME.user)
    assert set(tables["items"].item) == set(FRAME.item)


@every_model
def test_the_state_loads_into_a_fresh_module_and_a_copy_is_its_own(name):
    module, users = fitted(name, "none").model, torch.arange(5)
    fresh, twin = recipe(name).build(module.sizes).eval(), copy.deepcopy(module)
    fresh.load_state_dict(module.state_dict())
    expected = module.score_users(users)
    for other in fresh, twin:
        assert torch.equal(other.score_users(users), expected)
        for tensor in other.state_dict().values():
            tensor.zero_()
    assert torch.equal(module.score_users(users), expected)


@every_model
@torch.enable_grad()
def test_a_stock_optimizer_trains_the_module_further(name):
    model = copy.deepcopy(fitted(name, "none"))
    if name in BASELINES:
        pytest.skip("it has no parameters")
    module, before = model.model, scores(model)
    users, items = model.user_indices(PAIRS.user), model.item_indices(PAIRS.item)
    target, optimizer, losses = (
        module(users, items).detach() + 0.5,
        torch.optim.Adam(module.parameters(), 1e-3),
        [],
    )
    for _ in range(5):
        optimizer.zero_grad()
        losses.append((module(users, items) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert scores(model).mean() > before.mean()


class KillAfter(Callback):
    def __init__(self, epochs):
        self.left = epochs

    def on_train_epoch_start(self, trainer, module):
        self.left -= 1
        if self.left < 0:
            raise InterruptedError


@every_model
def test_a_run_killed_again_and_again_ends_like_an_unbroken_one(name, tmp_path):
    fold = next(folds(DATA))
    data = replace(fold.training, content=item_content(fold.catalogue, fold.training.n_items))
    for _ in range(30):
        try:
            loop = Loop(
                0,
                TrainerSettings(**SHORT),
                callbacks=[KillAfter(3)],
                checkpoints=tmp_path,
                checkpoint_seconds=0,
            )
            model = loop.train(recipe(name), data)
            break
        except InterruptedError:
            continue
    torch.testing.assert_close(model.state_dict(), fitted(name, "none").model.state_dict(), atol=0, rtol=0)


GRID = pd.DataFrame(
    [(f"u{u}", f"i{i}", 1.0 + (u * i) % 5) for u in range(9) for i in range(8) if (u + i) % 4],
    columns=["user", "item", "rating"],
)
DEGENERATE = {
    "one row": GRID[:1],
    "one user": GRID[GRID.user == "u1"],
    "one item": GRID[GRID.item == "i1"],
    "equal ratings": GRID.assign(rating=3.0),
    "all zero": GRID.assign(rating=0.0),
    "huge outliers": GRID.assign(rating=np.where(np.arange(len(GRID)) % 20, GRID.rating, 1e12)),
}


@every_pairing
@pytest.mark.parametrize("kind", DEGENERATE)
def test_degenerate_data_gives_finite_scores_or_a_clear_error(name, exposure, kind):
    data = with_side_tables(DEGENERATE[kind])
    if kind == "all zero" and name in CLICK_MODELS:
        with pytest.raises(recmodels.UserError, match="learns from clicks, and no row has a value above 0"):
            fit(name, data, exposure)
    elif kind in ("one row", "one item") and name == "sasrec":
        with pytest.raises(recmodels.UserError, match="no next item to learn"):
            fit(name, data, exposure)
    else:
        model = fit(name, data, exposure)
        assert np.isfinite(model.predict(GRID).score).all()
        assert np.isfinite(model.recommend().score).all()


def other_values(hint, value):
    """Valid values unlike the given one."""
    options = get_args(hint) if get_origin(hint) is not Literal and get_args(hint) else [hint]
    for option in options:
        if get_origin(option) is Literal:
            yield from get_args(option)
        elif option is bool:
            yield not value
        elif option is int:
            yield from (2, 1, 3, 0, 1000)
        elif option is float:
            yield from ((value or 1) * 0.5, (value or 0.2) * 3, 0.9, 1.5, 100.0)
        elif get_origin(hint) is list:
            yield ["ials"]
        elif option is str:
            yield from ("month", "year")


def each_setting():
    for name in PLAINEST:
        for key in recipe(name).settings.model_dump():
            yield pytest.param(name, key, id=f"{name}.{key}")


def outcome(name, needs_sessions, **settings):
    data, options = (ring_sessions(), {"repeats": True}) if needs_sessions else (DATA, {})
    model = fit(name, data, trainer={"max_epochs": 12}, **options, **settings)
    return scores(model).tolist(), [table.to_numpy().tolist() for table in model.factors().values()]


usual_outcome = cache(outcome)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "key"), list(each_setting()))
def test_each_setting_has_an_effect(name, key):
    field = recipe(name).family.Settings.model_fields[key]
    context = field.json_schema_extra["when"]
    value = getattr(recipe(name, **context).settings, key)
    needs_sessions = key == "network_epochs"  # the ranker has no network on data as small as DATA
    before = usual_outcome(name, needs_sessions, **context)
    for other in other_values(field.annotation, value):
        try:
            if other != value and outcome(name, needs_sessions, **context | {key: other}) != before:
                return
        except recmodels.UserError:
            continue
    pytest.fail(f"no value of {key} changed the result")


@pytest.mark.cuda
@every_pairing
def test_cuda_agrees_with_the_cpu(name, exposure, tmp_path):
    fitted(name, exposure).save(tmp_path / "model")
    np.testing.assert_allclose(
        scores(recmodels.load(tmp_path / "model", "cuda")),
        scores(fitted(name, exposure)),
        atol=2e-3,
        rtol=2e-3,
    )

    # The two devices draw different random numbers, so trained models agree only in quality.
    fold, loop = (
        next(folds(recmodels.generate(), Split(kind="random"))),
        Loop(0, TrainerSettings(max_epochs=8)),
    )
    expected = recmodels.evaluate(
        fit_fold(recipe(name), fold, loop, torch.device("cpu"), exposure), fold.test
    )
    on_gpu = fit_fold(recipe(name), fold, loop, torch.device("cuda:0"), exposure)
    metrics = recmodels.evaluate(on_gpu, fold.test)
    learns = not (
        recipe(name).learns_by_gradients and "pretend_gpu" in sys.modules
    )  # which has no backward pass
    for metric in {"test/rmse", "test/ndcg@10"} & expected.keys() if learns else ():
        assert metrics[metric] == pytest.approx(expected[metric], abs=0.03)

    on_gpu.save(tmp_path / "trained")
    on_gpu.export(tmp_path / "factors")
    np.testing.assert_allclose(
        scores(recmodels.load(tmp_path / "trained")), scores(on_gpu), atol=2e-3, rtol=2e-3
    )
    assert len(on_gpu.recommend([1, "nobody"], exclude=[3])) == 20
    assert len(on_gpu.recommend_group([1, 2], strategy="least_misery")) == 10
    if name not in [*BASELINES, "bias"]:  # these have no item vectors
        assert len(on_gpu.similar(3)) == 10
    assert len(on_gpu.recommend_from_history(FRAME[:5].assign(user="new"), explain=1)) == 10


@pytest.mark.parametrize("name", preset_cases())
def test_a_historys_scores_follow_its_times_and_not_the_order_of_its_entries(name):
    model = fitted(name, "none")
    histories = model.scorer.as_input(model.model, model.catalogue.histories[:20])
    in_order = histories.in_order()
    assert not torch.equal(in_order.columns, histories.columns)
    found, expected = (model.model.score_histories(own) for own in (in_order, histories))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
