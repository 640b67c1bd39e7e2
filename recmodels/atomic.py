"""Writing that either happens whole or leaves the earlier version as it was."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING = ".replacing"  # in a folder, while its files are being replaced


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a new folder, and move it to `target` if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        yield draft
        _flush(draft)
        draft.replace(target)


@contextmanager
def replacing_files(
    folder: Path, obsolete: Iterable[str] = (), only_if_empty: bool = False
) -> Iterator[Path]:
    """Yield an empty folder. All that is written in it then takes its place in `folder` at one instant.

    At that instant the `obsolete` files and subfolders go. Whatever else is in `folder` stays. With
    `only_if_empty`, anything in it is a `FileExistsError`, also if another writer has just put it there.

    No file system renames several files at once. So each file first becomes a symbolic link to its own old
    content, through one shared link; that link turns to the new content; and the links become files again.
    A kill may leave links, but to one whole version. Where there are no links, files are renamed one by one.
    """
    if not folder.exists():
        try:
            with replacing(folder) as draft:
                draft.mkdir()
                yield draft
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:  # a rename never replaces a folder that has files
                raise FileExistsError(
                    errno.EEXIST, "Another process has just written it", str(folder)
                ) from error
            raise
        return
    with _locked(folder):
        settle(folder)
        if only_if_empty and any(folder.iterdir()):
            raise FileExistsError(errno.EEXIST, "It is not empty", str(folder))
        new = folder / STAGING / "new"
        try:
            new.mkdir(parents=True)
            yield new
            _flush(new)
            names = {file.relative_to(new) for file in _files(new)}
            names |= {file.relative_to(folder) for name in obsolete for file in _files(folder / name)}
            (_switch if _has_links(folder / STAGING) else _rename_each)(folder, sorted(names))
        finally:
            settle(folder)


def _switch(folder: Path, names: list[Path]) -> None:
    staging = folder / STAGING
    _point(staging / "current", staging / "old", staging)
    for name in names:
        if (folder / name).exists():
            (staging / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / "old" / name).hardlink_to((folder / name).resolve())
        _point(folder / name, staging / "current" / name, staging)
    _point(staging / "current", staging / "new", staging)


def _point(link: Path, target: Path, scratch: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    (scratch / "link").symlink_to(
        os.path.relpath(scratch.resolve() / target.relative_to(scratch), link.parent.resolve())
    )
    (scratch / "link").replace(link)


def settle(folder: Path) -> None:
    """Turn the links of a replacement, finished or not, into the files that they lead to."""
    staging = folder / STAGING
    if not staging.exists():
        return
    versions = staging / "old", staging / "new"
    for name in {file.relative_to(version) for version in versions for file in _files(version)}:
        link = folder / name
        if link.is_symlink() and STAGING in link.readlink().parts:
            if link.exists():
                link.resolve().replace(link)
            else:
                link.unlink()
    shutil.rmtree(staging)


def _has_links(staging: Path) -> bool:
    (staging / "probe").touch()
    try:
        (staging / "hard").hardlink_to(staging / "probe")
        (staging / "soft").symlink_to("probe")
    except OSError:
        return False
    return True


def _rename_each(folder: Path, names: list[Path]) -> None:
    for name in names:
        if (draft := folder / STAGING / "new" / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(folder / name)
        else:
            (folder / name).unlink()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Writers take turns, where the file system lets a folder be locked."""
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


def _files(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def _flush(draft: Path) -> None:
    for path in _files(draft):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
