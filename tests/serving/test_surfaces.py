"""Audiences, similar items, caps, diversity, and the ordering of a caller's candidates."""

from collections import Counter
from functools import cache
from io import StringIO

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recmodels
from recmodels.ops.tiles import tile_budget
from recmodels.ops.top_k import top_k
from recmodels.ranking.chain import Lists
from recmodels.ranking.variety import Caps, Variety

FRAME = recmodels.generate(users=80, items=260, ratings=4000, seed=3).to_frame()
IDS = np.sort(FRAME.item.unique())
# The most popular items are all dramas, so a capped list has to look far down.
POPULAR = FRAME.item.value_counts().index[:220]
GENRES = {item: "Drama|War" if item % 7 == 0 else "Drama" for item in POPULAR}
GENRES |= {item: f"Genre {item % 9}" for item in IDS if item not in GENRES}
ITEMS = pd.DataFrame({"item": [*GENRES], "genres": [*GENRES.values()]}).assign(
    year=lambda rows: 1990 + rows.item % 6
)


@cache
def fitted(name):
    return recmodels.fit(name, recmodels.read(FRAME, items=ITEMS), trainer={"max_epochs": 3}, device="cpu")


@pytest.mark.parametrize("name", ["ials", "hybrid", "svdpp"])
def test_an_audience_is_ordered_by_activity_times_the_items_part_of_each_users_picks(name):
    model, items = fitted(name), IDS[[3, 50]].tolist()
    source = model.scorer.exposure or model.model
    scores = source.score_users(torch.arange(80)).double()
    chances = (scores.clamp(min=1e-6) if name == "ials" else scores.exp()) * (
        model.catalogue.seen.binarized().dense() == 0
    )
    expected = chances / chances.sum(1, keepdim=True) * (model.catalogue.seen.degrees()[:, None] + 1)
    with tile_budget(10**6):
        found = model.audience(items, k=20)
    assert (
        found.columns.tolist() == ["item", "user", "score", "rank"]
        and found["rank"].tolist() == [*range(1, 21)] * 2
    )
    np.testing.assert_allclose(
        found.score, expected[model.user_indices(found.user), model.item_indices(found.item)], rtol=0.02
    )
    np.testing.assert_allclose(
        found.score, expected[:, model.item_indices(items)].T.topk(20).values.flatten(), rtol=0.02
    )
    assert len(model.audience(items[0], k=999)) == 80 - (FRAME.item == items[0]).sum()
    assert len(model.audience(items[0], k=999, include_seen=True)) == 80
    with pytest.raises(recmodels.UserError, match="'nothing' was not in training"):
        model.audience("nothing")


@given(st.integers(0, 2**31), st.sampled_from([0.0, 0.3, 1.0]), st.integers(1, 3))
def test_varied_lists_are_the_greedy_picks_from_the_whole_order(seed, diversity, limit):
    torch.manual_seed(seed)
    scores, values, vectors = torch.randn(3, 40), torch.randint(7, (40, 2)), torch.randn(40, 4)
    values[:, 1].masked_fill_(values[:, 1] == values[:, 0], 6)
    vectors, limits = torch.nn.functional.normalize(vectors, dim=1), torch.tensor([limit] * 6 + [10**6])
    variety = Variety(Caps(values, limits), diversity, vectors)
    found = variety.lists(lambda depth, rows: Lists(*top_k(scores[rows], depth)), torch.arange(3), 8, 40)
    for row, listed in zip(scores, found.items.tolist(), strict=True):
        picks, order = [], row.argsort(descending=True).tolist()
        for _ in range(8):
            used = Counter(value for item in picks for value in values[item].tolist() if value != 6)
            gains = {
                item: max(1 - diversity, 1e-4) * (1 - rank / 100)
                - diversity * max([0, *(float(vectors[item] @ vectors[other]) for other in picks)])
                for rank, item in enumerate(order, 1)
                if item not in picks and all(used[value] < limit for value in values[item].tolist())
            }
            picks += [max(gains, key=gains.get)] if gains else []
        assert listed == picks + [-1] * (8 - len(picks))


LISTS = {
    "users": lambda model, **options: model.recommend(**options),
    "history": lambda model, **options: model.recommend_from_history(
        FRAME[:300].assign(user=lambda rows: 900 + rows.user), **options
    ),
    "group": lambda model, **options: model.recommend_group([1, 2], **options).assign(user=0),
    "fair": lambda model, **options: model.recommend_group([1, 2], strategy="fair", **options).assign(user=0),
    "similar": lambda model, **options: model.similar(IDS[:9], **options).rename(
        columns={"from_item": "user"}
    ),
}


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("name", ["hybrid", "svdpp"])
def test_every_kind_of_list_keeps_to_its_caps_and_stays_full(name, kind):
    lists = LISTS[kind](fitted(name), max_per=["Genres=2", "year=3"]).merge(ITEMS)
    assert (lists.groupby("user").size() == 10).all() and not lists.duplicated(["user", "item"]).any()
    assert (
        lists.assign(genre=lists.genres.str.split("|")).explode("genre").value_counts(["user", "genre"]).max()
        == 2
    )
    assert lists.value_counts(["user", "year"]).max() <= 3


