"""Manages a training run's folder: it locks it, protects a finished run, and replaces one atomically.

A run keeps its checkpoints and logs in a *work folder*. That is the run folder itself, unless the run is to
overwrite a finished one. It then works in the subfolder `successor`, until it has results of its own.
"""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from recmodels.atomic import finish_replacement, replacing, replacing_files
from recmodels.errors import UserError, require

MODEL = "model"
METRICS = "metrics.json"  # Only a finished run has this file.
CONFIG = "config.yaml"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
# This file records what must be unchanged for a run to be resumed.
IDENTITY = f"{CHECKPOINTS}/run.json"

_MARKER = ".recmodels-run"  # This file says that a run made the folder, and so may delete things in it.
_SUCCESSOR = "successor"


def given_or_new(output_dir: str | None, parent: Path, name: str) -> Path:
    """Return `output_dir` if it is set, and otherwise a new folder in `parent`."""
    return Path(output_dir).expanduser() if output_dir else new_folder(parent, name)


def new_folder(parent: Path, name: str) -> Path:
    """Create `parent/NAME-DATE-TIME`. Runs that start in the same second get a further number."""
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
    """Lock `folder` for the block, and yield the work folder. With `resume`, `overwrite` has no effect."""
    _mark_as_run_folder(folder)
    lock = FileLock(folder / f"{_MARKER}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another run is writing in {folder}. Choose another output_dir.") from None
    try:
        finish_replacement(folder)  # An earlier run may have been killed while it wrote its results.
        work_folder = _prepare_to_resume(folder) if resume else _prepare_to_start(folder, overwrite)
        # A run that is killed while it writes a file atomically leaves its temporary folder behind.
        drafts = [*work_folder.glob(".partial-*"), *work_folder.glob(f"{CHECKPOINTS}/**/.partial-*")]
        for draft in drafts:
            shutil.rmtree(draft)
        yield work_folder
    finally:
        lock.release()


def find_work_folder(folder: Path) -> Path:
    """Return the work folder of the latest run that was started in `folder`."""
    successor = folder / _SUCCESSOR
    return successor if (successor / IDENTITY).exists() else folder


@contextmanager
def writing_results(folder: Path, work_folder: Path, optional_files: list[str]) -> Iterator[Path]:
    """Yield an empty folder for the results, which then replace those of any earlier run at one instant.

    A successor's checkpoints and logs move in with them. An earlier run's `optional_files` are deleted even
    if this run writes none.
    """
    is_successor = work_folder != folder
    moved = [CHECKPOINTS, TENSORBOARD] if is_successor else []
    with replacing_files(folder, obsolete=[*moved, *optional_files]) as draft:
        yield draft
        for name in moved:
            if (work_folder / name).exists():
                shutil.copytree(work_folder / name, draft / name)
    if is_successor:
        (work_folder / IDENTITY).unlink()  # This goes first, so a half-deleted successor is never resumed.
        shutil.rmtree(work_folder)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically, with one newline at its end."""
    with replacing(path) as draft:
        draft.write_text(text.rstrip("\n") + "\n", encoding="utf-8")


def _mark_as_run_folder(folder: Path) -> None:
    """Create the folder and its marker, unless a run would replace someone else's files there."""
    require(folder.is_dir() or not folder.exists(), f"output_dir {folder} is a file.")
    if (folder / _MARKER).exists():
        return
    for name in MODEL, METRICS, CONFIG, CHECKPOINTS, TENSORBOARD, _SUCCESSOR:
        path = folder / name
        require(not path.exists(), f"{path} is not from a run. Choose another output_dir.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()


def _prepare_to_resume(folder: Path) -> Path:
    work_folder = find_work_folder(folder)
    if (folder / METRICS).exists():
        require(
            (work_folder / IDENTITY).exists(),
            f"{folder} holds a finished run with no checkpoints. "
            "Choose another output_dir, or set overwrite=true alone.",
        )
    return work_folder


def _prepare_to_start(folder: Path, overwrite: bool) -> Path:
    """Delete what any unfinished run has left, and return the work folder."""
    is_finished = (folder / METRICS).exists()
    if not overwrite:
        require(
            not is_finished,
            f"{folder} holds a finished run. Choose another output_dir, or set overwrite=true.",
        )
        require(
            not any(folder.glob(f"{CHECKPOINTS}/**/*.ckpt")),
            f"{folder} holds an unfinished run. Set resume=true to go on with it, or overwrite=true.",
        )
    shutil.rmtree(folder / _SUCCESSOR, ignore_errors=True)
    if is_finished:
        return folder / _SUCCESSOR
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
    return folder
