"""Turns a path into UTF-8 bytes. This handles archives, encodings and size limits."""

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

ZIP_MAGIC = b"PK\x03\x04"
_GZIP_MAGIC = b"\x1f\x8b"
MIN_MMAP_BYTES = 64 * 2**20  # Mapping saves a copy, but keeps the file open, so smaller files are read.
PEAK_MEMORY_FACTOR = 5  # This is the peak memory while reading, as a multiple of the unpacked size.
# An archive may unpack to the larger of these two limits. Ratings compress about 4 to 1.
ALLOWED_UNPACKED_BYTES = 256 * 2**20
MAX_COMPRESSION_RATIO = 100
_UNPACK_CHUNK_BYTES = 2**24
# These are in order of preference. Windows-1252 is last, because nearly any bytes are valid in it.
_ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Windows-1252"}
_ENCODING_ADVICE = (
    "Text must be UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Save it as CSV in UTF-8."
)


def read_bytes(path: Path | zipfile.Path) -> Bytes:
    """Return the content of a file, or of the one file inside a gzip or zip archive.

    An Excel workbook is a zip archive too, but is returned as it is.
    """
    try:
        require(path.exists(), "no such file.")
        size = path.stat().st_size if isinstance(path, Path) else path.root.getinfo(path.at).file_size
        require_free_memory(size * PEAK_MEMORY_FACTOR)
        content: Bytes
        with path.open("rb") as file:
            if isinstance(path, Path) and size >= MIN_MMAP_BYTES:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            else:
                content = file.read()
        if content[:2] == _GZIP_MAGIC:
            return _unpack(gzip.GzipFile(fileobj=io.BytesIO(content)), len(content))
        if content[:4] == ZIP_MAGIC:
            archive = zipfile.ZipFile(io.BytesIO(content))
            is_workbook = "[Content_Types].xml" in archive.namelist()
            if not is_workbook:
                return _unpack(archive.open(_only_member(archive)), len(content))
            _check_unpacked_size(sum(member.file_size for member in archive.infolist()), len(content))
    except UserError:
        raise
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"the file is damaged or cannot be opened ({error}).") from error
    return content


def as_utf8(content: Bytes) -> tuple[Bytes, str]:
    """Return the text in UTF-8 with no byte-order mark, and the name of the encoding that it came in."""
    is_ascii = np.frombuffer(content, np.uint8).max(initial=0) < 128
    if is_ascii and content.find(b"\0", 0) < 0:
        return content, "UTF-8"
    content = bytes(content)
    # A table of ids is not prose, so the infinite threshold turns off the test of how natural the text looks.
    # The first of the `_ENCODINGS` that can decode it wins.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=list(_ENCODINGS), threshold=float("inf"), preemptive_behaviour=False
    )
    fitting = {name: match for match in matches for name in match.could_be_from_charset}
    encoding = next((encoding for encoding in _ENCODINGS if encoding in fitting), "")
    require(encoding, f"its encoding is unknown. {_ENCODING_ADVICE}")
    text = content if encoding == "utf_8" else str(fitting[encoding]).encode()
    require(b"\0" not in text, f"it holds NUL bytes. {_ENCODING_ADVICE}")
    return text.removeprefix("\ufeff".encode()), _ENCODINGS[encoding]


def require_free_memory(n_bytes: int) -> None:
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


def _unpack(stream: IO[bytes] | gzip.GzipFile, packed_size: int) -> bytes:
    """Read a compressed stream in chunks, and stop with an error as soon as it grows too large."""
    content = io.BytesIO()
    with stream:
        while chunk := stream.read(_UNPACK_CHUNK_BYTES):
            content.write(chunk)
            _check_unpacked_size(content.tell(), packed_size)
    return content.getvalue()


def _check_unpacked_size(size: int, packed_size: int) -> None:
    limit = max(ALLOWED_UNPACKED_BYTES, MAX_COMPRESSION_RATIO * packed_size)
    require(
        size <= limit,
        f"it unpacks to more than {limit // 2**20:,} MiB, the limit for an archive of its size. "
        "If that is intended, unpack it first, or save a workbook as CSV.",
    )
    require_free_memory(size * (PEAK_MEMORY_FACTOR - 1))  # The unpacked bytes count as already held.
