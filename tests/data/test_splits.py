import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recmodels
from recmodels.data.holdout import latest_of_each_user
from recmodels.data.preparation import folds, partitions
from recmodels.data.side_data import with_min_tags
from recmodels.data.splits import Split

DATA = recmodels.generate()


def table(*rows, columns=("user", "item", "rating", "time")):
    return pd.DataFrame(rows, columns=list(columns)[: len(rows[0])])


def pairs_in(rows, catalogue):
    return set(zip(catalogue.users.take(rows.users), catalogue.items.take(rows.items), strict=True))


def held_out(fold):
    return set(fold.test.to_frame()[["user", "item"]].itertuples(index=False, name=None))


@pytest.mark.parametrize("kind", ["random", "temporal", "user_temporal", "last"])
def test_training_validation_and_test_divide_the_rows(kind):
    (partition,) = partitions(DATA, Split(kind=kind))
    fold, inner = partition.outer(), partition.inner()
    parts = [pairs_in(inner.training.rows, inner.catalogue), held_out(inner), held_out(fold)]
    assert all(parts)
    assert sum(map(len, parts)) == len(set.union(*parts)) == len(DATA.rows)
    assert parts[0] | parts[1] == pairs_in(fold.training.rows, fold.catalogue)
    assert pairs_in(inner.validation, inner.catalogue) <= parts[1]
    assert inner.training.cut == fold.training.cut == kind

    ordered = DATA.to_frame().sort_values("time", kind="stable")
    ordered["part"] = [
        next(n for n, part in enumerate(parts) if pair in part)
        for pair in zip(ordered.user, ordered.item, strict=True)
    ]
    assert ordered.part.is_monotonic_increasing == (kind == "temporal")
    assert ordered.groupby("user").part.is_monotonic_increasing.all() == (kind != "random")


def test_the_splits_seed_is_apart_from_the_models():
    first, second, third = (
        held_out(next(folds(DATA, Split(kind="random", seed=own), seed)))
        for own, seed in [(1, 0), (1, 2), (2, 2)]
    )
    assert first == second != third


@pytest.mark.parametrize("kind", ["random", "temporal", "user_temporal", "last"])
def test_split_gives_the_commands_rows_and_hides_their_tags(kind):
    fold = next(folds(DATA, Split(kind=kind)))
    train, test = recmodels.split(DATA, kind)
    pd.testing.assert_frame_equal(test.to_frame(), fold.test.to_frame())
    assert len(train) + len(test) == len(DATA)
    assert len(next(folds(train)).training.tags.users) == len(fold.training.tags.users) < len(DATA.tags)

    frame = DATA.to_frame().assign(note="kept")
    assert set(zip(*recmodels.split(frame, kind)[1][["user", "item"]].T.to_numpy(), strict=True)) == held_out(
        fold
    )


