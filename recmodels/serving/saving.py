"""The saved model: a manifest, tensors and id tables. Nothing in it is code, or names any."""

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

_READ_ATTEMPTS = 8
_ATTRIBUTES = "user_attributes", "item_attributes", "item_tags"
FILES = MANIFEST, TENSORS, IDS = "manifest.json", "tensors.safetensors", "ids.json"


def save(name: str, scorer: Scorer, catalogue: Catalogue, folder: Path, replaces: bool = True) -> None:
    """Unless it `replaces` a saved model, it raises `FileExistsError` if the folder has anything in it."""
    # Replacing the folder must never take anything else with it.
    is_ours = folder.is_dir() and {path.name for path in folder.iterdir()} <= {*FILES, STAGING}
    require(
        is_ours or not folder.exists(),
        f"{folder} holds something other than a saved model. Choose another folder.",
    )
    ids = {
        "users": list(catalogue.users.texts),
        "items": list(catalogue.items.texts),
        "titles": catalogue.titles,
        "features": catalogue.features,
    }
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "scale": asdict(catalogue.scale),
        "sizes": asdict(scorer.model.sizes),
        "log": {"adds_repeats": catalogue.log.adds_repeats, "is_ordered": catalogue.log.is_ordered},
        "parts": {
            role: {"family": family_name(type(part)), "settings": part.settings.model_dump()}
            for role, part in scorer.parts().items()
        },
    }
    attributes = {  # each is a Parquet file
        key: torch.frombuffer(bytearray(table.to_parquet()), dtype=torch.uint8)
        for key in _ATTRIBUTES
        if (table := getattr(catalogue, key)) is not None
    }
    tensors = _without_views(scorer, catalogue) | _log_state(catalogue.log) | attributes
    if catalogue.inherited_pairs is not None:
        tensors["inherited_pairs"] = catalogue.inherited_pairs
    with replacing_files(folder, only_if_empty=not replaces) as draft:
        (draft / IDS).write_bytes(json.dumps(ids).encode())
        write_tensors(tensors, draft / TENSORS)
        digests = {MANIFEST: _manifest_digest(manifest)}
        for file_name in TENSORS, IDS:
            with (draft / file_name).open("rb") as file:
                digests[file_name] = hashlib.file_digest(file, "sha256").hexdigest()
        (draft / MANIFEST).write_bytes(json.dumps(manifest | {"sha256": digests}, indent=2).encode() + b"\n")


def load(folder: Path) -> tuple[str, Scorer, Catalogue]:
    try:
        manifest, contents = _read_whole(folder)
        ids, state = json.loads(contents[IDS]), safetensors.torch.load(contents[TENSORS])
        migrate(manifest, state)
        parts = {
            role: _build(role, Sizes.saved(**manifest["sizes"]), **part)
            for role, part in manifest["parts"].items()
        }
        scorer = Scorer(Scale(**manifest["scale"]), **parts).eval()
        users, items = Ids(ids["users"]), Ids(ids["items"])
        log = _take_log(state, (len(users), len(items)), scorer.model.sizes, **manifest["log"])
        tables = {
            key: pd.read_parquet(io.BytesIO(state.pop(key).numpy().tobytes()))
            for key in _ATTRIBUTES
            if key in state
        }
        catalogue = Catalogue(
            users,
            items,
            scorer.scale,
            log,
            titles=ids["titles"],
            features=ids.get("features", {}),
            inherited_pairs=state.pop("inherited_pairs", None),
            repeats=scorer.model.sizes.repeats,
            **tables,
        )
        scorer.load_state_dict(_log_views(scorer, catalogue) | state)
        return manifest["name"], scorer, catalogue
    except UserError:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        SafetensorError,
    ) as error:
        raise UserError(f"The model in {folder} is damaged: {error}") from error


