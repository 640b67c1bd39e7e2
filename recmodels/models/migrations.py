"""Bringing a saved model of an earlier format up to the current one. Nothing else knows the old formats."""

import math
import re
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.indexed import Scale, Sizes
from recmodels.data.log import Status
from recmodels.models.registry import FAMILIES
from recmodels.ops.sparse import SparseRows

Manifest = dict[str, Any]
State = dict[str, Tensor]

# Tables that format 1 kept as plain tensors, and that are now the weights of an `nn.Embedding`.
_EMBEDDINGS = {
    "svdpp": r"factors\.(users|items)",
    "tucker": r"factors\.(users|items)",
    "kmeans_svdpp": r"factors\.users",
    "ials": r"(user|item)_factors",
    "dgd": r"(preferences|predictor\.drift|predictor\.static\.factors)\.(users|items)",
}


def _from_format_1(manifest: Manifest, state: State) -> None:
    activity, n_items = state["popular.activity"], len(state["popular.share"])
    scale, has_bias = Scale(**manifest["scale"]), "bias" in manifest["parts"]
    has_ratings = has_bias or scale != Scale()
    # Histories held standardized ratings, in no order.
    digits = 5 - math.ceil(math.log10(scale.std))
    state["seen.values"] = scale.unstandardize(state["seen.values"]).round(decimals=digits).float()
    state["seen.places"] = torch.zeros_like(state["seen.columns"])
    for part in manifest["parts"].values():
        if part["family"] in ("ease", "ials"):
            part["settings"]["counts"] = False
    manifest["sizes"] = asdict(Sizes(len(activity), n_items, int(activity.sum()), has_ratings))
    for key in list(state):
        role, _, name = key.partition(".")
        family = manifest["parts"].get(role, {}).get("family")
        is_unused = family == "dgd" and (name == "rated" or (name.startswith("predictor.") and not has_bias))
        if name.endswith("factors.item_precision") and not is_unused:
            sweeps = manifest["parts"][role]["settings"].get("epochs") if family == "svdpp" else None
            state[key.replace("item_precision", "sweeps")] = torch.tensor(sweeps or 150)
            state[key.replace("item_precision", "is_settled")] = torch.tensor(False)
        if is_unused or key.endswith("_extra_state"):
            del state[key]
        elif family in _EMBEDDINGS and re.fullmatch(_EMBEDDINGS[family], name):
            state[f"{key}.weight"] = state.pop(key)
    for role in (role for role, part in manifest["parts"].items() if part["family"] == "ease"):
        names = "offsets", "columns", "values"  # of the weights, which were kept transposed
        offsets, columns, values = (state.pop(f"{role}.incoming.{name}") for name in names)
        weights = SparseRows(offsets, columns, values, n_items).transposed()
        state |= {f"{role}.weights.{name}": getattr(weights, name) for name in names}
    manifest["parts"]["model"]["settings"].pop("rating_weight", None)  # of dgd, whose groups are stored
    for key in [key for key in state if key.endswith(".core")]:  # Tucker kept no penalty for new users
        state[key.removesuffix("core") + "user_penalty"] = torch.ones(len(state[key]))
    if manifest["parts"]["model"]["family"] == "neighbours":
        manifest["parts"]["model"]["settings"]["fill_gain"], state["model.fill_gain"] = 1.0, torch.ones(())
    if manifest["parts"]["model"]["family"] == "rbm":
        for side, count in ("user", len(activity)), ("item", n_items):
            tags = f"model.baseline.{side}_tags"
            state[tags] = state[tags].view(count, len(state[tags].flatten()) // count)
        # Friends were blended into the weights, so none are left to blend.
        state["model.friends.offsets"] = torch.zeros(len(activity) + 1, dtype=torch.int32)
        state["model.friends.columns"], state["model.friends.values"] = torch.zeros(2, 0)


def _from_format_2(manifest: Manifest, state: State) -> None:
    """The matrices `seen` and `held_out` become one log. It has an event for each pair, and no times."""
    sizes = manifest["sizes"]

    def take_matrix(name: str) -> SparseRows:
        offsets, columns, values = (state.pop(f"{name}.{part}") for part in ("offsets", "columns", "values"))
        return SparseRows(offsets, columns, values, sizes["items"])

    seen, held_out = take_matrix("seen"), take_matrix("held_out")
    # The places of the fitted rows were their ranks in time, or all 0. Those of updates came after them.
    places = state.pop("seen.places").long()
    is_fitted = places < (sizes["rows"] if sizes["has_times"] else 1)
    status = torch.where(is_fitted, Status.FITTED, Status.TAKEN_IN).to(torch.int8)
    status = pad(status, (0, held_out.n_entries), value=Status.HELD_OUT)
    places = pad(places, (0, held_out.n_entries))

    users = torch.cat([seen.entry_rows(), held_out.entry_rows()])
    items = torch.cat([seen.columns, held_out.columns])
    order = (users * sizes["items"] + items).argsort(stable=True)
    state["log.offsets"] = seen.offsets + held_out.offsets
    state["log.items"] = items[order]
    state["log.values"] = torch.cat([seen.values, held_out.values])[order]
    state["log.status"] = status[order]
    if places.any():
        state["log.steps"] = places[order]
    manifest["log"] = {"adds_repeats": "bias" not in manifest["parts"], "is_ordered": False}

    _shape_unused_parts(manifest, state)

    # Click models keep the histories that they were saved with, which their weights were fitted to.
    for role, part in manifest["parts"].items():
        if part["family"] == "hybrid":
            state[f"{role}.history.times"] = state.pop(f"{role}.history.places").long()
        elif part["family"] == "ease":
            state[f"{role}.history.times"] = torch.zeros_like(state[f"{role}.history.columns"]).long()


def _shape_unused_parts(manifest: Manifest, state: State) -> None:
    """Format 1 saved each unused part of a model as an empty vector, which saving it as format 2 kept."""
    for role, part in manifest["parts"].items():
        if part["family"] in FAMILIES:
            family = FAMILIES[part["family"]]
            if empty := [key for key in state if key.startswith(f"{role}.") and state[key].shape == (0,)]:
                blank = family.blank(family.Settings(**part["settings"]), Sizes(**manifest["sizes"]))
                tensors = blank.state_dict(prefix=f"{role}.")
                state |= {key: tensors[key] for key in empty if key in tensors}


_STEPS = [_from_format_1, _from_format_2]
FORMAT_VERSION = len(_STEPS) + 1


def migrate(manifest: Manifest, state: State) -> None:
    for step in _STEPS[manifest["format_version"] - 1 :]:
        step(manifest, state)
