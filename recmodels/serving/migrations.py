"""Bringing a saved model of an earlier format up to the current one. Nothing else knows the old formats."""

import math
import re
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, Sizes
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


_STEPS = [_from_format_1]
FORMAT_VERSION = len(_STEPS) + 1


def migrate(manifest: Manifest, state: State) -> None:
    for step in _STEPS[manifest["format_version"] - 1 :]:
        step(manifest, state)
