"""What each named part of a model is worth: the same model is fitted without it."""

from typing import Any

from recmodels.evaluation.groupings import discovered
from recmodels.evaluation.groups import list_quality
from recmodels.studies.plan import Arm
from recmodels.studies.trial import Trial

# For each model, its parts and the settings that remove them.
PARTS: dict[str, dict[str, dict[str, Any]]] = {
    "wpa_fcm": {
        "wolves": {"clustering": "fcm"},
        "clusters": {"clustering": "none"},
        "neighbours' filled cells": {"fill_weight": 0.0},
        "all filling": {"method": "user"},
    },
    "kmeans_svdpp": {"neighbour blend": {"blend": 0.0}, "clusters": {"clusters": 1}},
    "tag_r_crbm": {
        "tagged flags": {"condition": "rated"},
        "pseudo-ratings": {"pseudo_ratings": "none"},
        "machine": {"epochs": 1, "learning_rate": 1e-9},
    },
    "r_crbm_trust": {"trust": {"trust": False}},
    "dgd": {
        "periods": {"periods": 1, "period_length": None},
        "refinement": {"refine": 0},
        "overlap": {"overlap": "none"},
    },
}


def without_each_part(trial: Trial, arm: Arm) -> None:
    """`loss` is in percent: of the nDCG of the groups' lists for dgd, and of the RMSE for the others."""
    whole, parts = trial.fit(arm.recipe()), PARTS[arm.label]
    if arm.label == "dgd":
        groupings = {"": discovered(whole.model)}
        for part, settings in parts.items():
            plan = arm.recipe(**settings, clusters=groupings[""].n_groups, group_size=None)
            groupings[part] = discovered(trial.fit(plan).model)
        values, sign = list_quality(trial.with_exposure(whole), trial.test, groupings), -1
    else:
        values, sign = {"": trial.errors(whole.model)["rmse"]}, 1
        for part, settings in parts.items():
            values[part] = trial.errors(trial.fit(arm.recipe(**settings)).model)["rmse"]
    for part in parts:
        loss = sign * 100 * (values[part] / values[""] - 1) if values[""] else float("nan")
        trial.record(arm, part=part, whole=values[""], without=values[part], loss=loss)
