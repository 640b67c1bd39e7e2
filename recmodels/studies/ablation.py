"""Measures what each named part of a model is worth, by fitting the same model without it.

An `Arm` is one model of a study with its settings, and its `recipe` applies changes to those settings.
"""

from typing import Any

from recmodels.evaluation.groupings import discovered
from recmodels.evaluation.groups import list_quality
from recmodels.studies.fold import StudyFold
from recmodels.studies.plan import Arm

# This gives each model's parts, and the settings that remove each one.
PARTS: dict[str, dict[str, dict[str, Any]]] = {
    # A neighbourhood model that fills in unrated cells, and seeks neighbours within fuzzy c-means clusters.
    # The wolf pack algorithm (WPA), a swarm search, chooses the starting centres of those clusters.
    "wpa_fcm": {
        "wolves": {"clustering": "fcm"},  # The clusters start at random, with no wolf pack search.
        "clusters": {"clustering": "none"},
        "neighbours' filled cells": {"fill_weight": 0.0},
        "all filling": {"method": "user"},
    },
    # SVD++ with k-means clusters of users, whose predictions are blended with those from neighbours.
    "kmeans_svdpp": {"neighbour blend": {"blend": 0.0}, "clusters": {"clusters": 1}},
    # A real-valued conditional RBM. It is also conditioned on what was tagged, and turns tags into ratings.
    "tag_r_crbm": {
        "tagged flags": {"condition": "rated"},
        "pseudo-ratings": {"pseudo_ratings": "none"},
        "machine": {"epochs": 1, "learning_rate": 1e-9},  # The RBM itself is left untrained.
    },
    # A real-valued conditional RBM that blends each user with their trusted friends.
    "r_crbm_trust": {"trust": {"trust": False}},
    # Dynamic group discovery, which finds overlapping groups of users whose tastes change alike over time.
    "dgd": {
        "periods": {"periods": 1, "period_length": None},
        "refinement": {"refine": 0},  # No user is moved to the group nearest their taste.
        "overlap": {"overlap": "none"},
    },
}
_WHOLE = "whole"  # This key stands for the model with all its parts.


def without_each_part(fold: StudyFold, arm: Arm) -> None:
    """Record a metric with and without each part, and the `loss` without it in percent.

    The metric is the nDCG of the groups' lists for dgd, and the RMSE for the other models.
    """
    if arm.label == "dgd":
        values = _list_ndcg_by_part(fold, arm)
        sign = -1  # A lower nDCG is a loss.
    else:
        values = _rmse_by_part(fold, arm)
        sign = 1
    whole = values.pop(_WHOLE)
    for part, without in values.items():
        loss = sign * 100 * (without / whole - 1) if whole else float("nan")
        fold.record(arm, part=part, whole=whole, without=without, loss=loss)


def _rmse_by_part(fold: StudyFold, arm: Arm) -> dict[str, float]:
    variants = {_WHOLE: {}, **PARTS[arm.label]}
    return {
        part: fold.errors(fold.fit(arm.recipe(**settings)).model)["rmse"]
        for part, settings in variants.items()
    }


def _list_ndcg_by_part(fold: StudyFold, arm: Arm) -> dict[str, float]:
    """Only the groups differ: each variant makes as many as the whole model, which scores for them all."""
    whole = fold.fit(arm.recipe())
    groupings = {_WHOLE: discovered(whole.model)}
    n_groups = groupings[_WHOLE].n_groups
    for part, settings in PARTS[arm.label].items():
        recipe = arm.recipe(**settings, clusters=n_groups, group_size=None)
        groupings[part] = discovered(fold.fit(recipe).model)
    # With ratings, an exposure model helps to order the lists. It predicts which items get rated at all.
    return list_quality(fold.with_exposure(whole), fold.test, groupings)
