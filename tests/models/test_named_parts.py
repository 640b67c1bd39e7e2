"""On data planted for it, each named part of a default is worth a stated margin."""

import numpy as np
import pandas as pd
import pytest
import torch

import recmodels
from recmodels.models.neighbours.clustering import Clustering
from recmodels.models.registry import recipe
from recmodels.studies.ablation import PARTS
from tests.models.kmeans_svdpp.planted import camps, rmse
from tests.models.rbm import support
from tests.models.rbm.tagged_data import generate_tagged
from tests.support import step_through

RANDOM = np.random.default_rng


def loss(name, part, data, test):
    """By how much the RMSE rises without the part."""
    whole, without = (
        rmse(recmodels.fit(name, data, exposure="none", **settings), test)
        for settings in ({}, PARTS[name][part])
    )
    return without - whole


def cut(rows):
    is_test = RANDOM(0).random(len(rows)) < 0.2
    return rows[~is_test], rows[is_test]


def with_light_raters():
    """Two camps, in which users from 120 on have two training ratings each. Their other rows are the test."""
    rows = camps(2, generosity=0.2, taste=1.0)
    is_test = (rows.user >= 120) & (rows.groupby("user").cumcount() >= 2)
    return rows[~is_test], rows[is_test]


def test_wolves_place_many_centres_better_than_a_random_start():
    grid = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    points = grid.repeat(20, 1) + 0.1 * torch.randn(320, 2, generator=torch.Generator().manual_seed(0))

    def objective(seed, **settings):
        torch.manual_seed(seed)
        clustering = Clustering(recipe("wpa_fcm", clusters=16, fuzzifier=1.5, **settings).settings)
        for stage in clustering.stages(points, "users"):
            metrics = step_through(stage, min(stage.epochs, 30))
        return metrics[-1]["J"]

    without = sum(objective(seed, **PARTS["wpa_fcm"]["wolves"]) for seed in range(6))
    assert without > 1.3 * sum(map(objective, range(6)))


@pytest.mark.parametrize(("part", "margin"), [("neighbours' filled cells", 0.015), ("all filling", 0.05)])
def test_filled_cells_help_where_an_item_has_few_and_noisy_ratings(part, margin):
    random, user = RANDOM(0), np.repeat(np.arange(1500), 60)
    item = random.random((1500, 1500)).argsort(1)[:, :60].ravel()
    rows = pd.DataFrame({"user": user, "item": item, "rating": random.normal((-1) ** (user + item), 2)})
    assert loss("wpa_fcm", part, *cut(rows)) > margin


def test_neighbours_catch_pairs_of_twins_that_a_few_factors_cannot():
    random = RANDOM(0)
    user, item = (random.random((240, 400)) < 0.9).nonzero()
    rating = random.normal(size=(120, 400))[user % 120, item] + random.normal(0, 0.2, len(user))
    rows = pd.DataFrame({"user": user, "item": item, "rating": rating})
    assert loss("kmeans_svdpp", "neighbour blend", *cut(rows)) > 0.005


def test_tagged_flags_show_the_camp_of_those_who_tag_more_than_they_rate():
    training, test = with_light_raters()
    user = np.repeat(np.arange(240), 10)
    tags = pd.DataFrame(
        {"user": user, "item": 2 * RANDOM(0).integers(45, size=len(user)) + user % 2, "tag": "seen"}
    )
    assert loss("tag_r_crbm", "tagged flags", recmodels.read(training, tags=tags), test) > 0.15


def test_pseudo_ratings_carry_the_taste_that_tags_show():
    fold = support.split(generate_tagged(500, 200))
    without = support.rmse("tag_r_crbm", fold, **PARTS["tag_r_crbm"]["pseudo-ratings"])
    assert without > support.rmse("tag_r_crbm", fold) + 0.08


def test_trusted_friends_stand_in_for_ratings():
    training, test = with_light_raters()
    user = np.repeat(np.arange(120, 240), 8)
    trust = pd.DataFrame({"user": user, "trusted": 2 * RANDOM(0).integers(60, size=len(user)) + user % 2})
    assert loss("r_crbm_trust", "trust", recmodels.read(training, trust=trust), test) > 0.2
