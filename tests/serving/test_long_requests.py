"""A request for many users takes other routes than one for a few, and must give the same lists."""

from functools import cache

import pandas as pd
import pytest

import recmodels
from recmodels.models.ials import ImplicitALS
from recmodels.ops import compiled
from recmodels.ops.tiles import tile_budget

FRAME = recmodels.generate(users=90, items=60, ratings=1500).to_frame()
USERS = [*range(1, 41), 999, *range(41, 91)]  # with one who is unknown


@cache
def fitted(name):
    return recmodels.fit(name, FRAME, trainer={"max_epochs": 3})


@pytest.fixture(params=["pytorch", "compiled"], autouse=True)
def form(request, monkeypatch):
    monkeypatch.setattr(compiled, "MIN_WORK", 0 if request.param == "compiled" else 10**12)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ials", {}),
        ("ials", {"k": 70, "candidates": [*range(1, 30)], "exclude": [3]}),
        ("ials", {"exclude": {5: [1, 2, 3], 80: [4]}}),
        ("dpf", {"include_seen": True}),
        ("svdpp", {}),
        ("svdpp", {"rank_by": "rating"}),
        ("ease", {}),
        ("item_knn", {"rank_by": "rating"}),
        ("wpa_fcm", {"rank_by": "rating"}),
    ],
)
def test_lists_for_many_are_those_for_few(name, options):
    model = fitted(name)
    parts = [model.recommend(USERS[start : start + 7], **options) for start in range(0, len(USERS), 7)]
    with tile_budget(30_000):
        pd.testing.assert_frame_equal(
            model.recommend(USERS, **options), pd.concat(parts, ignore_index=True), atol=1e-4
        )


def test_rows_that_an_update_brought_stay_out_of_everyones_lists():
    model = fitted("ials")
    updated = model.update(
        taken := model.recommend(k=3)[["user", "item"]][::-1].assign(rating=5, time=FRAME.time.max())
    )
    lists = updated.recommend(k=60)
    assert len(lists.merge(pd.concat([FRAME, taken]), on=["user", "item"])) == 0
    assert len(lists) == 90 * FRAME.item.nunique() - len(FRAME) - len(taken)


def test_a_subclass_with_scores_of_its_own_is_ranked_by_them():
    class Contrary(ImplicitALS):
        def score_users(self, users):
            return -super().score_users(users)

    recmodels.register("contrary", Contrary)
    model = recmodels.fit("contrary", FRAME, epochs=2)
    assert model.recommend().query("user == 5").item.tolist() == model.recommend(5).item.tolist()


@pytest.mark.parametrize("name", ["svdpp", "ease"])
@pytest.mark.parametrize("budget", [40_000, None])
def test_reasons_are_the_items_that_a_history_misses_most(name, budget):
    model, options = fitted(name), {"include_seen": True}
    histories = pd.concat([FRAME[FRAME.user == user][:length] for user, length in ((3, 6), (4, 2), (5, 9))])
    histories = histories.assign(user=histories.user + 500)
    with tile_budget(budget):
        lists = model.recommend_from_history(histories, k=3, explain=3, **options)

    def scores(rows):
        return model.recommend_from_history(rows, k=60, **options).set_index("item").score

    for user, rows in histories.groupby("user"):
        losses = pd.DataFrame({item: scores(rows) - scores(rows[rows.item != item]) for item in rows.item})
        for row in lists[lists.user == user].itertuples():
            expected = losses.loc[row.item].nlargest(3).loc[lambda loss: loss > 0].index.tolist()
            assert [
                item for item in (row.because_1, row.because_2, row.because_3) if pd.notna(item)
            ] == expected
