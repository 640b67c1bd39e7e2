"""A kill at any file operation leaves one whole version, and the next attempt succeeds."""

import json
import shutil
import sys
import threading
from pathlib import Path

import pytest

import recmodels
from recmodels import atomic

FRAME = recmodels.generate(users=20, items=15, ratings=150).to_frame()
WRITES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "open"}
watchers = []


def before_each_write(event, arguments):
    if watchers and event in WRITES and (event != "open" or set(arguments[1] or "") & set("wax")):
        watcher = watchers.pop()  # so that it does not see its own writes
        watcher()
        watchers.append(watcher)


sys.addaudithook(before_each_write)


def visible(folder):
    """What a reader finds, apart from hidden files and a run that is still at work."""
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: path.read_bytes()
        for name, path in files.items()
        if not any(part.startswith(".") or part == "successor" for part in name.parts)
    }


def killed_at_each_write(folder, action):
    """Copies of `folder` as a kill would leave it, each of which is checked to be one whole version."""
    old, copies = visible(folder), []

    def copy():
        copies.append(folder.with_name(f"killed-{len(copies)}"))
        if folder.exists():
            shutil.copytree(folder, copies[-1], symlinks=True)

    thread = threading.current_thread()
    watchers.append(lambda: threading.current_thread() is thread and copy())
    try:
        action(folder)
    finally:
        watchers.clear()
    new = visible(folder)
    versions = [[old, new].index(visible(copy)) for copy in copies]
    assert old != new
    assert versions == sorted(versions)
    assert set(versions) == {0, 1}
    assert not [path for path in folder.rglob("*") if path.is_symlink() or path.name == atomic.STAGING]
    return copies


@pytest.mark.parametrize("method", ["save", "export"])
@pytest.mark.parametrize("is_fresh", [True, False])
def test_saving_and_exporting(tmp_path, method, is_fresh):
    folder, write = tmp_path / "folder", getattr(recmodels.fit("popular", FRAME), method)
    if not is_fresh:
        getattr(recmodels.fit("bias", FRAME), method)(folder)
        if method == "export":
            (folder / "notes.txt").write_text("mine")
    for copy in killed_at_each_write(folder, write):
        if method == "save" and not is_fresh:
            assert recmodels.load(copy).name in ("bias", "popular")
        write(copy)
        assert visible(copy) == visible(folder)
    if method == "export":
        described = json.loads((folder / "export.json").read_text())["files"]
        assert {str(name) for name in visible(folder)} == {
            *described,
            "export.json",
            *["notes.txt"] * (not is_fresh),
        }


def test_overwriting_a_run(command, tmp_path):
    FRAME.to_csv("ratings.csv", index=False)
    command("train", "data.path=ratings.csv", "model=bias", "exposure=none", "output_dir=run")

    def overwrite(folder, *more):
        command(
            "train", "data.path=ratings.csv", "model=ease", f"output_dir={folder}", "overwrite=true", *more
        )

    copies = killed_at_each_write(tmp_path / "run", overwrite)
    for copy in copies[:: len(copies) // 6]:
        overwrite(copy, *["resume=true"] * (copy / "successor/checkpoints/run.json").exists())
        assert recmodels.load(copy).name == "ease"
        assert not (copy / "successor").exists()


def test_a_load_during_saves_always_finds_a_model(tmp_path):
    models = [recmodels.fit(name, FRAME) for name in ("popular", "bias")]
    models[0].save(tmp_path)
    saver = threading.Thread(
        target=lambda: [models[next_direction % 2].save(tmp_path) for next_direction in range(40)]
    )
    saver.start()
    names = {recmodels.load(tmp_path).name}
    while saver.is_alive():
        names.add(recmodels.load(tmp_path).name)
    assert names <= {"popular", "bias"}


def test_without_links_files_are_still_replaced(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    for name in "kept", "gone", "changed":
        (tmp_path / name).write_text("old")
    with atomic.replacing_files(tmp_path, obsolete=["gone"]) as draft:
        (draft / "changed").write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "old", "changed": "new"}
