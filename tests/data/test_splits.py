import numpy as np
import pandas as pd
import pytest

import recmodels
from recmodels.data.preparation import folds
from recmodels.data.side_data import with_min_tags
from recmodels.data.splits import Split

DATA = recmodels.generate()


def table(*rows, columns=("user", "item", "rating", "time")):
    return pd.DataFrame(rows, columns=list(columns)[: len(rows[0])])


def pairs_in(rows, catalogue):
    return set(zip(catalogue.users.take(rows.users), catalogue.items.take(rows.items), strict=True))


def held_out(fold):
    return set(fold.test.to_frame()[["user", "item"]].itertuples(index=False, name=None))


@pytest.mark.parametrize("kind", ["random", "temporal", "last"])
def test_training_validation_and_test_divide_the_rows(kind):
    fold = next(folds(DATA, Split(kind=kind)))
    parts = [
        pairs_in(fold.training.rows, fold.catalogue),
        pairs_in(fold.validation, fold.catalogue),
        held_out(fold),
    ]
    assert all(parts)
    assert sum(map(len, parts)) == len(set.union(*parts)) == len(DATA.rows)


def test_random_holds_out_the_start_of_numpys_permutation():
    chosen = DATA.to_frame().iloc[np.random.default_rng(3).permutation(len(DATA.rows))[: len(DATA.rows) // 5]]
    assert held_out(next(folds(DATA, Split(), seed=3))) == set(zip(chosen.user, chosen.item, strict=True))


def test_temporal_tests_only_on_the_future():
    fold = next(folds(DATA, Split(kind="temporal")))
    assert fold.training.rows.times.max() <= fold.test.rows.times.min()


def test_kfold_tests_every_row_once():
    tests = [held_out(fold) for fold in folds(DATA, Split(kind="kfold", folds=3))]
    assert sum(map(len, tests)) == len(set.union(*tests)) == len(DATA.rows)


def test_none_trains_on_every_row():
    fold = next(folds(DATA, Split(kind="none")))
    assert (len(fold.training.rows), fold.validation, fold.test) == (len(DATA.rows), None, None)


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
    fold = next(folds(recmodels.read(pd.concat([frame, frame.sample(frac=0.5, random_state=0)])), Split()))
    assert pairs_in(fold.training.events, fold.catalogue) == pairs_in(fold.training.rows, fold.catalogue)
    assert len(fold.training.events) > len(fold.training.rows)


def test_tags_and_visits_on_held_out_pairs_do_not_reach_training():
    frame = DATA.to_frame()
    data = recmodels.read(frame, tags=frame[["user", "item"]].assign(tag="x"), events=frame[["user", "item"]])
    for fold in next(folds(data, Split())), next(folds(data, test=recmodels.read(frame[:50]))):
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
    assert "Distinct tags found in the genome: 1 of 2" in fold.notes
    assert list(with_min_tags(data, 2).to_frame().user) == ["bo"]