def test_random_holds_out_the_start_of_numpys_permutation():
    by_ids = DATA.to_frame().sort_values(["user", "item"])
    chosen = by_ids.iloc[np.random.default_rng(3).permutation(len(DATA.rows))[: len(DATA.rows) // 5]]
    assert held_out(next(folds(DATA, Split(kind="random"), seed=3))) == set(
        zip(chosen.user, chosen.item, strict=True)
    )


def test_temporal_tests_only_on_the_future():
    fold = next(folds(DATA, Split(kind="temporal")))
    assert fold.training.rows.times.max() <= fold.test.rows.times.min()


def test_kfold_tests_every_row_once():
    tests = [held_out(fold) for fold in folds(DATA, Split(kind="kfold", folds=3))]
    assert sum(map(len, tests)) == len(set.union(*tests)) == len(DATA.rows)


def test_none_trains_on_every_row():
    (partition,) = partitions(DATA, Split(kind="none"))
    fold = partition.outer()
    assert (len(fold.training.rows), partition.inner(), fold.test) == (len(DATA.rows), None, None)


def test_last_tells_close_times_apart_and_spares_a_users_only_row():
    rows = [("al", "z", 1, 1_800_000_002), ("al", "y", 2, 1_800_000_001), ("bo", "z", 3, 1_800_000_000)]
    assert held_out(next(folds(recmodels.read(table(*rows)), Split(kind="last")))) == {("al", "z")}


def test_time_splits_need_times():
    with pytest.raises(recmodels.UserError, match="split=last needs a time column"):
        next(folds(recmodels.read(table(("al", "z", 1))), Split(kind="last")))


def test_the_latest_rating_wins_and_count_models_keep_every_event():
    rows = [("al", "z", 4, 1_800_000_009), ("bo", "z", 1, 1_800_000_005), ("al", "z", 2, 1_800_000_001)]
    training = next(folds(recmodels.read(table(*rows)))).training
    assert training.scale.unstandardize(training.rows.ratings).tolist() == [4, 1]
    assert sorted(training.events.ratings.tolist()) == [1, 2, 4]


def test_no_repeat_of_a_held_out_pair_reaches_training():
    frame = DATA.to_frame()
    fold = next(
        folds(
            recmodels.read(pd.concat([frame, frame.sample(frac=0.5, random_state=0)])), Split(kind="random")
        )
    )
    assert pairs_in(fold.training.events, fold.catalogue) == pairs_in(fold.training.rows, fold.catalogue)
    assert len(fold.training.events) > len(fold.training.rows)


def test_tags_and_visits_on_held_out_pairs_do_not_reach_training():
    frame = DATA.to_frame()
    sides = {"tags": frame[["user", "item"]].assign(tag="x"), "events": frame[["user", "item"]]}
    data, tested = recmodels.read(frame[frame.index % 99 > 0], **sides), recmodels.read(frame[::99])
    for fold in (
        next(folds(recmodels.read(frame, **sides), Split(kind="random"))),
        next(folds(data, test=tested)),
    ):
        trained = pairs_in(fold.training.rows, fold.catalogue) - held_out(fold)
        assert (
            pairs_in(fold.training.tags, fold.catalogue)
            == pairs_in(fold.training.browsed, fold.catalogue)
            == trained
        )


def test_tags_match_the_genome_in_any_case():
    ratings, names = table(("al", "z", 1), ("bo", "y", 2)), ("user", "item", "tag")
    tags = table(("al", "z", " Dark "), ("bo", "y", "dark"), ("bo", "y", "odd"), columns=names)
    genome = table(("z", "DARK", 0.75), ("z", "light", 0.5), columns=("item", "tag", "relevance"))
    data = recmodels.read(ratings, tags=tags, genome=genome)
    fold = next(folds(data))
    assert fold.training.tags.tags.tolist() == [0, 0, 1]
    assert (fold.training.genome.tags.tolist(), fold.training.genome.relevance.tolist()) == ([0], [0.75])
    assert "Distinct tags found in the genome: 1 of 2" in fold.side_notes["genome"]
    assert list(with_min_tags(data, 2).to_frame().user) == ["bo"]


def dated(*rows):
    return recmodels.read(
        table(*[(*row[:2], f"2024-03-{row[2]:02}") for row in rows], columns=("user", "item", "date"))
    )


@pytest.mark.parametrize("split", [Split(kind="temporal", test=0.4), Split(kind="last")])
def test_a_pair_that_recurs_in_the_future_is_still_trained_on(split):
    data = dated(("al", "milk", 1), ("bo", "tea", 2), ("cy", "jam", 3), ("al", "milk", 8), ("bo", "jam", 9))
    fold = next(folds(data, split))
    assert pairs_in(fold.training.events, fold.catalogue) == {("al", "milk"), ("bo", "tea"), ("cy", "jam")}
    assert fold.training.events.times.max() == data.rows.times[2]
    assert (held_out(fold), fold.overlap_rows) == ({("bo", "jam")}, 1)


@given(st.lists(st.integers(1, 4), min_size=5, max_size=30).filter(lambda days: len(set(days)) > 1))
def test_equal_times_stay_on_one_side_of_the_cut(days):
    fold = next(folds(dated(*[(f"u{n}", "x", day) for n, day in enumerate(days)]), Split(kind="temporal")))
    assert fold.training.rows.times.max() < fold.test.rows.times.min()


@pytest.mark.parametrize("kind", ["temporal", "last", "given"])
def test_dated_side_rows_from_the_future_do_not_reach_training(kind):
    frame = DATA.to_frame().sort_values("time")
    side = frame.drop(columns="rating").assign(item=frame.item.iloc[0])
    past = frame[:-5000] if kind == "given" else frame
    trust = side.assign(trusted=side.user.to_numpy()[::-1]).drop(columns="item")
    data = recmodels.read(past, tags=side.assign(tag="x"), events=side, trust=trust)
    test = recmodels.read(frame[-5000:]) if kind == "given" else None
    fold = next(folds(data, Split(kind="random" if test else kind, validation=0), test=test))

    future = fold.test.to_frame()
    cuts = side.user.map(future.set_index("user").time) if kind == "last" else future.time.min()
    allowed = side[(side.time < cuts) & ~side.user.isin(future[future.item == side.item.iloc[0]].user)]
    assert len(fold.training.tags.users) == len(allowed) < len(side)
    assert len(fold.training.trust.users) <= len(trust[side.time < cuts].drop_duplicates(["user", "trusted"]))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=40), st.floats(0, 0.9))