def _read_whole(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and the other files. A save may come between two reads, so a mismatch is retried."""
    for _ in range(_READ_ATTEMPTS):
        with suppress(OSError, UserError):
            return _read(find_model(folder))
        time.sleep(0.01)
    return _read(find_model(folder))


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    with ExitStack() as stack:  # all are opened first, since an open file keeps its content
        manifest = json.load(stack.enter_context((folder / MANIFEST).open("rb")))
        files = {name: stack.enter_context((folder / name).open("rb")) for name in (TENSORS, IDS)}
        contents = {name: file.read() for name, file in files.items()}
    require(
        manifest["format_version"] <= FORMAT_VERSION,
        f"The model in {folder} has format version {manifest['format_version']}, "
        f"and this recmodels reads up to {FORMAT_VERSION}. Upgrade recmodels.",
    )
    recorded = manifest.pop("sha256")
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    for name, digest in ({MANIFEST: _manifest_digest(manifest)} | digests).items():
        require(digest == recorded[name], f"{folder / name} is truncated or was altered since it was saved.")
    return manifest, contents


def find_model(folder: Path) -> Path:
    for candidate in folder, folder / "model":
        if (candidate / MANIFEST).is_file():
            return candidate
    hint = (
        " The run is unfinished: train it again with resume=true."
        if (folder / "checkpoints").is_dir()
        else ""
    )
    raise UserError(f"There is no saved model in {folder}.{hint}")


def write_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """As a safetensors file. That format refuses views and shared memory, so such tensors are copied."""
    on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    owners = Counter(tensor.untyped_storage().data_ptr() for tensor in on_host.values())

    def own(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        return (
            tensor.clone() if owners[storage.data_ptr()] > 1 or storage.nbytes() != tensor.nbytes else tensor
        )

    copies = {key: own(tensor) for key, tensor in on_host.items()}
    path.touch()
    mode = path.stat().st_mode  # as the umask has it; the library would make the file private
    try:
        safetensors.torch.save_file(copies, path, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error
    path.chmod(mode)


def _build(role: str, sizes: Sizes, family: str, settings: dict[str, Any]) -> Model:
    kind = family_class(family)
    return kind.blank(kind.Settings(**settings), exposure_sizes(kind, sizes) if role == "exposure" else sizes)


def _log_state(log: EventLog) -> State:
    events = log.events
    columns = {
        "offsets": log.matrix.offsets,
        "items": events.items,
        "values": events.ratings,
        "times": events.times,
        "steps": events.steps,
        "kinds": events.kinds,
        "status": log.status,
    }
    return {f"log.{name}": column for name, column in columns.items() if column is not None}


def _take_log(state: State, shape: tuple[int, int], sizes: Sizes, **rules: Any) -> EventLog:
    """Removes its tensors from `state`."""
    users = torch.repeat_interleave(state.pop("log.offsets").diff())
    optional = (state.pop(f"log.{name}", None) for name in ("times", "steps", "kinds"))
    events = Rows(users, state.pop("log.items"), state.pop("log.values"), *optional)
    return EventLog(events, state.pop("log.status"), shape, sizes.has_ratings, kinds=sizes.kinds, **rules)


def _log_views(scorer: Scorer, catalogue: Catalogue) -> State:
    """The state of each of the scorer's history buffers, as it follows from the log."""
    views: State = {}
    for name, _, view in scorer.history_views(catalogue):
        views |= {f"{name}.{key}": getattr(view, key) for key in ("offsets", "columns", "values", "times")}
        views[f"{name}.kinds"] = view.columns[:0].to(torch.int8) if view.kinds is None else view.kinds
    return views


def _without_views(scorer: Scorer, catalogue: Catalogue) -> State:
    """The scorer's state, less the tensors that loading can rebuild from the log."""
    views = _log_views(scorer, catalogue)
    return {
        key: tensor
        for key, tensor in scorer.state_dict().items()
        if key not in views or not torch.equal(tensor, views[key])
    }


def _manifest_digest(manifest: dict[str, Any]) -> str:
    """By content, so that a change of line ends or indentation does no harm."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
