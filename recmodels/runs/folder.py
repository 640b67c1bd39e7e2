"""A run's folder: who may write in it, and what a resumed run must share with the first."""

import hashlib
import itertools
import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from recmodels.atomic import finish_replacement, replacing, replacing_files
from recmodels.data.interactions import Interactions
from recmodels.errors import UserError, require

MODEL, METRICS, CONFIG, CHECKPOINTS, EVENTS = (
    "model",
    "metrics.json",
    "config.yaml",
    "checkpoints",
    "tensorboard",
)
_OWNER = ".recmodels-run"  # marks the folder as ours, and is locked while a run writes in it
_IDENTITY = "run.json"
_SUCCESSOR = "successor"  # where a run works until it replaces a finished one


def given_or_new(output_dir: str | None, parent: Path, name: str) -> Path:
    return Path(output_dir).expanduser() if output_dir else new_folder(parent, name)


def new_folder(parent: Path, name: str) -> Path:
    """A folder that did not exist, even for runs started in the same second."""
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


@contextmanager
def claimed(folder: Path, *, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Hold `folder`, and yield where the run keeps checkpoints and logs. `resume` outranks `overwrite`."""
    require(folder.is_dir() or not folder.exists(), f"output_dir {folder} is a file.")
    if not (folder / _OWNER).exists():
        for name in MODEL, METRICS, CONFIG, CHECKPOINTS, EVENTS, _SUCCESSOR:
            require(
                not (folder / name).exists(), f"{folder / name} is not from a run. Choose another output_dir."
            )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _OWNER).touch()
    lock = FileLock(folder / f"{_OWNER}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another run is writing in {folder}. Choose another output_dir.") from None
    try:
        finish_replacement(folder)
        is_finished = (folder / METRICS).exists()
        if not (resume or overwrite):
            require(
                not is_finished,
                f"{folder} holds a finished run. Choose another output_dir, or set overwrite=true.",
            )
            require(
                not any(folder.glob(f"{CHECKPOINTS}/**/*.ckpt")),
                f"{folder} holds an unfinished run. Set resume=true to go on with it, or overwrite=true.",
            )
        if resume:
            require(
                not is_finished or (work_folder(folder) / CHECKPOINTS / _IDENTITY).exists(),
                f"{folder} holds a finished run with no checkpoints. "
                "Choose another output_dir, or set overwrite=true alone.",
            )
        else:
            for name in [_SUCCESSOR] if is_finished else [_SUCCESSOR, CHECKPOINTS, EVENTS]:
                shutil.rmtree(folder / name, ignore_errors=True)
        work = work_folder(folder) if resume or not is_finished else folder / _SUCCESSOR
        for leftover in [*work.glob(".partial-*"), *work.glob(f"{CHECKPOINTS}/**/.partial-*")]:
            shutil.rmtree(leftover)
        yield work
    finally:
        lock.release()


def work_folder(folder: Path) -> Path:
    return folder / _SUCCESSOR if (folder / _SUCCESSOR / CHECKPOINTS / _IDENTITY).exists() else folder


@contextmanager
def finishing(folder: Path, work: Path, optional: list[str]) -> Iterator[Path]:
    """Yield a folder for the results. With a successor's logs, they replace the earlier run at once.

    An earlier run's `optional` results go even if this run has none.
    """
    succeeded = [] if work == folder else [CHECKPOINTS, EVENTS]
    with replacing_files(folder, obsolete=[*succeeded, *optional]) as draft:
        yield draft
        for name in (name for name in succeeded if (work / name).exists()):
            shutil.copytree(work / name, draft / name)
    if succeeded:
        (work / CHECKPOINTS / _IDENTITY).unlink()  # first, so that a half-removed successor is never resumed
        shutil.rmtree(work)


def check_identity(folder: Path, identity: Mapping[str, Any]) -> None:
    """Record what shapes this run's result; or, if the folder has such a record, refuse any difference."""
    path = folder / CHECKPOINTS / _IDENTITY
    if not path.exists():
        write_text(path, json.dumps(identity, indent=2))
        return
    try:
        earlier, changes = dict(json.loads(path.read_bytes())), []
    except (TypeError, ValueError):
        raise UserError(
            f"{path} is damaged, so the run cannot be resumed. Set overwrite=true instead."
        ) from None
    for key in sorted(earlier.keys() | identity.keys()):
        before, now = earlier.get(key), identity.get(key)
        if before != now:
            changes.append(
                f"{key} has changed"
                if key.startswith("the data")
                else f"{key} was {json.dumps(before)} and is now {json.dumps(now)}"
            )
    require(not changes, f"Cannot resume {folder}: {'; '.join(changes)}. Restore that, or start a new run.")


def data_digests(data: Interactions, test: Interactions | None) -> dict[str, str]:
    """By content, so that a file may be moved or saved in another form."""
    tables = {
        "data.path": data,
        "data.test_path": test,
        "data.tags_path": data.tags,
        "data.genome_path": data.genome,
        "data.trust_path": data.trust,
        "data.events_path": data.browsed,
        "the titles of data.items_path": data.titles,
        "data.items_path": None
        if data.item_attributes is None
        else data.item_attributes.reset_index(names=" "),
        "data.users_path": None
        if data.user_attributes is None
        else data.user_attributes.reset_index(names=" "),
    }
    return {f"the data in {key}": _digest(table) for key, table in tables.items() if table is not None}


def _digest(table: Interactions | pd.DataFrame) -> str:
    if isinstance(table, pd.DataFrame):
        return hashlib.sha256(pd.util.hash_pandas_object(table, index=False).to_numpy()).hexdigest()
    # Each id is hashed once, and not on each of its rows.
    rows, digest = table.rows, hashlib.sha256()
    for names, indices in (
        (table.users.texts, rows.users),
        (table.items.texts, rows.items),
        (table.kinds.names, rows.kinds),
    ):
        if indices is not None:
            digest.update(pd.util.hash_array(np.asarray(names, dtype=object)).take(indices.numpy()).data)
    for column in rows.ratings, rows.times:
        if column is not None:
            digest.update(column.contiguous().numpy().data)
    return digest.hexdigest()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text.rstrip("\n") + "\n", encoding="utf-8")
