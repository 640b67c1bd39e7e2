"""Writes and reads a saved model, which is a folder of a manifest, tensors and ids.

The folder holds no pickle and names no import path, so loading it runs no code from it. docs/saved-models.md
describes the format.

The `Scorer` holds the parameters of several models, its parts, each under a role: the main model, baselines,
and any "exposure" model, which predicts whether a user will rate an item at all. The `Catalogue` holds the
data: ids, attributes and the log of events.
"""

import hashlib
import io
import json
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from recmodels.atomic import STAGING, replacing_files
from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows, Scale, Sizes
from recmodels.data.log import EventLog
from recmodels.errors import UserError, require
from recmodels.models.base import Model
from recmodels.models.exposure import exposure_sizes
from recmodels.models.migrations import FORMAT_VERSION, State, migrate
from recmodels.models.registry import family_class, family_name
from recmodels.serving.scorer import Scorer

MANIFEST = "manifest.json"
TENSORS = "tensors.safetensors"
IDS = "ids.json"
FILES = MANIFEST, TENSORS, IDS

# These DataFrames of the catalogue are saved among the tensors, each as the bytes of a Parquet file.
_ATTRIBUTE_TABLES = "user_attributes", "item_attributes", "item_tags"
# A damaged file can surface as any of these.
_DAMAGE_ERRORS = OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, SafetensorError
# More retries outlast more concurrent saves, but delay the error for a model that is really damaged.
_N_READ_RETRIES = 8
_RETRY_SECONDS = 0.01


def save(name: str, scorer: Scorer, catalogue: Catalogue, folder: Path, overwrite: bool = True) -> None:
    """Write a model to `folder`, with all its files appearing at once.

    A saved model that is there already is replaced. If `overwrite` is false, that raises `FileExistsError`.
    """
    # Replacing the folder must never delete any other file. `STAGING` is the subfolder that a save works in.
    holds_only_a_model = folder.is_dir() and {path.name for path in folder.iterdir()} <= {*FILES, STAGING}
    require(
        holds_only_a_model or not folder.exists(),
        f"{folder} holds something other than a saved model. Choose another folder.",
    )
    ids = {
        "users": list(catalogue.users.strings),
        "items": list(catalogue.items.strings),
        "titles": catalogue.titles,
        "features": catalogue.features,  # the names of the side features of users and of items
    }
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "scale": asdict(catalogue.scale),
        "sizes": asdict(scorer.model.sizes),
        # Whether repeated events of a user and item add up, and whether the input was in chronological order.
        "log": {"adds_repeats": catalogue.log.adds_repeats, "is_ordered": catalogue.log.is_ordered},
        "parts": {
            role: {"family": family_name(type(part)), "settings": part.settings.model_dump()}
            for role, part in scorer.parts().items()
        },
    }
    attributes = _attribute_tensors(catalogue)
    tensors = _state_without_histories(scorer, catalogue) | _log_tensors(catalogue.log) | attributes
    # These are hashes of user-item pairs that the log lacks, but that a warm start's model had learned.
    if catalogue.inherited_pairs is not None:
        tensors["inherited_pairs"] = catalogue.inherited_pairs

    with replacing_files(folder, only_if_empty=not overwrite) as draft:
        (draft / IDS).write_bytes(json.dumps(ids).encode())
        write_tensors(tensors, draft / TENSORS)
        checksums = {MANIFEST: _manifest_checksum(manifest)}
        for file_name in TENSORS, IDS:
            with (draft / file_name).open("rb") as file:
                checksums[file_name] = hashlib.file_digest(file, "sha256").hexdigest()
        manifest_text = json.dumps(manifest | {"sha256": checksums}, indent=2) + "\n"
        (draft / MANIFEST).write_bytes(manifest_text.encode())


def load(folder: Path) -> tuple[str, Scorer, Catalogue]:
    """Return the name, scorer and catalogue of a saved model or a training run's model, on the CPU."""
    try:
        manifest, contents = _read_with_retries(folder)
        return _restore(manifest, contents)
    except UserError:
        raise
    except _DAMAGE_ERRORS as error:
        raise UserError(f"The model in {folder} is damaged: {error}") from error


def _restore(manifest: dict[str, Any], contents: dict[str, bytes]) -> tuple[str, Scorer, Catalogue]:
    ids = json.loads(contents[IDS])
    state = safetensors.torch.load(contents[TENSORS])
    migrate(manifest, state)
    parts = {
        role: _blank_model(role, Sizes.saved(**manifest["sizes"]), **description)
        for role, description in manifest["parts"].items()
    }
    scorer = Scorer(Scale(**manifest["scale"]), **parts).eval()

    # The catalogue's tensors are popped from `state`, which leaves only the scorer's.
    users = Ids(ids["users"])
    items = Ids(ids["items"])
    log = _pop_log(state, (len(users), len(items)), scorer.model.sizes, **manifest["log"])
    attributes = _pop_attribute_tables(state)
    catalogue = Catalogue(
        users,
        items,
        scorer.scale,
        log,
        titles=ids["titles"],
        features=ids.get("features", {}),
        inherited_pairs=state.pop("inherited_pairs", None),
        repeats=scorer.model.sizes.repeats,  # whether a user's own items may be recommended again
        **attributes,
    )
    scorer.load_state_dict(_history_tensors(scorer, catalogue) | state)
    return manifest["name"], scorer, catalogue


