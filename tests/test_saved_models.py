"""A model saved by a release opens, whole, in every later one."""

from pathlib import Path

import pandas as pd
import pytest

import recmodels
from recmodels.models.registry import FAMILIES, read_preset

PRESETS = {
    **{name: {"rank": 2} for name in ("svdpp", "kmeans_svdpp", "dpf", "ials")},
    **{name: {"hidden": 3} for name in ("crbm", "tag_r_crbm", "r_crbm_trust")},
    **{name: {} for name in ("tucker", "dgd", "wpa_fcm", "item_knn", "bias", "popular", "ease")},
}


def behaviour(model):
    lists = model.recommend([1, 2, 3, 99], k=20).sort_values(["user", "item"], ignore_index=True)
    return lists[["user", "item", "score"]].assign(predicted=model.predict(lists[["user", "item"]]).score)


def test_every_family_has_a_saved_model():
    assert {read_preset(name)[0] for name in PRESETS} == set(FAMILIES)


@pytest.mark.parametrize("name", PRESETS)
def test_a_saved_model_still_gives_its_results(name):
    folder = Path(__file__).parent / "saved_models" / name
    model, expected = recmodels.load(folder), pd.read_csv(folder / "expected.csv")
    pd.testing.assert_frame_equal(behaviour(model), expected, check_dtype=False, atol=1e-4, rtol=1e-4)
    assert len(model.factors()["users"]) == 16
