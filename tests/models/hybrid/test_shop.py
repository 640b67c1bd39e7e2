"""A shop's lists, on generated logs with planted habits, carts and titles."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recmodels
from recmodels.models.hybrid import signals
from recmodels.ops import memory
from recmodels.ops.tiles import tile_budget
from tests.support import ring_sessions

DAY = 86_400
TOPICS = "tea kettle", "trail shoes", "cat litter", "oil paint", "bike chain", "piano stool"


@cache
def habits():
    """Each user buys one staple every 10 days and another every 30, and now and then anything."""
    random, rows = np.random.default_rng(0), []
    for user in range(150):
        for item, gap in zip(random.choice(80, 2, replace=False), (10, 30), strict=True):
            rows += [(user, item, day) for day in range(random.integers(gap), 200, gap)]
        rows += [(user, random.integers(80), random.integers(200)) for _ in range(8)]
    log = pd.DataFrame(rows, columns=["user", "item", "time"]).assign(time=lambda log: 10**9 + DAY * log.time)
    train, test = recmodels.split(log, "temporal", test=0.1)
    return train, test, recmodels.fit("hybrid", train, repeats=True, device="cpu")


@cache
def carts():
    """Each user views 12 items, puts 4 of them in the cart, and buys those. One purchase each is held out."""
    random, rows = np.random.default_rng(0), []
    for user in range(300):
        items = random.choice(250, 12, replace=False)
        rows += [
            (user, item, kind)
            for kind, count in (("view", 12), ("cart", 4), ("buy", 4))
            for item in items[:count]
        ]
    log = pd.DataFrame(rows, columns=["user", "item", "event"])
    test = log[log.event == "buy"].drop_duplicates("user")
    return (
        log.drop(test.index),
        test,
        recmodels.fit("hybrid", recmodels.read(log.drop(test.index), target=["buy"])),
    )


@cache
def titled():
    """Users keep to one of six topics. The items from 240 on have a title and no rows."""
    random = np.random.default_rng(0)
    users = np.arange(400).repeat(6)
    rows = pd.DataFrame({"user": users, "item": users % 6 + 6 * random.integers(40, size=len(users))})
    return rows, pd.DataFrame(
        {"item": range(270), "title": [f"{TOPICS[item % 6]} no. {item}" for item in range(270)]}
    )


def pairs(frame):
    return set(zip(frame.user, frame.item, strict=True))


def test_with_repeats_staples_are_listed_and_measured_beside_the_users_own_history():
    train, test, model = habits()
    metrics = recmodels.evaluate(model, test, k=2)
    assert metrics["test/overlap_rows"] == 0 and metrics["test/repeat_share"] > 0.6
    assert (
        metrics["test/ndcg@2"]
        > 0.9 * metrics["test/history/ndcg@2"]
        > 0.7
        > 5 * metrics["test/popular/ndcg@2"]
    )
    assert metrics["test/repeats/ndcg@2"] > 0.85 > 0.1 > metrics["test/new/ndcg@2"]
    with pytest.raises(recmodels.UserError, match="also training rows"):
        recmodels.evaluate(model, train)


def test_lists_can_be_kept_to_seen_or_to_unseen_items(tmp_path):
    train, _, model = habits()
    model.save(tmp_path)
    model = recmodels.load(tmp_path)
    assert pairs(model.recommend(k=1)) <= pairs(train)
    assert pairs(model.recommend(k=80, only_seen=True)) == pairs(train)
    assert not pairs(model.recommend(include_seen=False)) & pairs(train)
    history = pd.DataFrame({"item": [3, 5, 3]})
    assert model.recommend_from_history(history, only_seen=True).item.tolist() == [3, 5]
    with pytest.raises(recmodels.UserError, match="cannot both"):
        model.recommend(only_seen=True, include_seen=False)


def test_a_history_or_an_update_gives_the_scores_of_the_same_trained_events():
    train, _, model = habits()
    own = train[train.user < 3]
    strangers = own.assign(user=own.user + 1000)
    expected = model.recommend([0, 1, 2]).score
    np.testing.assert_allclose(model.recommend_from_history(strangers).score, expected, atol=1e-4)
    newer = model.update(strangers)
    np.testing.assert_allclose(
        newer.recommend([1000, 1001, 1002]).score, newer.recommend([0, 1, 2]).score, atol=1e-4
    )


def test_what_is_in_the_cart_is_listed_and_only_purchases_are_seen():
    train, test, model = carts()
    metrics = recmodels.evaluate(model, test, k=1)
    assert metrics["test/hit_rate@1"] > 0.95 and "test/history/hit_rate@1" in metrics
    assert not pairs(model.recommend(k=50)) & pairs(train[train.event == "buy"])
    everything = recmodels.evaluate(model, pd.concat([test, test.assign(item=0, event="view")]), k=1)
    assert everything == metrics


def test_the_side_table_of_events_serves_as_other_kinds_do():
    train, test, _ = carts()
    data = recmodels.read(train[train.event == "buy"][["user", "item"]], events=train[train.event != "buy"])
    assert recmodels.evaluate(recmodels.fit("hybrid", data), test, k=1)["test/hit_rate@1"] > 0.95


def test_histories_and_updates_carry_kinds(tmp_path, caplog):
    model = carts()[2]
    visit = pd.DataFrame({"user": 999, "item": [1, 2, 2, 3], "event": ["view", "view", "Cart", "share"]})
    lists = model.recommend_from_history(visit, k=1, explain=1)
    assert lists[["item", "source", "because_1"]].values.tolist() == [[2, "model", 2]]
    assert "kinds share, so those rows were ignored" in caplog.text
    model.update(visit).save(tmp_path)
    newer = recmodels.load(tmp_path)
    assert newer.recommend(999, k=1)[["item", "source"]].values.tolist() == [[2, "model"]]
    bought = newer.update(pd.DataFrame({"user": [999], "item": [2]}))  # a row that names no kind is a target
    assert 2 not in bought.recommend(999, k=300).item.tolist()


@pytest.mark.parametrize("name", ["svdpp", "ials", "dpf"])
def test_other_models_keep_to_the_target_kinds(name):
    train = carts()[0].assign(time=lambda log: 10**9 + log.index)
    if name == "svdpp":
        train["rating"] = np.where(train.event == "buy", 1 + train.item % 5, np.nan)
    short = {"trainer": {"max_epochs": 3}, "device": "cpu"}
    model = recmodels.fit(name, recmodels.read(train, target="buy"), **short)
    bought = train[train.event == "buy"]
    assert len(model.catalogue.items) == bought.item.nunique()
    lists = pairs(model.recommend(k=300))
    assert not lists & pairs(bought) and lists & pairs(train)
    if name != "dpf":
        newer = model.update(
            train[:20].assign(user=777, item=lambda log: log.item + 1000 * (log.event == "view"))
        )
        assert newer.model.sizes.items == model.model.sizes.items and set(newer.recommend(777).source) == {
            "model"
        }


@pytest.mark.parametrize("source", ["ials", "bias"])
def test_a_source_serves_a_log_in_which_some_only_look(source):
    train = carts()[0].assign(rating=lambda log: np.where(log.event == "buy", 1 + log.item % 5, np.nan))
    data = recmodels.read(train[(train.user > 20) | (train.event != "buy")], target="buy")
    model = recmodels.fit("hybrid", data, sources=[source], trainer={"max_epochs": 3})
    lists = model.recommend([0, 30])
    assert set(lists.source) == {"model"} and np.isfinite(lists.score).all()


@pytest.mark.parametrize("name", ["hybrid", "svdpp"])
def test_an_item_that_has_only_a_title_is_listed_and_similar_to_its_topic(name, tmp_path):
    rows, items = titled()
    rows = rows.assign(rating=4 + rows.index % 2) if name == "svdpp" else rows
    recmodels.fit(name, recmodels.read(rows, items=items), trainer={"max_epochs": 5}).save(tmp_path)
    model = recmodels.load(tmp_path)
    assert model.recommend().item.max() < 240
    new = model.recommend(k=5, new_items=True)
    assert (
        (new.item >= 240).all() and (new.item % 6 == new.user % 6).all() and set(new.source) == {"attributes"}
    )
    assert (model.similar(241).item % 6 == 1).all()
    assert (model.similar(1, k=5, new_items=True).item % 6 == 1).all()

    # Beside others, a new item of the user's topic beats every old one of another topic.
    mixed = model.recommend(k=38, include_new=True)
    assert (mixed.item % 6 == mixed.user % 6).mean() > 0.98 and 0.02 < (mixed.item >= 240).mean() < 0.2
    pd.testing.assert_frame_equal(mixed, model.recommend(k=38, candidates=range(270)))

    newer = model.update(items=pd.DataFrame({"item": [900], "title": ["A brand-new cat litter"]}))
    assert set(newer.similar(900, k=5).item % 6) == {2}
    pd.testing.assert_frame_equal(newer.recommend(), model.recommend(), atol=1e-4)


@pytest.mark.parametrize("kind", ["text", "category", "vectors"])
def test_other_content_serves_as_titles_do(kind):
    rows, items = titled()
    vectors = np.eye(6)[items.item % 6] + 0.1 * np.random.default_rng(0).normal(size=(270, 6))
    column = {"text": items.title, "category": items.title.str[:3], "vectors": list(vectors)}[kind]
    model = recmodels.fit("hybrid", recmodels.read(rows, items=items[["item"]].assign(about=column)))
    assert model.model.sizes.content == ({"category": "attributes"}.get(kind, kind),)
    new = model.recommend(k=5, new_items=True)
    assert (new.item % 6 == new.user % 6).mean() > 0.98


def test_content_can_be_turned_off():
    model = recmodels.fit("hybrid", recmodels.read(titled()[0], items=titled()[1]), content=False)
    assert len(model.catalogue.items) == 240 and not model.model.signals.content


@cache
def sessions():
    data = ring_sessions()
    return data, recmodels.fit("hybrid", data, repeats=True, device="cpu")


def test_a_strangers_session_is_continued_by_a_rule_that_needs_the_network():
    model = sessions()[1]
    assert model.model.ranker.trust > 0
    for length, expected in (1, 11), (3, 13), (5, 10):
        session = pd.DataFrame({"item": range(10, 10 + length)})
        assert model.recommend_from_history(session, k=1).item.tolist() == [expected]


def test_lists_pairs_groups_and_tiles_agree_under_the_network():
    model = sessions()[1]
    lists = model.recommend(range(40))
    np.testing.assert_allclose(model.predict(lists[["user", "item"]]).score, lists.score, atol=1e-4)
    every = model.model.score_users(model.user_indices(range(40))).detach()
    np.testing.assert_allclose(every.topk(3).values, lists.score.to_numpy().reshape(40, 10)[:, :3], atol=1e-4)
    with tile_budget(10**5):
        np.testing.assert_allclose(model.recommend(range(40)).score, lists.score, atol=1e-4)
    np.testing.assert_allclose(model.recommend_group([7]).score, model.recommend(7).score, atol=1e-4)


def test_rare_items_of_a_large_catalogue_have_few_links_and_no_factors_but_are_served(monkeypatch):
    monkeypatch.setattr(signals, "_N_ALWAYS_FREQUENT", 10)
    rows = titled()[0]
    rare = pd.DataFrame({"user": range(400), "item": 1200 + np.arange(400)})
    model = recmodels.fit("hybrid", pd.concat([rows, rare]), links_per_item=20, held_out=0, device="cpu")
    own, indices = model.model.signals, model.item_indices(rare.item)
    assert len(own.taste.factors) <= 240 and own.links["neighbours"].matrix.degrees()[indices].max() == 2
    assert (
        model.recommend_from_history(rare[:50].assign(user=-rare.user - 1), k=2).eval(
            "item % 6 == (-user - 1) % 6"
        )
    ).mean() > 0.9
    vectors = model.model.item_vectors()
    topics = torch.stack([vectors[model.item_indices(range(topic, 240, 6))].mean(0) for topic in range(6)])
    assert torch.equal((vectors[indices] @ topics.T).argmax(1), torch.arange(400) % 6)
    assert len(model.update(rare.assign(user=rare.user[::-1].to_numpy())).recommend(0)) == 10


def test_a_fit_that_will_not_fit_is_refused_with_an_estimate(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**5)
    with pytest.raises(
        recmodels.UserError, match=r"hybrid, for 240 items and 2,400 events, needs about .* GB"
    ):
        recmodels.fit("hybrid", titled()[0])


def test_the_command_trains_on_a_shops_log_and_shows_the_ranker(command):
    log = sessions()[0].to_frame().assign(event="buy")
    pd.concat([log, log.assign(event="view")]).sort_index(kind="stable").to_csv("log.csv", index=False)
    choices = (
        "data.path=log.csv",
        "data.ordered=true",
        "data.target=[buy]",
        "split=last",
        "split.validation=0",
    )
    printed = command("train", "model=hybrid", *choices, "repeats=true", "output_dir=run")
    assert "Predicted: buy" in printed.err and "own history" in printed.out and "loses" not in printed.err
    assert json.loads(Path("run/metrics.json").read_text())["test/new/ndcg@10"] > 0.9
    [folder] = {path.parent for path in Path("run").rglob("events.out.*")}
    tags = EventAccumulator(str(folder)).Reload().Tags()["scalars"]
    assert {"network/loss", "network/validation_loss", "network/trust"} <= set(tags)
    seen = log.item[log.user == 0].nunique()
    assert len(command("recommend", "run", "--user", "0", "--only-seen").out.splitlines()) == 1 + seen


def test_a_run_says_when_its_model_loses_to_a_baseline_and_what_it_leaves_out(command):
    habits()[0].to_csv("log.csv", index=False)
    common = "train", "model=popular", "data.path=log.csv", "trainer.logger=false"
    assert (
        "loses to a baseline" in (said := command(*common, "repeats=true").err)
        and "own history gives" in said
    )
    assert "% of the test rows, whose users have those items already" in command(*common).err
