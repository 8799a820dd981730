"""Boxes as people write them, to (T, 4) of x, y, w and h, with NaN where the object is absent."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from framecast._common.errors import InputError
from framecast._common.text import read_text
from framecast.codecs.base import Array, Find

_ABSENT = (0, 0, 0, 0)
FIRST_FRAME = "first_frame"
_FIRST_FRAME_LINE = re.compile(r'[#"\s]*first[_ ]frame[=:,;"\t ]*([^\s,;"]*).*', re.IGNORECASE)


def parse_boxes(cell: Any, find: Find) -> tuple[Array, int | None]:
    """From numbers, their text, or the path of a file with a line a box.

    Also the frame of the first box, counted from 1, if the cell says which that is.
    """
    if isinstance(cell, str) and re.search(r"\.[a-zA-Z]{2,}\s*$", cell):
        cell = find(cell)
    place = f"{cell}: " if isinstance(cell, Path) else ""
    cell = read_text(cell) if isinstance(cell, Path) else cell
    first = None
    try:
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            cell = json.loads(cell)
        elif isinstance(cell, str):
            first, cell = first_frame_apart(cell)
            cell = list(_lines(cell))
        if isinstance(cell, Mapping):
            first, cell = cell.get(FIRST_FRAME), cell.get("boxes")
        # pandas gives an array of arrays, and `predict` writes null for an absent box.
        if isinstance(cell, list | np.ndarray):
            cell = [_ABSENT if box is None else box for box in cell]
        boxes = np.array(cell, float, ndmin=2)
        if boxes.shape[1:] != (4,):
            raise ValueError(f"found the shape {boxes.shape}")
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{place}each box must be four numbers, x,y,w,h ({error}).") from error
    boxes[~((boxes[:, 2:] > 0).all(axis=1) & np.isfinite(boxes).all(axis=1))] = np.nan
    if first is not None and not re.fullmatch(r"0*[1-9][0-9]{0,6}(\.0)?", str(first)):
        raise InputError(
            f"{place}{FIRST_FRAME} must be a whole number, with 1 for the video's first frame, "
            f"not {first!r:.40}."
        )
    return boxes, None if first is None else int(float(first))


def first_frame_apart(text: str) -> tuple[str | None, str]:
    """The number in an opening line such as first_frame=300, and the text with that line blank."""
    if line := _FIRST_FRAME_LINE.match(text):
        return line[1], text[line.end() :]
    return None, text


def _lines(text: str) -> Iterator[list[float]]:
    for number, line in enumerate(text.splitlines(), 1):
        cells = re.findall(r'[^,;"\s]+', line)
        if cells and [cell[0] for cell in map(str.lower, cells)] != list("xywh"):
            try:
                x, y, w, h = map(float, cells)
            except ValueError:
                raise ValueError(f"line {number} is {line.strip()[:40]!r}") from None
            yield [x, y, w, h]
