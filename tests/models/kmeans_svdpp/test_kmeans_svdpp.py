from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.nn.functional import cosine_similarity

import recmodels
from recmodels.data.indexed import Sizes
from recmodels.models.kmeans_svdpp.factors import ClusterFactors, fit_users
from recmodels.models.kmeans_svdpp.independent import independent_stages
from recmodels.models.kmeans_svdpp.kmeans import RatedKMeans, completed_row_distances, random_centres
from recmodels.models.kmeans_svdpp.mixture import wishart_root
from recmodels.models.svdpp.factors import as_features
from recmodels.models.svdpp.settings import SVDppSettings
from tests.models.kmeans_svdpp.planted import GROUPS, RANK, camps, planted, recovery, rmse
from tests.support import prepared, ragged_matrix, step_through


@pytest.mark.parametrize("rank", [RANK, 8])
def test_it_recovers_groups_with_their_own_item_factors_and_beats_svdpp(rank):
    training, test = planted()
    model = recmodels.fit("kmeans_svdpp", training, rank=rank, clusters=GROUPS, epochs=40, exposure="none")
    assert recovery(model) > 0.9
    assert rmse(model, test) < rmse(recmodels.fit("svdpp", training, rank=rank, exposure="none"), test) - 0.02


@pytest.mark.parametrize("seed", range(10))
def test_it_recovers_camps_whose_members_differ_more_in_generosity_than_in_taste(seed):
    count = 2 + seed % 5
    rows = camps(count, generosity=0.9, taste=0.6, each=45, seed=seed)
    model = recmodels.fit("kmeans_svdpp", rows, clusters=count, epochs=8, seed=seed, exposure="none")
    assert recovery(model, count) >= 0.95


def test_clusters_that_agree_get_nearly_the_same_item_factors():
    training, _ = planted()
    one_group = training[training.user % GROUPS == 0]
    items = recmodels.fit(
        "kmeans_svdpp", one_group, rank=RANK, clusters=2, exposure="none"
    ).model.factors.items
    assert (items[0] - items[1]).norm() < 0.1 * items[0].norm()


def test_a_users_cost_is_the_gaussian_marginal_likelihood():
    ratings, items, mean = ragged_matrix(6, 9), torch.randn(9, 3), torch.randn(6, 3)
    by_item, by_user, root = torch.rand(9) + 0.5, torch.rand(6) + 0.5, torch.randn(3, 3)
    precision = root @ root.T + torch.eye(3)
    vectors, costs = fit_users(ratings, items, by_item, by_user, mean, precision)
    for user in ratings.degrees().nonzero()[:, 0].tolist():
        row = ratings[user : user + 1]
        features, noise = as_features(items)[row.columns], 1 / (by_user[user] * by_item[row.columns])
        covariance = features @ precision.inverse() @ features.T + noise.diag()
        surprise = row.values - items[row.columns, 0] - features @ mean[user]
        expected = -MultivariateNormal(torch.zeros(len(noise)), covariance).log_prob(surprise)
        assert costs[user] + (2 * torch.pi * noise).log().sum() / 2 == pytest.approx(
            float(expected), abs=5e-3
        )
        posterior = mean[user] + precision.inverse() @ features.T @ covariance.inverse() @ surprise
        torch.testing.assert_close(vectors[user], posterior, atol=1e-3, rtol=0)


def test_wishart_draws_have_the_right_mean():
    scatter = torch.tensor([[2.0, 0.8], [0.8, 1.0]])
    roots = wishart_root(scatter.expand(20_000, 2, 2), torch.full((20_000, 1), 5.0))
    torch.testing.assert_close((roots @ roots.mT).mean(0), 5 * scatter.inverse(), atol=0, rtol=0.03)


def test_distances_between_completed_rows_need_no_rows():
    users, items, labels = torch.randn(12, 3), torch.randn(3, 20, 3), torch.arange(12) % 3
    rows = torch.einsum("uiw,uw->ui", torch.stack([as_features(table) for table in items])[labels], users)
    rows += items[labels, :, 0]
    rows -= rows.mean(1, keepdim=True)
    centres = torch.stack([rows[labels == cluster].mean(0) for cluster in range(3)])
    expected = 1 - cosine_similarity(rows[:, None], centres, dim=2)
    torch.testing.assert_close(completed_row_distances(users, items, labels), expected)


def test_a_centre_averages_over_raters_only():
    ratings, factors = ragged_matrix(15, 6), ClusterFactors(Sizes(15, 6, 0), 2, 1)
    stage = RatedKMeans(factors, ratings, random_centres(ratings, 2))
    stage.step(0, 0)
    cells = ratings.dense().where(ratings.binarized().dense() > 0, torch.nan)
    expected = torch.stack([cells[factors.labels == cluster].nanmean(0).nan_to_num() for cluster in range(2)])
    torch.testing.assert_close(stage.centres.T, expected)


def test_independent_clusters_learn_nothing_from_each_others_ratings():
    data = prepared(recmodels.generate(40, 30, 500, side_tables=False))

    def fitted_items(data):
        torch.manual_seed(0)
        factors = ClusterFactors(data.sizes, 2, 2)
        factors.labels = torch.arange(40) % 2
        for stage in independent_stages(factors, data, 0, SVDppSettings(solver="adam", rank=2)):
            step_through(stage, 3)
        return factors.items

    rows = replace(data.rows, ratings=data.rows.ratings.where(data.rows.users % 2 == 0, -data.rows.ratings))
    before, after = fitted_items(data), fitted_items(replace(data, rows=rows))
    torch.testing.assert_close(after[0], before[0])
    assert not torch.allclose(after[1], before[1], atol=0.01)


def test_the_export_rebuilds_the_factor_score():
    model = recmodels.fit("kmeans_svdpp", recmodels.generate(60, 30, 700), blend=0, rounds=3, epochs=8)
    tables = model.factors()
    pairs = tables["users"].merge(tables["cluster_items"], on="cluster")
    dots = (pairs.filter(regex=r"^f\d+_x").to_numpy() * pairs.filter(regex=r"^f\d+_y").to_numpy()).sum(1)
    expected = (model.catalogue.scale.mean + pairs.bias_x + pairs.bias_y + dots).clip(1, 5)
    np.testing.assert_allclose(model.predict(pairs[["user", "item"]]).score, expected, atol=1e-4)
