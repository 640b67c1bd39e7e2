"""Writes files and folders atomically: a write either completes, or leaves the earlier version as it was."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING = ".replacing"  # A folder has a subfolder of this name while its files are being replaced.


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a new folder, and move it to `target` if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        yield draft
        _sync_to_disk(draft)
        draft.replace(target)


@contextmanager
def replacing_files(
    folder: Path, obsolete: Iterable[str] = (), only_if_empty: bool = False
) -> Iterator[Path]:
    """Yield an empty folder, and move all that is written there into `folder` at one instant.

    No file system renames several files at once, so this takes three steps:

    1. Each file becomes a symbolic link to its own old content, by way of one common link, `current`.
    2. `current` is pointed at the new content, which is atomic.
    3. The links become files again.

    A killed process may leave links, but they all lead to one version. On a file system that has no links,
    the files are renamed one by one.

    Args:
        folder: The destination. Files in it that are neither written nor obsolete stay.
        obsolete: The names of files and subfolders to remove at the same instant.
        only_if_empty: Whether to raise `FileExistsError` if `folder` holds anything, even if another
            writer has only just put it there.
    """
    if not folder.exists():
        try:
            with replacing(folder) as draft:
                draft.mkdir()
                yield draft
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:  # A rename never replaces a folder that has files.
                raise FileExistsError(
                    errno.EEXIST, "Another process has just written it", str(folder)
                ) from error
            raise
        return
    with _locked(folder):
        finish_replacement(folder)
        if only_if_empty and any(folder.iterdir()):
            raise FileExistsError(errno.EEXIST, "It is not empty", str(folder))
        new = folder / STAGING / "new"
        try:
            new.mkdir(parents=True)
            yield new
            _sync_to_disk(new)
            names = {file.relative_to(new) for file in _files_under(new)}
            names |= {file.relative_to(folder) for name in obsolete for file in _files_under(folder / name)}
            if _supports_links(folder / STAGING):
                _switch_through_links(folder, sorted(names))
            else:
                _rename_each(folder, sorted(names))
        finally:
            finish_replacement(folder)


def _switch_through_links(folder: Path, names: list[Path]) -> None:
    """Link each name to its old content through `current`, and then point `current` at the new content."""
    staging = folder / STAGING
    _set_link(staging / "current", staging / "old", staging)
    for name in names:
        if (folder / name).exists():
            (staging / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / "old" / name).hardlink_to((folder / name).resolve())
        _set_link(folder / name, staging / "current" / name, staging)
    _set_link(staging / "current", staging / "new", staging)


def _set_link(link: Path, target: Path, staging: Path) -> None:
    """Atomically make `link` a relative symbolic link to `target`, which is inside `staging`."""
    link.parent.mkdir(parents=True, exist_ok=True)
    absolute_target = staging.resolve() / target.relative_to(staging)
    draft = staging / "link"
    draft.symlink_to(os.path.relpath(absolute_target, link.parent.resolve()))
    draft.replace(link)


def finish_replacement(folder: Path) -> None:
    """Turn the links of a replacement, finished or not, into the files that they lead to."""
    staging = folder / STAGING
    if not staging.exists():
        return
    versions = staging / "old", staging / "new"
    for name in {file.relative_to(version) for version in versions for file in _files_under(version)}:
        link = folder / name
        if link.is_symlink() and STAGING in link.readlink().parts:
            if link.exists():
                link.resolve().replace(link)
            else:
                link.unlink()
    shutil.rmtree(staging)


def _supports_links(staging: Path) -> bool:
    (staging / "probe").touch()
    try:
        (staging / "hard").hardlink_to(staging / "probe")
        (staging / "soft").symlink_to("probe")
    except OSError:
        return False
    return True


def _rename_each(folder: Path, names: list[Path]) -> None:
    for name in names:
        draft = folder / STAGING / "new" / name
        if draft.exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(folder / name)
        else:
            (folder / name).unlink()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make writers take turns, if the file system lets a folder be locked."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def _files_under(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def _sync_to_disk(draft: Path) -> None:
    for path in _files_under(draft):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
