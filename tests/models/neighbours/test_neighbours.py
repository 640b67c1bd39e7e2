import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import normalize

import recmodels
from recmodels.data.generator import generate_with_truth
from recmodels.models.registry import recipe
from recmodels.training.loop import train
from tests.models.kmeans_svdpp.planted import camps
from tests.support import prepared

DATA = prepared(recmodels.generate(40, 30, 500, side_tables=False))
EVERYONE = torch.arange(DATA.n_users)


def test_the_papers_settings_compute_the_papers_equations():
    """With nothing projected away and no clusters: fill by items, then predict by users."""
    model = train(recipe("wpa_fcm_paper", clustering="none", neighbours=7, fill_neighbours=4), DATA)
    ratings, rated = DATA.matrix().dense().double(), DATA.matrix().binarized().dense().double()
    means = ratings.sum(1, keepdim=True) / rated.sum(1, keepdim=True)
    centred = (ratings - means) * rated

    def nearest_mean(similarity, values, count):
        weights, chosen = similarity.clamp(min=0).topk(count)
        return weights @ values[chosen] / weights.sum().clamp(min=1e-12)

    def cosines(rows):
        return (normalize(rows) @ normalize(rows).T).fill_diagonal_(0)

    filled, of_items = centred.clone(), cosines(centred.T)
    for user, item in (rated == 0).nonzero():
        filled[user, item] = nearest_mean(of_items[item] * rated[user], centred[user], 4)
    expected = means + torch.stack([nearest_mean(row, filled, 7) for row in cosines(filled)])
    torch.testing.assert_close(model.score_users(EVERYONE), expected.float(), atol=1e-3, rtol=0)


def test_a_filled_cell_counts_for_its_weight():
    model = train(recipe("wpa_fcm", fill_share=0, fill_weight=0.3), DATA)
    rated, weights = model.by_user.matrix.binarized().dense() > 0, model.user_lists.matrix.dense()
    cells = model.by_user.matrix.dense().where(
        rated, model.fill_gain * model.subspace.points @ model.subspace.basis.T
    )
    counts = torch.where(rated, 1, 0.3)
    votes = weights @ (counts * cells) / (weights @ counts + model.settings.damping)
    torch.testing.assert_close(model.score_users(EVERYONE), model.bias.score_users(EVERYONE) + votes)


@pytest.mark.parametrize(
    "name",
    [
        "item_knn",
        "item_fcm_knn",
        "user_knn",
        "kmeans_knn",
        "fcm_knn",
        "filled_knn",
        "wpa_fcm",
        "kmeans_svdpp",
    ],
)
def test_a_new_user_is_served_about_as_well_as_a_trained_one(name):
    data = prepared(recmodels.generate(300, 80, 9000, side_tables=False))
    rows = data.rows
    held_out = (rows.users >= 270) & (torch.rand(len(rows)) < 0.3)
    known, test = rows[~held_out], rows[held_out]

    def part(chosen):
        return type(data)(int(chosen.users.max()) + 1, data.n_items, chosen, chosen)

    def error(scores):
        return (scores[test.users - 270, test.items] - test.ratings).square().mean().sqrt()

    settings = {"rounds": 10, "epochs": 20} if name == "kmeans_svdpp" else {}
    trained = train(recipe(name, **settings), part(known)).score_users(torch.arange(270, 300))
    model = train(recipe(name, **settings), part(known[known.users < 270]))
    assert error(model.score_histories(part(known).matrix()[270:])) < error(trained) + 0.04
    assert (
        error(trained) < error(train(recipe("bias"), part(known)).score_users(torch.arange(270, 300))) - 0.05
    )


def test_fuzzy_clusters_are_the_planted_groups():
    data, truth = generate_with_truth(groups=4, overlap=0, side_tables=False)
    model = train(recipe("wpa_fcm", clusters=4), prepared(data))
    assert adjusted_rand_score(truth.user_groups[:, 0], model.groups()["group"]) > 0.8


@pytest.mark.parametrize("name", ["wpa_fcm", "kmeans_knn", "fcm_knn", "kmeans_svdpp"])
def test_a_history_is_placed_in_the_group_of_the_user_who_has_it(name):
    data = prepared(camps(generosity=0.3))
    model = train(recipe(name, clusters=3, epochs=20), data)
    assert (model.home_groups(data.matrix()) == model.groups()["group"]).float().mean() > 0.97


def test_export_has_centres_memberships_and_neighbours():
    model = recmodels.fit("wpa_fcm", recmodels.generate(60, 30, 700), clusters=3, exposure="none")
    tables, groups = model.factors(), model.groups()
    memberships = tables["users"].set_index("user").filter(regex="^membership").loc[groups.user]
    np.testing.assert_allclose(memberships.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(memberships.max(axis=1), groups.membership)
    assert len(tables["centres"]) == 3
    assert set(tables["user_neighbours"].neighbour_user) <= set(groups.user)


@pytest.mark.parametrize("name", ["user_knn", "item_knn", "wpa_fcm", "wpa_fcm_paper"])
def test_constant_raters_are_predicted_their_constant(name):
    rows = [(user, item, 1 + user % 5) for user in range(30) for item in range(12) if (user + item) % 3]
    frame = pd.DataFrame(rows, columns=["user", "item", "rating"])
    model = recmodels.fit(name, frame, baseline="means", exposure="none")
    pairs = pd.DataFrame({"user": range(30), "item": 0})
    np.testing.assert_allclose(model.predict(pairs).score, 1 + pairs.user % 5, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("wpa_fcm", {"clusters": 41}, "41 clusters of 40 users"),
        ("item_fcm_knn", {"clusters": 31}, "31 clusters of .* items"),
        ("kmeans_svdpp", {"clusters": 41}, "41 clusters of 40 users"),
        ("wpa_fcm", {"fuzzifier": 1}, "fuzzifier must be above 1"),
    ],
)
def test_impossible_settings_are_named(name, settings, message):
    with pytest.raises(recmodels.UserError, match=message):
        train(recipe(name, **settings), DATA)


@pytest.mark.parametrize("name", ["wpa_fcm", "kmeans_knn", "kmeans_svdpp", "kmeans_svdpp_paper"])
@pytest.mark.parametrize("clusters", [1, DATA.n_users])
def test_any_possible_number_of_clusters_works(name, clusters):
    model = train(recipe(name, clusters=clusters, epochs=3, **({"rounds": 2} if "svd" in name else {})), DATA)
    assert model.score_users(EVERYONE).isfinite().all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "limit"), [("kmeans_svdpp", 0.895), ("wpa_fcm", 0.924), ("item_knn", 0.925), ("user_knn", 0.945)]
)
def test_error_on_movielens(name, limit, ml100k):
    test = recmodels.read(ml100k / "u1.test").to_frame()
    errors = recmodels.fit(name, ml100k / "u1.base", exposure="none").predict(test).score - test.rating
    assert errors.pow(2).mean() ** 0.5 <= limit


@pytest.mark.exhaustive
def test_memberships_do_not_collapse_on_movielens(ml100k, real_data):
    for path in ml100k / "u.data", real_data / "ml-latest-small/ratings.csv":
        groups = recmodels.fit("wpa_fcm", path, exposure="none").groups()
        assert groups.group.nunique() == 10
        assert groups.membership.mean() >= 0.4
        assert groups.group.value_counts(normalize=True).max() <= 0.5
