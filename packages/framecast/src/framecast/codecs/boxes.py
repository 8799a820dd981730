"""A tracked object, as a red box on the frames. Boxes are x, y, w, h, and NaN where absent."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from framecast.codecs.base import SIDE, Array, Find, Floats, Frames
from framecast.codecs.footage import Excerpt
from framecast.codecs.video import Run
from framecast.errors import InputError
from framecast.text_files import read_text

_RED = np.array([255, 0, 0], np.uint8)[:, None]
# Green is kept to this share of red or more, so that nothing in a video has the box's colour.
_PURITY = 4
# Of the reddest pixel: a side counts where it is redder. And the least that is a box at all.
_SIDE_SHARE, _FAINTEST = 0.3, 0.03
_JITTER = (1.2, 1.2, 0.5, 0.5)  # of x, y, w and h, in the frame's pixels


@dataclass(frozen=True)
class Boxes(Run):
    """The box is drawn on every frame, or with `first_only` on the first."""

    frames: int = 20
    first_only: bool = False
    augment: bool = True

    @property
    def columns(self) -> tuple[str, ...]:
        return self.field, "boxes"

    def parse(self, cells: Sequence[Any], find: Find) -> Excerpt:
        return replace(super().parse(cells, find), boxes=_parsed(cells[1], find))

    def encode(self, value: Excerpt) -> Frames:
        if self.first_only and not value.start and np.isfinite(first := _boxes_of(value)[:1]).all():
            _check_inside(first, value.opened().size)
        frames = super().encode(value)
        np.maximum(frames[:, 1], frames[:, 0] // _PURITY + (frames[:, 0] > 0), out=frames[:, 1])
        _draw_each(frames, self.truth(value, frames)[: 1 if self.first_only else None])
        return frames

    def truth(self, value: Excerpt, frames: Frames) -> Array:
        """In the frame's own pixels, cut to its edges, and no longer than the video."""
        corners = self._corners(value).clip(0, SIDE)[: len(value.opened()) - value.start]
        return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])

    def changes(self, value: Excerpt) -> Iterator[str]:
        yield from super().changes(value)
        corners = self._corners(value)
        if (corners < -0.5).any() or (corners > SIDE + 0.5).any():
            yield "box partly outside the frame, cut to its edge"

    def decode(self, frames: Floats) -> Array | None:
        boxes = np.array([_found(frame) for frame in frames])
        return boxes if np.isfinite(boxes).any() else None

    def fed_back(self, frames: Floats) -> Floats:
        """The model's own frames with its own box drawn firmly, or the box would fade away."""
        frames, boxes = frames.copy(), np.array([_found(frame) for frame in frames])
        for frame in frames:
            frame[0] -= _redness(frame)
        _draw_each(frames, boxes, _RED / 255)
        return frames

    def shown(self, value: Any, prompt: Frames, answer: Frames, rng: np.random.Generator) -> Frames:
        """Each box a little off, so that the model learns to move its own back to the object."""
        if not self.augment:
            return answer
        frames, boxes = prompt[: self.frames].copy(), self.truth(value, answer)
        boxes += rng.normal(0, _JITTER, boxes.shape)
        boxes[:, :2] = boxes[:, :2].clip(0, SIDE - 1)
        boxes[:, 2:] = boxes[:, 2:].clip(1, SIDE - boxes[:, :2])
        _draw_each(frames[1:], boxes[1:])
        return frames

    def pieces(self, value: Excerpt) -> list[Excerpt]:
        source, boxes = value.opened(), _boxes_of(value)
        if len(boxes) != len(source):
            raise InputError(
                f"the video has {len(source)} frames and {len(boxes)} boxes. Give one a frame, "
                "with a width of 0 where the object is absent."
            )
        _check_inside(boxes, source.size)
        return super().pieces(value)

    def answered(self, value: Excerpt, ask: Callable[[Any], Any]) -> Array:
        """In the video's pixels. Each run starts from the last box that the one before found."""
        source = value.opened()
        _check_inside(_boxes_of(value)[:1], source.size)
        boxes = np.full((len(source), 4), np.nan)
        boxes[0] = _boxes_of(value)[0]
        scale = np.tile(source.size[::-1], 2) / SIDE
        for start in range(0, len(source) - 1, max(1, self.frames - 1)):
            latest = boxes[np.flatnonzero(np.isfinite(boxes[: start + 1, 0]))[-1]]
            found = ask(replace(value, start=start, boxes=np.tile(latest, (len(source), 1))))
            if found is not None:
                boxes[start + 1 : start + self.frames] = scale * found[1 : len(source) - start]
        return boxes

    def _starts(self, value: Excerpt) -> Sequence[int]:
        """A run starts where the object shows."""
        starts: list[int] = []
        boxes = _boxes_of(value)
        for frame in np.flatnonzero(np.isfinite(boxes[:, 0])).tolist():
            if not starts or starts[-1] + self.frames <= frame <= len(boxes) - self.frames:
                starts.append(frame)
        return starts

    def _corners(self, value: Excerpt) -> Array:
        boxes = _boxes_of(value)
        boxes = boxes[np.minimum(value.start + np.arange(self.frames), len(boxes) - 1)]
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        return np.asarray(corners * SIDE / np.tile(value.opened().size[::-1], 2))


