"""From a path to UTF-8 bytes: archives, encodings and size limits."""

import gzip
import io
import mmap
import zipfile
import zlib
from pathlib import Path
from typing import IO, TypeAlias

import charset_normalizer
import numpy as np

from recmodels.errors import UserError, require
from recmodels.ops.memory import CPU, require_memory

Bytes: TypeAlias = bytes | mmap.mmap

MAPPED_FROM = 64 * 2**20  # a larger file is not copied; a smaller one is not kept open
MEMORY_PER_BYTE = 5  # the peak while reading, as a multiple of the file's unpacked size
ALWAYS_UNPACKED = 256 * 2**20  # an archive may unpack to this many bytes,
MOST_PACKING = 100  # or to this multiple of its own size; ratings pack about 4 to 1
_ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Windows-1252"}  # the strictest first
_NOT_TEXT = "Text must be UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Save it as CSV in UTF-8."


def unpacked(path: Path | zipfile.Path) -> Bytes:
    """The content of a file, or of the one file inside a gzip or zip archive. A workbook stays a zip."""
    try:
        require(path.exists(), "no such file.")
        size = path.stat().st_size if isinstance(path, Path) else path.root.getinfo(path.at).file_size
        require_room(size * MEMORY_PER_BYTE)
        with path.open("rb") as file:
            mapped = isinstance(path, Path) and size >= MAPPED_FROM
            content: Bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if mapped else file.read()
        if content[:2] == b"\x1f\x8b":
            return _within_limit(gzip.GzipFile(fileobj=io.BytesIO(content)), len(content))
        if content[:4] == b"PK\x03\x04":
            archive = zipfile.ZipFile(io.BytesIO(content))
            if "[Content_Types].xml" not in archive.namelist():
                return _within_limit(archive.open(_only_member(archive)), len(content))
            _require_within_limit(sum(part.file_size for part in archive.infolist()), len(content))
    except UserError:
        raise
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"the file is damaged or cannot be opened ({error}).") from error
    return content


def as_utf8(content: Bytes) -> tuple[Bytes, str]:
    """The same text in UTF-8 with no byte-order mark, and the name of the encoding that it came in."""
    if np.frombuffer(content, np.uint8).max(initial=0) < 128 and content.find(b"\0", 0) < 0:
        return content, "UTF-8"
    content = bytes(content)
    # Ids are not prose, so no threshold on how natural the text looks: the strictest encoding that fits wins.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=list(_ENCODINGS), threshold=float("inf"), preemptive_behaviour=False
    )
    fitting = {name: match for match in matches for name in match.could_be_from_charset}
    encoding = next((encoding for encoding in _ENCODINGS if encoding in fitting), "")
    require(encoding, f"its encoding is unknown. {_NOT_TEXT}")
    text = content if encoding == "utf_8" else str(fitting[encoding]).encode()
    require(b"\0" not in text, f"it holds NUL bytes. {_NOT_TEXT}")
    return text.removeprefix("\ufeff".encode()), _ENCODINGS[encoding]


def require_room(n_bytes: int) -> None:
    require_memory(n_bytes, CPU, "reading it", "Use fewer rows or columns.")


def _only_member(archive: zipfile.ZipFile) -> str:
    names = archive.namelist()
    # macOS adds hidden files to the archives that it makes.
    files = [name for name in names if not name.endswith("/") and not Path(name).name.startswith(".")]
    require(
        len(files) == 1,
        f"the archive holds {len(files)} files ({', '.join(files[:8])}). Unpack it and name one of them.",
    )
    return files[0]


def _within_limit(stream: IO[bytes] | gzip.GzipFile, packed_size: int) -> bytes:
    content = io.BytesIO()
    with stream:
        while chunk := stream.read(2**24):
            content.write(chunk)
            _require_within_limit(content.tell(), packed_size)
    return content.getvalue()


def _require_within_limit(size: int, packed_size: int) -> None:
    limit = max(ALWAYS_UNPACKED, MOST_PACKING * packed_size)
    require(
        size <= limit,
        f"it unpacks to more than {limit // 2**20:,} MiB, the limit for an archive of its size. "
        "If that is intended, unpack it first, or save a workbook as CSV.",
    )
    require_room(size * (MEMORY_PER_BYTE - 1))