@pytest.mark.parametrize("name", ["hybrid", "ease"])
def test_diversity_keeps_the_first_item_and_makes_the_others_less_alike(name):
    model = fitted(name)
    cosines = model.similar(k=999).set_index(["from_item", "item"]).score

    def likeness(lists):
        pairs = lists.merge(lists, on="user").query("item_x != item_y")
        return cosines[list(zip(pairs.item_x, pairs.item_y, strict=True))].mean()

    plain, varied = model.recommend(), model.recommend(diversity=0.7)
    assert likeness(varied) < 0.8 * likeness(plain)
    assert varied.item[::10].tolist() == plain.item[::10].tolist()
    pd.testing.assert_frame_equal(model.recommend(max_per={"year": 10}), plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_per": "genres"}, "as in genres=3"),
        ({"max_per": {"genres": 0}}, "from 1"),
        ({"max_per": "genre=3"}, "Did you mean 'genres'"),
        ({"diversity": 1.5}, "diversity must be at most 1"),
        ({"keep_all": True}, "needs some"),
        ({"keep_all": True, "candidates": [1], "exclude": [1]}, "nothing that leaves items out"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(recmodels.UserError, match=message):
        fitted("ials").recommend(1, **options)


@pytest.mark.parametrize("name", ["svdpp", "hybrid", "ease", "item_knn"])
def test_a_similar_items_score_is_a_cosine_for_one_item_or_for_all(name):
    model = fitted(name)
    every = model.similar(k=999)
    table = every.pivot(index="from_item", columns="item", values="score")
    assert every.score.between(-1, 1).all() and len(every) == len(IDS) * (len(IDS) - 1)
    np.testing.assert_allclose(table, table.T, atol=1e-5)
    np.testing.assert_allclose(
        model.similar(IDS[4]).score, every[every.from_item == IDS[4]].score[:10], atol=1e-5
    )


def test_similar_items_follow_a_change_of_the_parameters():
    model = recmodels.fit("ials", FRAME, epochs=2, device="cpu")
    assert model.similar(IDS[0], k=1).score[0] < 0.999
    first, last = model.item_indices(IDS[[0, -1]])
    model.model.item_vectors()[last] = model.model.item_vectors()[first]
    assert model.similar(IDS[0], k=1).item[0] == IDS[-1]


def test_bought_together_is_the_cosine_of_baskets_of_target_events():
    baskets = {("ann", 1): "ab", ("ann", 2): "acd", ("bo", 1): "ab", ("bo", 3): "b", ("cy", 3): "e"}
    rows = [
        (user, item, f"2024-01-0{day}", "buy") for (user, day), items in baskets.items() for item in items
    ]
    log = pd.DataFrame([*rows, ("ann", "e", "2024-01-01", "view")], columns=["user", "item", "time", "event"])
    model = recmodels.fit("popular", recmodels.read(log, target="buy", ordered=True))
    found = model.similar("a", by="baskets")
    assert dict(zip(found.item, found.score, strict=True)) == pytest.approx(
        {"b": 2 / 3, "c": 3**-0.5, "d": 3**-0.5}
    )
    assert model.similar("e", by="baskets").empty


def test_keep_all_returns_every_candidate_in_order():
    model, seen = fitted("hybrid"), FRAME.item[FRAME.user == 1].tolist()[:3]
    known = [*dict.fromkeys([*seen, *IDS[:20].tolist()])]
    found = model.recommend([1, "nobody"], k=2, candidates=["zzz", *known, "zzz", 9999], keep_all=True)
    for _, own in found.groupby("user"):
        assert own["rank"].tolist() == [*range(1, len(known) + 3)] and own.score.is_monotonic_decreasing
        assert set(own.item[:-2]) == set(known) and own.item[-2:].tolist() == ["zzz", "9999"]
        assert set(own.source[-2:]) == {"fallback"}
    by_user = model.recommend([1, 2], candidates={1: [seen[0], "x"], 2: ["y"]}, keep_all=True, explain=1)
    assert by_user[["user", "item", "rank"]].values.tolist() == [[1, seen[0], 1], [1, "x", 2], [2, "y", 1]]
    assert len(model.recommend_group([1, 2], candidates=[*known, "x"], keep_all=True)) == len(known) + 1


def test_the_commands_take_the_same_options(command):
    fitted("hybrid").save("model")

    def table(*words):
        return pd.read_csv(StringIO(command(*words).out))

    assert table("audience", "model", "--item", IDS[0], "-k", 7).shape == (7, 4)
    assert len(table("similar", "model", "--all", "-k", 2, "--by", "model")) == 2 * len(IDS)
    assert table("similar", "model", "--item", IDS[0]).columns[0] == "item"
    expected = fitted("hybrid").recommend(1, max_per="genres=3", diversity=0.3).item.tolist()
    assert (
        table("recommend", "model", "--user", 1, "--max-per", "genres=3", "--diversity", 0.3).item.tolist()
        == expected
    )
