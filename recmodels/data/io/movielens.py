"""Downloads the MovieLens data sets (Harper and Konstan, 2015) once, and reads them from their zip files."""

import csv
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
    """The checksum of a release's zip file, and the names of the tables in it."""

    md5: str | None  # It is None for a release that GroupLens updates.
    ratings: str = "ratings.csv"
    titles: str = "movies.csv"
    tags: str | None = "tags.csv"
    genome: str | None = None  # The tag genome scores how well each tag describes each film.
    users: str | None = None
    folder: str | None = None  # This is the folder inside the zip, if it is not named after the release.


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
# The older releases name their columns only in their README. Each entry is a separator and a header.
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
    """Read the ratings, titles and attributes of a release, and with `side_tables` its tags and genome.

    `reader_options` are passed to `read`. A table among them, such as `items`, replaces the release's own.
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

    file_names = {"items": release.titles, "users": release.users}
    if side_tables:
        file_names |= {"tags": release.tags, "genome": release.genome}
    with zipfile.ZipFile(path) as archive:
        folder = zipfile.Path(archive, f"{release.folder or name}/")
        options: dict[str, Any] = {}
        for option, file_name in file_names.items():
            if file_name and (folder / file_name).exists():
                member = folder / file_name
                options[option] = _read_headerless(member) if file_name in _HEADERS else member
        options |= {option: value for option, value in reader_options.items() if value is not None}
        data = read(folder / release.ratings, **options)
    credit = f"MovieLens {name}, by GroupLens (Harper and Konstan, 2015). The zip's README has its terms."
    return replace(data, notes=(credit, *data.notes))


def _read_headerless(member: zipfile.Path) -> pd.DataFrame:
    """Read a table that has no header. Flags for genres become one list, and unused columns are dropped."""
    separator, names = _HEADERS[member.name]
    text, _ = as_utf8(member.read_bytes())
    with io.BytesIO(text) as file:
        table = pd.read_csv(
            file, sep=separator, names=names, dtype=str, engine="python", quoting=csv.QUOTE_NONE
        )
    flags = [name for name in names if name in _GENRES]
    if flags:
        # The dot product concatenates the names of the genres whose flag is set.
        table["genres"] = (table[flags] == "1").dot(pd.Index(flags, dtype=object) + "|").str.rstrip("|")
    return table.drop(columns=[*flags, "released", "video", "url", "zip"], errors="ignore")


def _download(url: str, path: Path, release: Release) -> None:
    advice = f"Download it another way and save it as {path}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response, replacing(path) as draft:
            bar = rich.progress.wrap_file(
                response, response.length or 0, description=path.name, console=Console(stderr=True)
            )
            with bar as stream, draft.open("wb") as file:
                shutil.copyfileobj(stream, file)
            if not _is_intact(draft, release):
                raise UserError(f"{url} arrived incomplete or fails its checksum. Try again. Or: {advice}")
    except (OSError, HTTPException) as error:
        raise UserError(f"Could not download {url} ({error}). {advice}") from error


def _is_intact(path: Path, release: Release) -> bool:
    if release.md5 is None:
        return zipfile.is_zipfile(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == release.md5
