"""Text files, in whichever encoding they were saved."""

import codecs
import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from framecast._common.errors import InputError, note


def read_bytes(path: Path) -> bytes:
    try:
        stored = path.read_bytes()
        return gzip.decompress(stored) if stored.startswith(b"\x1f\x8b") else stored
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read it ({cause}).") from error


def read_text(path: Path) -> str:
    stored = read_bytes(path)
    even, odd = stored[0:4096:2].count(0), stored[1:4096:2].count(0)
    if stored.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif stored.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif max(even, odd) > len(stored[:4096]) / 8:
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    try:
        text = stored.decode(encoding)
    except UnicodeDecodeError as error:
        # With no valid UTF-8 beyond ASCII, it is a spreadsheet's older encoding.
        if encoding != "utf-8-sig" or not stored.decode(errors="ignore").isascii():
            line = stored.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: not valid text. Save it as UTF-8.") from error
        note(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, save it again.")
        text = stored.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "it is nested too deeply")
        raise InputError(f"{path}, line {line}: not valid JSON ({cause}).") from error
