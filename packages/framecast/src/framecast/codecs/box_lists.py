"""Boxes as people write them, to (T, 4) of x, y, w and h, with NaN where the object is absent."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from framecast._common.errors import InputError
from framecast.codecs.base import Array, Find
from framecast.text_files import read_text

_ABSENT = (0, 0, 0, 0)


def parse_boxes(cell: Any, find: Find) -> Array:
    """From numbers, their text, or the path of a file with a line a box."""
    if isinstance(cell, str) and re.search(r"\.[a-zA-Z]{2,}\s*$", cell):
        cell = find(cell)
    place = f"{cell}: " if isinstance(cell, Path) else ""
    cell = read_text(cell) if isinstance(cell, Path) else cell
    try:
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            cell = json.loads(cell)
        elif isinstance(cell, str):
            cell = list(_lines(cell))
        # pandas gives an array of arrays, and `predict` writes null for an absent box.
        if isinstance(cell, list | np.ndarray):
            cell = [_ABSENT if box is None else box for box in cell]
        boxes = np.array(cell, float, ndmin=2)
        if boxes.shape[1:] != (4,):
            raise ValueError(f"found the shape {boxes.shape}")
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{place}each box must be four numbers, x,y,w,h ({error}).") from error
    boxes[~((boxes[:, 2:] > 0).all(axis=1) & np.isfinite(boxes).all(axis=1))] = np.nan
    return boxes


def _lines(text: str) -> Iterator[list[float]]:
    for number, line in enumerate(text.splitlines(), 1):
        cells = re.findall(r'[^,;"\s]+', line)
        if cells and [cell[0] for cell in map(str.lower, cells)] != list("xywh"):
            try:
                x, y, w, h = map(float, cells)
            except ValueError:
                raise ValueError(f"line {number} is {line.strip()[:40]!r}") from None
            yield [x, y, w, h]
