"""Bytes to lines."""

import gzip
import json
import re
import zlib
from pathlib import Path

from probes._common.errors import InputError, at_line


def read_lines(path: Path) -> list[str]:
    """Only CR and LF end a line: `str.splitlines` would also cut at characters inside words."""
    try:
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read it ({cause}).") from error
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise at_line(path, line, "this is not UTF-8 text. Save the file as UTF-8.") from error
    # Files joined with cat keep each part's byte order mark.
    return [line.removeprefix("\ufeff") for line in re.split(r"\r*\n|\r", text.rstrip("\x1a"))]
