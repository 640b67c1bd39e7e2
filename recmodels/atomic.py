"""Writing that either happens whole or leaves the earlier version as it was."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, and move it to `target` once the block has succeeded."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        yield draft
        for path in draft.iterdir() if draft.is_dir() else [draft]:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if draft.is_dir() and target.is_dir():
            _swap_folder(draft, target)
        else:
            draft.replace(target)


def set_aside(folder: Path) -> Path:
    """Where `folder` waits during the two renames that replace it, and so after a kill between them."""
    folder = folder.resolve()
    return folder.with_name(f".{folder.name}.previous")


def _swap_folder(draft: Path, target: Path) -> None:
    previous = set_aside(target)
    shutil.rmtree(previous, ignore_errors=True)
    target.rename(previous)
    try:
        draft.rename(target)
    except BaseException:
        previous.rename(target)
        raise
    shutil.rmtree(previous)
