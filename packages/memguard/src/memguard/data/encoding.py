"""Opening a text file in whichever encoding it was saved."""

import codecs
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, TextIO

from memguard._common.errors import InputError

MAX_RECORD_CHARS = 64_000_000
COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
LEGACY_ENCODING = "cp1252"


def open_text(path: Path, encoding: str) -> TextIO:
    """Line ends are kept as they are: inside a field they are part of the record."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, newline="")


def unmarked(lines: Iterable[str]) -> Iterator[str]:
    """Without the byte-order marks that joining files leaves, or the Ctrl-Z that ends a DOS one."""
    return (line.lstrip("\ufeff") for line in lines if line != "\x1a")


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"

    first_bad_line, has_utf8 = None, False
    with open_bytes(path) as file:
        for number, line in enumerate(file, 1):
            if line.isascii():
                continue
            try:
                line.decode()
                has_utf8 = True
            except UnicodeDecodeError:
                first_bad_line = first_bad_line or number
    if first_bad_line is None:
        return "utf-8-sig"
    if has_utf8:
        raise InputError(
            f"{path}, line {first_bad_line}: not UTF-8, unlike other lines. "
            "Save the whole file as UTF-8."
        )
    return LEGACY_ENCODING


def open_bytes(path: Path, mode: Literal["rb", "wb"] = "rb") -> IO[bytes]:
    if path.suffix.lower() not in COMPRESSIONS:
        return path.open(mode)
    from xopen import xopen

    return xopen(path, mode, threads=0)


def read_errors(path: Path) -> type[Exception]:
    """What reading this file raises if it is damaged. Each decompressor has errors of its own."""
    return Exception if path.suffix.lower() in COMPRESSIONS else OSError
