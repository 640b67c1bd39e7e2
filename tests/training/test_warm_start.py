"""A fit with `init=` relies only on rows that the earlier model learned, and is never tested on them."""

from functools import cache

import numpy as np
import pytest
import torch

import recmodels
from recmodels.data.preparation import folds
from recmodels.training.warm_start import earlier_models
from tests.support import case

ROWS = recmodels.generate(200, 100, 8000, side_tables=False).to_frame().sample(frac=1, random_state=0)
TEST = ROWS[:1500]
TRAIN = ROWS[1500:]
# Three ratings in ten are turned upside down, as in a file that is later corrected.
REVERSED = TRAIN.assign(rating=np.where(np.arange(len(TRAIN)) % 10 < 3, 6 - TRAIN.rating, TRAIN.rating))


def fit(rows, name="svdpp", **options):
    return recmodels.fit(name, rows, exposure="none", device="cpu", **options)


def rmse(model):
    return recmodels.evaluate(model, TEST)["test/rmse"]


@cache
def cold_fit(name="svdpp"):
    return fit(TRAIN, name)


def test_only_rows_that_were_fitted_with_the_same_value_count_as_learned():
    model = fit(TRAIN[:4000], epochs=2).update(TRAIN[4000:])
    corrected = TRAIN.assign(rating=np.where(np.arange(len(TRAIN)) < 10, TRAIN.rating % 5 + 1, TRAIN.rating))
    earlier = earlier_models(model, next(folds(recmodels.read(corrected))))["model"]
    assert earlier.is_new.sum() == len(TRAIN) - 4000 + 10
    assert earlier.seen_fraction == pytest.approx(3990 / len(TRAIN), rel=0.03)


def test_after_updates_a_warm_start_equals_a_cold_fit():
    model = fit(TRAIN[:1600])
    for start in range(1600, len(TRAIN), 1000):
        model = model.update(TRAIN[start : start + 1000])
    assert rmse(fit(TRAIN, init=model)) < rmse(cold_fit()) + 0.004


@pytest.mark.parametrize(
    "name",
    [
        case(name, is_quick=name in ("svdpp", "tucker"))
        for name in ("svdpp", "tucker", "kmeans_svdpp", "dgd", "r_crbm")
    ],
)
def test_after_a_corrected_file_a_warm_start_equals_a_cold_fit(name):
    assert rmse(fit(TRAIN, name, init=fit(REVERSED, name))) < rmse(cold_fit(name)) + 0.004


@pytest.mark.parametrize(("name", "settings"), [("tucker", {}), ("kmeans_svdpp", {}), ("dpf", {"rank": 6})])
def test_a_whole_fit_from_an_outdated_model_keeps_its_coordinates(name, settings):
    options = settings | {"trainer": {"max_epochs": 15}}
    earlier = fit(TRAIN[:4000], name, seed=1, **options)
    warm, afresh = (fit(TRAIN, name, init=init, **options) for init in (earlier, None))

    def item_factors(model):
        return model.factors()["items"].set_index("item").filter(regex=r"^f\d")

    def cosine_to_earlier(model):
        old, new = item_factors(earlier).align(item_factors(model), join="inner", axis=0)
        return torch.cosine_similarity(torch.tensor(old.to_numpy()), torch.tensor(new.to_numpy())).mean()

    assert cosine_to_earlier(warm) > cosine_to_earlier(afresh) + 0.1
    np.testing.assert_allclose(warm.predict(TEST).score, afresh.predict(TEST).score, atol=2e-3)


def test_it_says_what_the_data_leaves_out(caplog):
    fit(TRAIN[(TRAIN.user > 7) & (TRAIN.item > 2)], init=cold_fit(), epochs=2)
    assert "leaves out 7 users and 2 items" in caplog.text
    assert "use update" in caplog.text
    caplog.clear()
    fit(ROWS, init=cold_fit(), epochs=2)
    assert not caplog.text


def test_what_any_ancestor_learned_is_never_tested_on(tmp_path):
    # The model in between knows neither those rows nor the first users.
    first = fit(ROWS[500:], epochs=2)
    fit(TRAIN[TRAIN.user > 20], init=first, epochs=2).save(tmp_path)
    latest = fit(TRAIN, init=tmp_path, epochs=2).update(TRAIN[:5])
    metrics = recmodels.evaluate(latest, TEST)
    assert metrics["test/overlap_rows"] == 1000
    assert metrics["test/rows"] == 500
    with pytest.raises(recmodels.UserError, match="started from with init="):
        recmodels.evaluate(latest, TEST[500:])
    with pytest.raises(recmodels.UserError, match="started from with init="):
        fit(TRAIN, init=first, validation=TEST[500:])
    # Those rows do not count as seen, so their items may still be listed.
    assert not latest.recommend(k=100).merge(TEST[500:], on=["user", "item"]).empty


def test_the_command_tests_on_nothing_that_an_ancestor_learned(command):
    for name, rows in {"all": ROWS, "train": TRAIN, "test": TEST}.items():
        rows.to_csv(f"{name}.csv", index=False)
    quick = "model=ials", "trainer.max_epochs=1", "trainer.logger=false"
    command("train", "data.path=all.csv", "split=none", "output_dir=a", *quick)
    command("train", "data.path=train.csv", "split=none", "init=a", "output_dir=b", *quick)
    with pytest.raises(SystemExit, match="All 1,500 test rows"):
        command("train", "data.path=train.csv", "data.test_path=test.csv", "init=b", *quick)
