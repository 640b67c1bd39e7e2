"""New items, new rows and warm starts."""

import copy
import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import recmodels
from recmodels.data.generator import generate_with_truth

DATA, TRUTH = generate_with_truth(300, 150, 12_000, side_tables=False)
FRAME = DATA.to_frame().sample(frac=1, random_state=0)
ITEMS = pd.DataFrame(
    {"item": DATA.items.strings.astype(int), "genres": [f"genre {group}" for group in TRUTH.item_groups]}
)
TEST, TRAIN = FRAME[:2000], FRAME[2000:]
IS_LATE = (TRAIN.user <= 30) | (TRAIN.item <= 8)
UPDATED = ["svdpp", "hybrid", "ease", "ials"]


@cache
def older(name):
    return recmodels.fit(
        name,
        recmodels.read(TRAIN[~IS_LATE], items=ITEMS[ITEMS.item > 4]),
        trainer={"max_epochs": 40},
        device="cpu",
    )


@pytest.mark.parametrize("name", UPDATED)
def test_an_update_recovers_most_of_a_retraining_and_leaves_the_old_model(name, tmp_path):
    model = older(name)
    state, lists = copy.deepcopy(model.scorer.state_dict()), model.recommend()
    model.update(TRAIN[IS_LATE]).save(tmp_path)
    torch.testing.assert_close(model.scorer.state_dict(), state, atol=0, rtol=0)
    pd.testing.assert_frame_equal(model.recommend(), lists)

    updated, retrained = recmodels.load(tmp_path), recmodels.fit(name, TRAIN, trainer={"max_epochs": 40})
    metric = "test/rmse" if name == "svdpp" else "test/ndcg@10"
    for test in TEST[TEST.user <= 30], TEST[TEST.item <= 8]:
        before, after, best = (recmodels.evaluate(one, test)[metric] for one in (model, updated, retrained))
        assert (after - before) / (best - before) > (0.5 if name == "svdpp" or test.user.max() <= 30 else 0.2)
    assert updated.recommend(k=200).merge(TRAIN, on=["user", "item"]).empty
    assert set(updated.predict(TEST).source) == {"model"}


def test_an_update_moves_the_trend():
    burst = pd.DataFrame({"user": range(1000, 1400), "item": 999, "rating": 5, "time": FRAME.time.max()})
    assert older("svdpp").update(burst).recommend("nobody", k=1).item.tolist() == [999]


def test_a_known_users_new_ratings_move_their_predictions():
    model = older("svdpp")
    unseen = model.recommend(40, k=30)[["user", "item"]]
    lower, higher = (
        model.update(unseen[:20].assign(rating=rating)).predict(unseen[20:]).score.mean() for rating in (1, 5)
    )
    assert lower + 0.3 < model.predict(unseen[20:]).score.mean() < higher


