"""A model saved by a release opens, whole, in every later one."""

from pathlib import Path

import pandas as pd
import pytest

import recmodels
from recmodels.models.migrations import FORMAT_VERSION
from recmodels.models.registry import FAMILIES, read_preset

FOLDER = Path(__file__).parent / "saved_models"
CURRENT = FOLDER / f"format-{FORMAT_VERSION}"
SAVED = sorted(path.parent for path in FOLDER.rglob("expected.csv"))
PRESETS = {
    **{name: {"rank": 2} for name in ("svdpp", "svdpp-lopsided", "kmeans_svdpp", "dpf", "ials")},
    **{name: {"hidden": 3} for name in ("crbm", "tag_r_crbm", "r_crbm_trust")},
    **{name: {} for name in ("tucker", "dgd", "wpa_fcm", "item_knn", "bias", "popular", "ease", "hybrid")},
    "sasrec": {"width": 4},
    "hybrid-sources": {"sources": [{"name": "dpf", "rank": 2}, "ease", {"name": "sasrec", "width": 4}]},
}


def behaviour(model):
    lists = model.recommend([1, 2, 3, 99], k=20).sort_values(["user", "item"], ignore_index=True)
    return lists[["user", "item", "score"]].assign(predicted=model.predict(lists[["user", "item"]]).score)


def test_every_family_has_a_saved_model_of_the_current_format():
    assert {read_preset(path.name.partition("-")[0])[0] for path in CURRENT.iterdir()} == set(FAMILIES)
    assert sum(folder.parent == FOLDER for folder in SAVED) == 14  # of format 1


@pytest.mark.parametrize("folder", SAVED, ids=lambda folder: str(folder.relative_to(FOLDER)))
def test_a_saved_model_still_gives_its_results_and_saves_again(folder, tmp_path):
    recmodels.load(folder).save(tmp_path)
    for model in recmodels.load(folder), recmodels.load(tmp_path):
        expected = pd.read_csv(folder / "expected.csv")
        pd.testing.assert_frame_equal(behaviour(model), expected, check_dtype=False, atol=1e-4, rtol=1e-4)
        assert len(model.factors()["users"]) == 16