def _boxes_of(value: Excerpt) -> Array:
    if value.boxes is None:
        raise InputError("the video has no boxes.")
    return value.boxes


def _check_inside(boxes: Array, size: tuple[int, int]) -> None:
    if not np.isfinite(boxes).any():
        raise InputError("every box is absent: a box is x,y,w,h with w and h above 0.")
    if np.nanmax(boxes) <= 1 and (boxes[:, 2:] < 1).any():
        raise InputError("the boxes are shares of the frame. Multiply them by its size in pixels.")
    outside = ((boxes[:, :2] >= size[::-1]) | (boxes[:, :2] + boxes[:, 2:] <= 0)).any(axis=1)
    if outside.any():
        frame = int(outside.argmax())
        raise InputError(
            f"box {frame + 1} ({','.join(f'{x:g}' for x in boxes[frame])}) is outside the frame, "
            f"which is {size[1]} wide and {size[0]} high. A box is x,y,w,h in the video's pixels."
        )


def _parsed(cell: Any, find: Find) -> Array:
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


def _draw_each(frames: Array, boxes: Array, colour: Array = _RED) -> None:
    """A box on each frame, for as long as there are boxes."""
    first = np.minimum(boxes[:, :2].round(), SIDE - 1)
    last = np.maximum((boxes[:, :2] + boxes[:, 2:]).round() - 1, first)
    present = np.flatnonzero(np.isfinite(boxes).all(axis=1))
    corners = np.hstack([first, last])[present].astype(int).tolist()
    for index, (left, top, right, bottom) in zip(present, corners, strict=True):
        frame = frames[index]
        frame[:, top, left : right + 1] = frame[:, bottom, left : right + 1] = colour
        frame[:, top : bottom + 1, left] = frame[:, top : bottom + 1, right] = colour


def _redness(frame: Floats) -> Array:
    return np.asarray(np.maximum(frame[0] - _PURITY * frame[1], 0))


def _found(frame: Floats) -> Array:
    """The rectangle whose outline gathers the most red, which an unsure model spreads thin."""
    red = _redness(frame)
    if red.max() < _FAINTEST:
        return np.full(4, np.nan)
    worth = red / red.max() - _SIDE_SHARE
    rows, columns = (np.flatnonzero((worth > 0).any(axis=axis)) for axis in (1, 0))
    worth = worth[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    tops, bottoms = np.triu_indices(len(worth))
    above = np.vstack([np.zeros_like(worth[:1]), worth.cumsum(axis=0)])
    # For each pair of rows: what a column adds as an upright side, and as part of the flat ones.
    upright = above[bottoms + 1] - above[tops]
    flat = worth[tops] + worth[bottoms] * (bottoms > tops)[:, None]
    along = flat.cumsum(axis=1)
    opening, closing = upright - along, upright + along - flat
    best_opening = np.maximum.accumulate(opening, axis=1)
    wide = np.hstack([np.full((len(tops), 1), -np.inf), best_opening[:, :-1] + closing[:, 1:]])
    pair, right = np.unravel_index(np.maximum(wide, upright).argmax(), wide.shape)
    left = opening[pair, :right].argmax() if wide[pair, right] > upright[pair, right] else right
    top, bottom = tops[pair], bottoms[pair]
    return np.array([columns[0] + left, rows[0] + top, right - left + 1, bottom - top + 1], float)