@pytest.mark.parametrize("name", ["svdpp", "hybrid", "ials"])
def test_items_with_attributes_and_no_rows_are_listed_only_on_request(name, tmp_path):
    older(name).save(tmp_path)
    arrivals = pd.DataFrame(
        {"item": [901, 902], "title": ["Known", "Odd"], "genres": ["genre 1|opera", "opera"]}
    )
    model = recmodels.load(tmp_path).update(items=arrivals)
    pd.testing.assert_frame_equal(model.recommend(40).drop(columns="title"), older(name).recommend(40))
    assert set(model.recommend(40, new_items=True).item) == {5, 6, 7, 8, 901}
    sources = model.recommend(40, candidates=[901, 20], include_seen=True).set_index("item").source
    assert sources.to_dict() == {901: "attributes", 20: "model"}
    assert set(model.recommend(40, candidates=[901, 902, 5]).title) == {"Known", ""}
    assert model.predict(pd.DataFrame({"user": 40, "item": [901, 902, 20]})).source.tolist() == [
        "attributes",
        "fallback",
        "model",
    ]
    assert set(model.factors()["items"].query("is_new").item) == {5, 6, 7, 8, 901}
    alike = model.similar(901, k=5).merge(ITEMS)
    assert (alike.genres == "genre 1").mean() > 0.5 and (alike.item > 8).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: recmodels.fit("item_knn", TEST, exposure="none").update(TRAIN), "init="),
        (
            lambda: recmodels.fit("bias", TEST, exposure={"name": "dpf", "epochs": 1}).update(TRAIN),
            "exposure model",
        ),
        (lambda: older("svdpp").update(TRAIN[["user", "item"]]), "needs a rating column"),
        (lambda: older("svdpp").update(TRAIN.assign(rating=TRAIN.rating * 20)), "its scale"),
        (lambda: older("svdpp").update(), "needs rows, items or users"),
        (lambda: older("ease").recommend(40, new_items=True), "no item without rows"),
        (lambda: older("ease").update(items=ITEMS).recommend(40, new_items=True), "no item without rows"),
        (lambda: recmodels.fit("ials", TRAIN, init=older("svdpp")), "init is a model of svdpp"),
        (lambda: recmodels.fit("svdpp", TRAIN, init=older("svdpp"), rank=4), "init has rank=15"),
        (lambda: recmodels.fit("ease", TRAIN, init=older("ease")), "no factors"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(recmodels.UserError, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "settings"), [("svdpp", {}), ("svdpp", {"solver": "adam"}), ("ials", {}), ("hybrid", {})]
)
def test_a_warm_start_keeps_the_coordinates_and_the_quality(name, settings):
    settings = settings | {"rank": 7, "exposure": "none"}
    first = recmodels.fit(name, TRAIN[(TRAIN.user > 8) & (TRAIN.item > 3)], **settings)
    warm, cold = (recmodels.fit(name, TRAIN, init=init, seed=1, **settings) for init in (first, None))
    old, new = (one.model.item_vectors()[one.item_indices(range(4, 150))] for one in (first, warm))
    assert torch.cosine_similarity(old, new).mean() > 0.9
    metric = "test/rmse" if name == "svdpp" else "test/ndcg@10"
    assert recmodels.evaluate(warm, TEST)[metric] == pytest.approx(
        recmodels.evaluate(cold, TEST)[metric], abs=0.012
    )


def test_the_commands(command):
    for name, rows in {"old": TRAIN[~IS_LATE], "new": TRAIN[IS_LATE], "all": TRAIN, "items": ITEMS}.items():
        rows.to_csv(f"{name}.csv", index=False)
    printed = command(
        "train",
        "model=ials",
        "model.rank=5",
        "data.path=old.csv",
        "data.items_path=items.csv",
        "output_dir=a",
    ).err
    assert "genres (6 categories)" in printed
    assert len(command("recommend", "a", "--user", 40, "--new-items").out.splitlines()) == 9

    assert "30 new users" in command("update", "a", "new.csv", "--output", "b").err
    assert "model" in command("recommend", "b", "--user", 1).out
    ITEMS[["item"]].assign(aisle=ITEMS.item % 3).to_csv("aisles.csv", index=False)
    command("update", "b", "--items", "aisles.csv", "--item-types", "aisle=category", "--output", "typed")
    with pytest.raises(SystemExit, match="only = and !="):
        command("recommend", "typed", "--user", 1, "--where", "aisle>1")
    with pytest.raises(SystemExit, match="not empty"):
        command("update", "a", "new.csv", "--output", "a/model")

    command("train", "init=a", "data.path=all.csv", "output_dir=c")
    assert recmodels.load("c").model.settings.rank == 5
    # Only rows that the earlier model never saw can test its successor.
    assert json.loads(Path("c/metrics.json").read_text())["test/rows"] == pytest.approx(
        IS_LATE.sum() / 5, rel=0.2
    )


@pytest.mark.cuda
@pytest.mark.parametrize("name", UPDATED)
def test_an_update_on_cuda_agrees_with_the_cpu(name):
    expected, found = (
        copy.deepcopy(older(name)).to(device).update(TRAIN[IS_LATE], items=ITEMS)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(found.predict(TEST).score, expected.predict(TEST).score, atol=5e-3)
    if name != "ease":
        assert (
            len(
                recmodels.fit(
                    name, TRAIN, init=older(name), device="cuda", trainer={"max_epochs": 2}
                ).recommend(1)
            )
            == 10
        )


def test_a_warm_start_from_a_model_that_was_cut_short_makes_up_for_it():
    short = recmodels.fit("svdpp", TRAIN, exposure="none", trainer={"max_epochs": 2})
    warm, cold = (
        recmodels.evaluate(recmodels.fit("svdpp", TRAIN, init=init, exposure="none"), TEST)
        for init in (short, None)
    )
    assert warm["test/rmse"] < cold["test/rmse"] + 0.005
