"""Bringing a saved model of an earlier format up to the current one. Nothing else knows the old formats."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.indexed import Scale, Sizes
from recmodels.data.log import Status
from recmodels.models.hybrid.model import Hybrid
from recmodels.models.registry import FAMILIES
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.state import store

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
    sizes = {
        "users": len(activity),
        "items": n_items,
        "rows": int(activity.sum()),
        "has_ratings": has_ratings,
    }
    manifest["sizes"] = sizes | {"has_times": False}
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
            _hybrid_from_format_2(f"{role}.", part, Sizes(**sizes), state)
        elif part["family"] == "ease":
            state[f"{role}.history.times"] = torch.zeros_like(state[f"{role}.history.columns"]).long()


def _hybrid_from_format_2(prefix: str, part: dict[str, Any], sizes: Sizes, state: State) -> None:
    """Its signals keep their weights. Those that it lacked get 0, and so does the trust in the network."""
    model = Hybrid.blank(Hybrid.Settings(**part["settings"]), sizes)
    ranker, signals = model.ranker, model.signals
    own_keys = [key for key in state if key.startswith((f"{prefix}signals.", f"{prefix}weights."))]
    old = {key.removeprefix(prefix): state.pop(key) for key in own_keys}
    names = [
        *("faint_neighbours", "neighbours", "ease", "taste", "broad_taste"),
        *(["liked_ease"] if sizes.has_counts else []),
        *(["recent_neighbours", "next", "session"] if sizes.has_times else []),
        *signals.item_names,
    ]
    with torch.no_grad():
        ranker.of_users[:, [ranker.names.index(name) for name in names]] = old["weights.of_users"]
        ranker.of_newcomers.copy_(old["weights.of_newcomers"])
    ranker.log_lengths.copy_(old["weights.log_lengths"])
    model.cut.copy_(old["weights.cut"])
    for name, links in signals.links.items():  # which had a row of one width for each item that had any
        rows, targets, weights = (
            old[f"signals.links.{name}.{key}"] for key in ("row_of_item", "targets", "weights")
        )
        used = rows[rows >= 0]
        offsets = offsets_of((rows >= 0) * targets.shape[1])
        links.store(SparseRows(offsets, targets[used].flatten(), weights[used].flatten(), sizes.items))
    signals.of_items.copy_(old["signals.of_items"])
    store(signals.quantiles, old["signals.quantiles"])
    signals.taste.damping.copy_(old["signals.damping"])
    signals.taste.keep(torch.arange(sizes.items), old["signals.factors"], len(old["signals.fitted"]))
    signals.n_fitted.fill_(len(old["signals.fitted"]))
    state |= {
        key: tensor for key, tensor in model.state_dict(prefix=prefix).items() if ".history." not in key
    }


def _shape_unused_parts(manifest: Manifest, state: State) -> None:
    """Format 1 saved each unused part of a model as an empty vector, which saving it as format 2 kept."""
    for role, part in manifest["parts"].items():
        if part["family"] in FAMILIES.keys() - {"hybrid"}:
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
