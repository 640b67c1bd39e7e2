"""The MovieLens data sets (Harper and Konstan, 2015), fetched from GroupLens once and read in the zip."""

import hashlib
import io
import os
import shutil
import urllib.request
import zipfile
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

import pandas as pd
import rich.progress
from rich.console import Console

from recmodels.atomic import replacing
from recmodels.data.interactions import Interactions
from recmodels.data.io.files import as_utf8
from recmodels.data.io.reading import read
from recmodels.errors import UserError, unknown_name

GROUPLENS = "https://files.grouplens.org/datasets/movielens/"


@dataclass(frozen=True)
class Release:
    md5: str | None  # None where GroupLens updates the content
    ratings: str = "ratings.csv"
    titles: str = "movies.csv"
    tags: str | None = "tags.csv"
    genome: str | None = None
    users: str | None = None
    folder: str | None = None  # inside the zip, where it is not the release's name


RELEASES = {
    "ml-100k": Release("0e33842e24a9c977be4e0107933c0723", "u.data", "u.item", tags=None, users="u.user"),
    "ml-1m": Release(
        "c4d9eecfca2ab87c1945afe126590906", "ratings.dat", "movies.dat", tags=None, users="users.dat"
    ),
    "ml-10m": Release(
        "ce571fd55effeba0271552578f2648bd", "ratings.dat", "movies.dat", "tags.dat", folder="ml-10M100K"
    ),
    "ml-20m": Release("cd245b17a1ae2cc31bb14903e1204af3", genome="genome-scores.csv"),
    "ml-25m": Release("6b51fb2759a8657d3bfcbfc42b592ada", genome="genome-scores.csv"),
    "ml-32m": Release("d472be332d4daa821edc399621853b57"),
    "ml-latest-small": Release(None),
}
_GENRES = (  # noqa: SIM905 (a list would take a line for each)
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy Film-Noir Horror "
    "Musical Mystery Romance Sci-Fi Thriller War Western"
).split()
_HEADERS = {
    "u.item": (r"\|", ["item", "title", "released", "video", "url", *_GENRES]),
    "u.user": (r"\|", ["user", "age", "gender", "occupation", "zip"]),
    "movies.dat": ("::", ["item", "title", "genres"]),
    "users.dat": ("::", ["user", "gender", "age", "occupation_code", "zip"]),
}


def read_movielens(
    name: str,
    *,
    side_tables: bool = True,
    cache_dir: str | Path | None = None,
    base_url: str = GROUPLENS,
    **reader_options: Any,
) -> Interactions:
    """The ratings, titles and attributes of a release, and with `side_tables` its tags and genome.

    `reader_options` go to `read`. A side table among them takes the place of the release's own.
    """
    if name not in RELEASES:
        raise unknown_name("MovieLens release", name, RELEASES)
    release = RELEASES[name]
    cache = cache_dir or os.environ.get("RECMODELS_CACHE") or "~/.cache/recmodels"
    path = Path(cache).expanduser() / f"{name}.zip"
    url = f"{base_url.rstrip('/')}/{name}.zip"
    if not path.exists():
        _download(url, path, release)
    elif not _is_intact(path, release):
        raise UserError(f"{path} is damaged, or is not {url}. Delete it, and it will be downloaded again.")

    members = {"items": release.titles, "users": release.users} | (
        {"tags": release.tags, "genome": release.genome} if side_tables else {}
    )
    with zipfile.ZipFile(path) as archive:
        folder = zipfile.Path(archive, f"{release.folder or name}/")
        options: dict[str, Any] = {
            option: folder / member
            for option, member in members.items()
            if member and (folder / member).exists()
        }
        options |= {
            option: _with_header(member) for option, member in options.items() if member.name in _HEADERS
        }
        options |= {option: value for option, value in reader_options.items() if value is not None}
        data = read(folder / release.ratings, **options)
    credit = f"MovieLens {name}, by GroupLens (Harper and Konstan, 2015). The zip's README has its terms."
    return replace(data, notes=(credit, *data.notes))


def _with_header(member: zipfile.Path) -> pd.DataFrame:
    """The older releases name their columns only in their README."""
    separator, names = _HEADERS[member.name]
    with io.BytesIO(as_utf8(member.read_bytes())[0]) as file:
        table = pd.read_csv(file, sep=separator, names=names, dtype=str, engine="python", quoting=3)
    if flags := [name for name in names if name in _GENRES]:
        table["genres"] = (table[flags] == "1").dot(pd.Index(flags, dtype=object) + "|").str.rstrip("|")
    return table.drop(columns=[*flags, "released", "video", "url", "zip"], errors="ignore")


def _download(url: str, path: Path, release: Release) -> None:
    by_hand = f"Download it another way and save it as {path}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response, replacing(path) as draft:
            bar = rich.progress.wrap_file(
                response, response.length or 0, description=path.name, console=Console(stderr=True)
            )
            with bar as stream, draft.open("wb") as file:
                shutil.copyfileobj(stream, file)
            if not _is_intact(draft, release):
                raise UserError(f"{url} arrived incomplete or fails its checksum. Try again. Or: {by_hand}")
    except (OSError, HTTPException) as error:
        raise UserError(f"Could not download {url} ({error}). {by_hand}") from error


def _is_intact(path: Path, release: Release) -> bool:
    if release.md5 is None:
        return zipfile.is_zipfile(path)
    with path.open("rb") as file:
        return (
            hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == release.md5
        )
