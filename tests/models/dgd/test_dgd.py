import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

import recmodels
from recmodels.evaluation.groupings import discovered, lgm
from recmodels.evaluation.groups import list_quality
from recmodels.ops.sparse import SparseRows
from tests.models.planted_groups import drifting_ratings, opposite_drifts, rising_and_falling, shared_users


def separation(model):
    """How well the home groups tell even users from odd ones."""
    homes = model.groups().drop_duplicates("user")
    return adjusted_rand_score(homes["user"] % 2, homes["group"])


@pytest.fixture(scope="module")
def rated():
    return recmodels.fit("dgd", drifting_ratings()[800:], exposure="none", device="cpu")


@pytest.mark.parametrize("generate", [opposite_drifts, rising_and_falling])
def test_opposite_drifts_are_separated_where_static_factors_fail(generate):
    assert separation(recmodels.fit("dgd", generate())) >= 0.95
    assert separation(recmodels.fit("dgd", generate(), periods=1, clusters=2)) < 0.1


def test_drift_in_ratings_is_separated_and_predicted(rated):
    assert separation(rated) >= 0.95
    assert recmodels.evaluate(rated, drifting_ratings()[:800])["test/rmse"] < 0.6


@pytest.mark.parametrize("name", ["dgd", "dgd_paper"])
@pytest.mark.parametrize("is_rated", [False, True])
def test_a_newcomer_gets_the_group_and_the_items_of_those_like_them(name, is_rated):
    data = shared_users(n_shared=0)[0]
    if is_rated:
        data = data.assign(rating=np.where(data.item // 40 == data.user % 3, 4.0 + data.item % 2, 1.0))
    model = recmodels.fit(name, data[data.user < 135], clusters=3, exposure="none", device="cpu")
    new = data[data.user >= 135].drop_duplicates(["user", "item"]).groupby("user").head(8)
    owners, items = torch.tensor(new.user.to_numpy()) - 135, model.item_indices(new.item)
    homes = model.groups().query("home")
    usual = homes.groupby(homes.user % 3).group.agg(lambda groups: groups.mode()[0])
    found = model.model.home_groups(SparseRows.from_pairs(owners, items, None, (15, 120)))
    assert found.tolist() == usual.tolist() * 5
    lists = model.recommend_from_history(new, k=5)
    assert is_rated or (lists.item // 40 == lists.user.astype(int) % 3).all()


def test_with_counts_of_events_a_newcomer_is_placed_by_their_items_and_not_by_their_ratings():
    data = shared_users(n_shared=0)[0]
    data = data.assign(rating=1.0 + data.item % 5)
    model = recmodels.fit("dgd", data, clusters=3, counts="events", exposure="none", device="cpu")
    # Items 0 to 39 are those of user 0's group, and items 40 to 79 those of user 1's.
    history = pd.DataFrame({"item": [0, 1, 2, 3, 4, 5, 40, 41], "rating": [1] * 6 + [5] * 2})
    homes = model.groups().query("home").set_index("user").group
    assert homes[0] != homes[1]
    assert model.groups(history).group.tolist() == [homes[0]]


@pytest.mark.parametrize("n_groups", [2, 3, 5])
def test_users_planted_in_two_groups_are_found_in_both(n_groups):
    data, truth = shared_users(n_groups)
    groups = recmodels.fit("dgd", data).groups()
    planted = groups.query("centre").set_index("group")["user"] % n_groups
    found = np.zeros_like(truth)
    found[groups["user"], planted[groups["group"]]] = True
    right, shared = (found == truth).all(1), truth.sum(1) == 2
    assert sorted(planted) == list(range(n_groups))
    assert right[shared].mean() >= 0.8
    assert right[~shared].mean() >= 0.98
    assert groups["home"].equals(~groups["user"].duplicated())
    assert groups.query("not home")["border"].all()


def test_overlap_can_be_turned_off_and_size_sets_the_count():
    groups = recmodels.fit("dgd", shared_users()[0], overlap="none", group_size=27).groups()
    assert groups["user"].is_unique
    assert groups["group"].nunique() == groups["centre"].sum() == 6


def test_clicks_and_ratings_both_survive_saving(rated, tmp_path):
    for name, model in {"rated": rated, "clicked": recmodels.fit("dgd", opposite_drifts(30, 40, 20))}.items():
        model.save(tmp_path / name)
        loaded = recmodels.load(tmp_path / name)
        assert loaded.model.scores_ratings == (name == "rated")
        pd.testing.assert_frame_equal(loaded.groups(), model.groups())
        options = {"strategy": "least_misery", "include_seen": True}
        pd.testing.assert_frame_equal(loaded.recommend_group(**options), model.recommend_group(**options))


def test_charts_show_the_centres_and_each_groups_rising_or_falling_taste():
    charts = recmodels.fit("dgd", opposite_drifts()).model.charts()
    assert len(charts["decision graph"].marked) == 2
    assert charts["group sizes"].values.tolist() == [60, 60]
    tastes = charts["group taste over time"].values
    assert ((tastes[:, -1] - tastes[:, 0]).abs() > 0.5).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"clusters": 21}, "clusters from 1 to 20"), ({"clusters": 2, "group_size": 5}, "not both")],
)
def test_impossible_counts_are_refused(settings, message):
    with pytest.raises(recmodels.UserError, match=message):
        recmodels.fit("dgd", opposite_drifts(20, 10, 10), **settings)


def test_group_lists_on_movielens_match_those_of_lgm_and_need_the_preferences(ml100k):
    data, test = (recmodels.read(ml100k / name) for name in ("u1.base", "u1.test"))
    model = recmodels.fit("dgd", data, clusters=20, exposure="ials")
    groupings = {
        "dgd": discovered(model.model, overlap=False),
        "ials": lgm(model.scorer.exposure, 20),
        "svdpp": lgm(model.model.predictor.static, 20),
    }
    quality = list_quality(model, test, groupings)
    assert quality["dgd"] > 0.98 * quality["ials"] > 1.1 * quality["svdpp"]
    assert recmodels.evaluate(model, test)["test/rmse"] < 0.89