def test_each_users_latest_baskets_are_held_out_whole(events, fraction):
    users, moments = torch.tensor(events).T
    expected = []
    for user, moment in events:
        own = [time for owner, time in events if owner == user]
        n_later = sum(time > moment for time in own)
        is_nearer = n_later + own.count(moment) / 2 <= int(len(own) * fraction + 1e-9)
        expected.append(moment > min(own) and (not n_later or is_nearer))
    assert latest_of_each_user(users, moments, fraction).tolist() == expected


def baskets(n_users=3, n_baskets=2, size=3, n_items=50):
    """Random items, with none twice for a user. Each user's baskets are a day apart."""
    rng = np.random.default_rng(0)
    items = rng.random((n_users, n_items)).argsort()[:, : n_baskets * size]
    days = np.arange(n_baskets).repeat(size) + rng.integers(3, size=(n_users, 1))
    users = np.arange(n_users).repeat(n_baskets * size)
    return pd.DataFrame({"user": users, "item": items.ravel(), "time": 1_700_000_000 + 86_400 * days.ravel()})


@pytest.mark.parametrize("kind", ["last", "user_temporal"])
def test_a_basket_is_tested_whole_unless_its_order_is_real(kind):
    rows = baskets()
    assert recmodels.split(rows, kind)[1].equals(rows.groupby("user").tail(3))
    found = recmodels.split(recmodels.read(rows, ordered=True), kind)[1].to_frame()
    assert found.item.tolist() == rows.groupby("user").tail(1).item.tolist()


@pytest.mark.parametrize("kind", ["auto", "random", "temporal", "user_temporal", "last"])
def test_on_noise_every_split_scores_at_chance_however_the_file_is_sorted(kind):
    rows = baskets(n_users=1200, n_baskets=3, size=5, n_items=100)
    train, test = recmodels.split(rows.sort_values(["user", "time", "item"]), kind)
    assert set(test.index) == set(recmodels.split(rows.sample(frac=1, random_state=0), kind)[1].index)
    chance = (10 / (100 - train.groupby("user").size()[test.user.unique()])).mean()
    recall = recmodels.evaluate(recmodels.fit("hybrid", train), test)["test/recall@10"]
    assert recall == pytest.approx(chance, rel=0.2)


def test_rows_of_one_time_for_each_user_have_no_last_basket():
    with pytest.raises(recmodels.UserError, match=r"No user has rows at two times.*data\.ordered=true"):
        recmodels.split(baskets(n_users=9, n_baskets=1), "last")


FRAME = DATA.to_frame()
_SECONDS = 1_700_000_000 + np.arange(len(FRAME))


@pytest.mark.parametrize(
    ("rows", "ordered", "expected"),
    [
        (FRAME, False, "temporal"),
        (FRAME.drop(columns="time"), False, "random"),
        (FRAME.assign(time="2024-01-01"), False, "random"),
        (FRAME.assign(time=1_700_000_000 + FRAME.user), False, "random"),
        (FRAME.sort_values(["user", "time"]).assign(time=_SECONDS), False, "user_temporal"),
        (FRAME.sort_values(["user", "time"]).drop(columns="time"), True, "user_temporal"),
        (FRAME.sort_values("time").drop(columns="time"), True, "temporal"),
    ],
    ids=["times", "none", "one date", "one time a user", "sessions", "lists", "a log"],
)
def test_auto_cuts_by_time_where_that_tests_known_users(rows, ordered, expected):
    data = recmodels.read(rows, ordered=ordered)
    fold = next(folds(data, Split()))
    assert fold.training.cut == next(folds(data)).training.cut == expected
    assert held_out(fold) == held_out(next(folds(data, Split(kind=expected))))


@pytest.mark.parametrize("kind", ["random", "last", "kfold"])
def test_the_refit_is_for_the_cut_that_was_tested(kind):
    partition = partitions(DATA, Split(kind=kind))[0]
    fold, whole = partition.outer(), partition.whole()
    assert (whole.training.cut, len(whole.training.rows)) == (fold.training.cut, len(DATA))
