"""Converts a saved model of an earlier format to the current one. No other module knows the old formats.

A saved model has a manifest, which is JSON, and a state, which holds the tensors of all its parts. A part is
a model with a role, and the keys of its tensors start with that role. `model` is the main one, `exposure`
predicts which items a user will rate, and `popular` and `bias` are baselines. Only a model of ratings has
`bias`. A part's *family* is its algorithm, such as `ease` or `dgd` (dynamic group discovery).

Formats 1 and 2 kept each user's known items in the sparse matrix `seen`. A matrix's `places` are the ranks of
its entries in time. Every function here changes the manifest and the state in place.
"""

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

# A sparse matrix is saved as these three tensors.
_SPARSE_FIELDS = ("offsets", "columns", "values")
# For each family, this matches the tables that format 1 kept as plain tensors, and format 2 as embeddings.
_EMBEDDING_PATTERNS = {
    "svdpp": r"factors\.(users|items)",
    "tucker": r"factors\.(users|items)",
    "kmeans_svdpp": r"factors\.users",
    "ials": r"(user|item)_factors",
    "dgd": r"(preferences|predictor\.drift|predictor\.static\.factors)\.(users|items)",
}
# Format 1 did not record the number of Gibbs sweeps. This many are assumed unless the settings say.
_ASSUMED_SWEEPS = 150
# Ratings that are recovered from standardized float32 values are rounded to this many significant digits.
_RATING_DIGITS = 5


def _pop_matrix(state: State, name: str, n_columns: int) -> SparseRows:
    offsets, columns, values = (state.pop(f"{name}.{field}") for field in _SPARSE_FIELDS)
    return SparseRows(offsets, columns, values, n_columns)


def _from_format_1(manifest: Manifest, state: State) -> None:
    """Record the data's sizes, and give each family the tensors and the settings that format 2 added."""
    rows_per_user = state["popular.activity"]  # A row of the training data is a (user, item) pair.
    n_users = len(rows_per_user)
    n_items = len(state["popular.share"])  # each item's popularity
    scale = Scale(**manifest["scale"])
    manifest["sizes"] = {
        "users": n_users,
        "items": n_items,
        "rows": int(rows_per_user.sum()),
        "has_ratings": "bias" in manifest["parts"] or scale != Scale(),
        "has_times": False,
    }

    # The histories of format 1 held standardized ratings, in no order.
    decimals = _RATING_DIGITS - math.ceil(math.log10(scale.std))
    state["seen.values"] = scale.unstandardize(state["seen.values"]).round(decimals=decimals).float()
    state["seen.places"] = torch.zeros_like(state["seen.columns"])

    _convert_keys_of_format_1(manifest, state)
    for role, part in manifest["parts"].items():
        if part["family"] in ("ease", "ials"):
            part["settings"]["counts"] = False  # Format 1 did not weight interactions by counts or ratings.
        if part["family"] == "ease":  # its weights were saved transposed
            weights = _pop_matrix(state, f"{role}.incoming", n_items).transposed()
            state |= {f"{role}.weights.{field}": getattr(weights, field) for field in _SPARSE_FIELDS}
    tucker_cores = [key for key in state if key.endswith(".core")]
    for key in tucker_cores:  # format 1 kept no penalty for new users
        state[key.removesuffix("core") + "user_penalty"] = torch.ones(len(state[key]))

    model = manifest["parts"]["model"]
    # This setting of dgd is no longer needed, since the groups that it shaped are stored.
    model["settings"].pop("rating_weight", None)
    if model["family"] == "neighbours":
        # Format 1 did not scale the ratings that are imputed for neighbours.
        model["settings"]["fill_gain"] = 1.0
        state["model.fill_gain"] = torch.ones(())
    if model["family"] == "rbm":
        _rbm_from_format_1(state, n_users, n_items)