def _read_with_retries(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Retry `_read_verified` if it fails, because a save may replace the model between two of its files."""
    for _ in range(_N_READ_RETRIES):
        with suppress(OSError, UserError):
            return _read_verified(find_model(folder))
        time.sleep(_RETRY_SECONDS)
    return _read_verified(find_model(folder))


def _read_verified(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the manifest and the other files' bytes by name, once the version and checksums are checked."""
    with ExitStack() as stack:
        manifest_file = stack.enter_context((folder / MANIFEST).open("rb"))
        manifest = json.load(manifest_file)
        # Both files are opened before either is read, because an open file keeps its content through a save.
        files = {name: stack.enter_context((folder / name).open("rb")) for name in (TENSORS, IDS)}
        contents = {name: file.read() for name, file in files.items()}
    require(
        manifest["format_version"] <= FORMAT_VERSION,
        f"The model in {folder} has format version {manifest['format_version']}, "
        f"and this recmodels reads up to {FORMAT_VERSION}. Upgrade recmodels.",
    )
    expected = manifest.pop("sha256")
    checksums = {MANIFEST: _manifest_checksum(manifest)}
    checksums |= {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    for name, checksum in checksums.items():
        require(
            checksum == expected[name], f"{folder / name} is truncated or was altered since it was saved."
        )
    return manifest, contents


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    """Hash the manifest's content and not its bytes, so that new line ends or indentation do no harm."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def find_model(folder: Path) -> Path:
    """Return the folder that holds the saved model: `folder` itself, or its subfolder `model` in a run."""
    for candidate in folder, folder / "model":
        if (candidate / MANIFEST).is_file():
            return candidate
    message = f"There is no saved model in {folder}."
    if (folder / "checkpoints").is_dir():
        message += " The run is unfinished: train it again with resume=true."
    raise UserError(message)


def write_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file. That format refuses views and shared memory, so such tensors are copied."""
    on_cpu = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    n_tensors_by_storage = Counter(tensor.untyped_storage().data_ptr() for tensor in on_cpu.values())

    def with_own_storage(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        is_shared = n_tensors_by_storage[storage.data_ptr()] > 1
        is_view = storage.nbytes() != tensor.nbytes
        return tensor.clone() if is_shared or is_view else tensor

    separate = {key: with_own_storage(tensor) for key, tensor in on_cpu.items()}
    # safetensors makes the file private, so the permissions that the umask gives are noted and put back.
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(separate, path, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error
    path.chmod(mode)


def _blank_model(role: str, sizes: Sizes, family: str, settings: dict[str, Any]) -> Model:
    model_class = family_class(family)
    model_settings = model_class.Settings(**settings)
    if role == "exposure":
        sizes = exposure_sizes(model_class, sizes)
    return model_class.blank(model_settings, sizes)


def _attribute_tensors(catalogue: Catalogue) -> State:
    tensors = {}
    for key in _ATTRIBUTE_TABLES:
        table = getattr(catalogue, key)
        if table is not None:
            tensors[key] = torch.frombuffer(bytearray(table.to_parquet()), dtype=torch.uint8)
    return tensors


def _pop_attribute_tables(state: State) -> dict[str, Any]:
    tables = {}
    for key in _ATTRIBUTE_TABLES:
        if key in state:
            parquet = state.pop(key).numpy().tobytes()
            tables[key] = pd.read_parquet(io.BytesIO(parquet))
    return tables


def _log_tensors(log: EventLog) -> State:
    events = log.events
    columns = {
        "offsets": log.matrix.offsets,
        "items": events.items,
        "values": events.ratings,
        "times": events.times,
        "steps": events.steps,  # positions in the input file, which break ties in time
        "kinds": events.kinds,  # such as view or buy
        "status": log.status,  # whether each event was trained on, held out, or added by an update
    }
    return {f"log.{name}": column for name, column in columns.items() if column is not None}


def _pop_log(state: State, shape: tuple[int, int], sizes: Sizes, **log_settings: Any) -> EventLog:
    """Remove the tensors that `_log_tensors` made from `state`, and rebuild the event log from them."""
    events = Rows(
        users=torch.repeat_interleave(state.pop("log.offsets").diff()),
        items=state.pop("log.items"),
        ratings=state.pop("log.values"),
        times=state.pop("log.times", None),
        steps=state.pop("log.steps", None),
        kinds=state.pop("log.kinds", None),
    )
    status = state.pop("log.status")
    return EventLog(events, status, shape, sizes.has_ratings, kinds=sizes.kinds, **log_settings)


def _history_tensors(scorer: Scorer, catalogue: Catalogue) -> State:
    """Rebuild the `state_dict` entries of the buffers that hold the users' histories, from the event log."""
    tensors: State = {}
    for prefix, _, histories in scorer.history_views(catalogue):
        for key in "offsets", "columns", "values", "times":
            tensors[f"{prefix}.{key}"] = getattr(histories, key)
        no_kinds = histories.columns.new_empty(0, dtype=torch.int8)
        tensors[f"{prefix}.kinds"] = no_kinds if histories.kinds is None else histories.kinds
    return tensors


def _state_without_histories(scorer: Scorer, catalogue: Catalogue) -> State:
    """Return the scorer's `state_dict`, without the tensors that loading can rebuild from the event log."""
    rebuilt = _history_tensors(scorer, catalogue)
    return {
        key: tensor
        for key, tensor in scorer.state_dict().items()
        if key not in rebuilt or not torch.equal(tensor, rebuilt[key])
    }