def _convert_keys_of_format_1(manifest: Manifest, state: State) -> None:
    """Drop the keys that are no longer used, rename those of embeddings, and add the Gibbs sampler's."""
    is_rating_model = "bias" in manifest["parts"]
    for key in list(state):
        role, _, name = key.partition(".")
        part = manifest["parts"].get(role, {})
        family = part.get("family")
        is_unused_predictor = name.startswith("predictor.") and not is_rating_model
        is_unused_in_dgd = family == "dgd" and (name == "rated" or is_unused_predictor)
        if is_unused_in_dgd or key.endswith("_extra_state"):
            del state[key]
        elif name.endswith("factors.item_precision"):
            n_sweeps = _ASSUMED_SWEEPS
            if family == "svdpp" and part["settings"].get("epochs"):
                n_sweeps = part["settings"]["epochs"]
            state[key.replace("item_precision", "sweeps")] = torch.tensor(n_sweeps)
            # `is_settled` would say that the sampler is known to have converged.
            state[key.replace("item_precision", "is_settled")] = torch.tensor(False)
        elif family in _EMBEDDING_PATTERNS and re.fullmatch(_EMBEDDING_PATTERNS[family], name):
            state[f"{key}.weight"] = state.pop(key)


def _rbm_from_format_1(state: State, n_users: int, n_items: int) -> None:
    # Tag factors that were never fitted were an empty vector, and are now a matrix with no columns.
    for side, n_rows in ("user", n_users), ("item", n_items):
        key = f"model.baseline.{side}_tags"
        state[key] = state[key].view(n_rows, state[key].numel() // n_rows)
    # Friends were already blended into the saved weights, so the matrix of friends is empty.
    state["model.friends.offsets"] = torch.zeros(n_users + 1, dtype=torch.int32)
    state["model.friends.columns"] = torch.zeros(0)
    state["model.friends.values"] = torch.zeros(0)


def _from_format_2(manifest: Manifest, state: State) -> None:
    """Build the event log, and convert the models whose state changed with it."""
    _event_log_from_format_2(manifest, state)
    _reshape_empty_tensors(manifest, state)
    # Models of implicit feedback keep their saved histories, since their weights were fitted to those.
    for role, part in manifest["parts"].items():
        if part["family"] == "hybrid":
            state[f"{role}.history.times"] = state.pop(f"{role}.history.places").long()
            _hybrid_from_format_2(f"{role}.", part, Sizes(**manifest["sizes"]), state)
        elif part["family"] == "ease":
            state[f"{role}.history.times"] = torch.zeros_like(state[f"{role}.history.columns"]).long()


def _event_log_from_format_2(manifest: Manifest, state: State) -> None:
    """Merge the matrices `seen` and `held_out` into one log, with an event for each pair and no times."""
    sizes = manifest["sizes"]
    seen = _pop_matrix(state, "seen", sizes["items"])
    held_out = _pop_matrix(state, "held_out", sizes["items"])
    # A fitted row had its rank in time, or 0 if there were no times. Rows from updates had later ranks.
    # Those get the status TAKEN_IN, which means that they were added after training.
    time_ranks = state.pop("seen.places").long()
    is_fitted = time_ranks < (sizes["rows"] if sizes["has_times"] else 1)
    status = torch.where(is_fitted, Status.FITTED, Status.TAKEN_IN).to(torch.int8)
    status = pad(status, (0, held_out.n_entries), value=Status.HELD_OUT)
    time_ranks = pad(time_ranks, (0, held_out.n_entries))

    users = torch.cat([seen.entry_rows(), held_out.entry_rows()])
    items = torch.cat([seen.columns, held_out.columns])
    order = (users * sizes["items"] + items).argsort(stable=True)
    state["log.offsets"] = seen.offsets + held_out.offsets
    state["log.items"] = items[order]
    state["log.values"] = torch.cat([seen.values, held_out.values])[order]
    state["log.status"] = status[order]
    if time_ranks.any():
        state["log.steps"] = time_ranks[order]  # Steps put events in order where times do not.
    is_rating_model = "bias" in manifest["parts"]
    # `adds_repeats` says that a pair's values are summed, and `is_ordered` that row order is chronological.
    manifest["log"] = {"adds_repeats": not is_rating_model, "is_ordered": False}


def _reshape_empty_tensors(manifest: Manifest, state: State) -> None:
    """Give each unused tensor the shape that it has in an untrained model.

    Format 1 saved such a tensor as an empty vector, and it stayed one if the model was saved as format 2.
    """
    for role, part in manifest["parts"].items():
        if part["family"] not in FAMILIES or part["family"] == "hybrid":
            continue
        empty_keys = [key for key in state if key.startswith(f"{role}.") and state[key].shape == (0,)]
        if not empty_keys:
            continue
        family = FAMILIES[part["family"]]
        blank = family.blank(family.Settings(**part["settings"]), Sizes(**manifest["sizes"]))
        blank_state = blank.state_dict(prefix=f"{role}.")
        state |= {key: blank_state[key] for key in empty_keys if key in blank_state}


def _hybrid_from_format_2(prefix: str, part: dict[str, Any], sizes: Sizes, state: State) -> None:
    """Rebuild a hybrid, a model whose `ranker` scores items from the features that its `signals` compute.

    The old features keep their weights. Newer ones, and the ranker's neural network, get the weight 0.
    """
    model = Hybrid.blank(Hybrid.Settings(**part["settings"]), sizes)
    ranker = model.ranker
    signals = model.signals
    old_keys = [key for key in state if key.startswith((f"{prefix}signals.", f"{prefix}weights."))]
    old = {key.removeprefix(prefix): state.pop(key) for key in old_keys}

    # These name the features of format 2, in the order of their weights. Here they serve only as keys.
    old_names = ["faint_neighbours", "neighbours", "ease", "taste", "broad_taste"]
    if sizes.has_counts:
        old_names += ["liked_ease"]
    if sizes.has_times:
        old_names += ["recent_neighbours", "next", "session"]
    old_names += signals.item_names
    columns = [ranker.names.index(name) for name in old_names]
    # The ranker has weights for users with a history, and others for newcomers, who have none. The former
    # vary with the log of the history's length, whose minimum, mean and maximum are `log_lengths`.
    with torch.no_grad():
        ranker.of_users[:, columns] = old["weights.of_users"]
        ranker.of_newcomers.copy_(old["weights.of_newcomers"])
    ranker.log_lengths.copy_(old["weights.log_lengths"])
    model.cut.copy_(old["weights.cut"])  # the kind of split that the ranker was trained for

    for name, links in signals.links.items():
        links.store(_links_from_format_2(old, f"signals.links.{name}.", sizes.items))
    signals.of_items.copy_(old["signals.of_items"])  # the features that depend on the item alone
    store(signals.quantiles, old["signals.quantiles"])  # those of the training ratings or counts
    # `taste` computes the PureSVD features. Its `damping` weights down the popular items of a history, and
    # `keep` stores the items' factors. `n_fitted` is the size of the catalogue in training.
    signals.taste.damping.copy_(old["signals.damping"])
    signals.taste.keep(torch.arange(sizes.items), old["signals.factors"], len(old["signals.fitted"]))
    signals.n_fitted.fill_(len(old["signals.fitted"]))
    new_state = model.state_dict(prefix=prefix)
    state |= {key: tensor for key, tensor in new_state.items() if ".history." not in key}


def _links_from_format_2(old: State, prefix: str, n_items: int) -> SparseRows:
    """Return item-item links as a sparse matrix. Format 2 had a row of fixed width for each linked item."""
    row_of_item = old[f"{prefix}row_of_item"]
    targets = old[f"{prefix}targets"]
    weights = old[f"{prefix}weights"]
    has_links = row_of_item >= 0
    rows = row_of_item[has_links]
    offsets = offsets_of(has_links * targets.shape[1])
    return SparseRows(offsets, targets[rows].flatten(), weights[rows].flatten(), n_items)


# Each of these converts one format to the next.
_MIGRATIONS = [_from_format_1, _from_format_2]
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate(manifest: Manifest, state: State) -> None:
    """Convert a saved model from its `format_version` to the current format, in place."""
    for migration in _MIGRATIONS[manifest["format_version"] - 1 :]:
        migration(manifest, state)
