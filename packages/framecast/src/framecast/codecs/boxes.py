"""A tracked object as a red outline on the frames. Boxes are x, y, w, h, and NaN where absent."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from framecast._common.errors import InputError
from framecast._common.text import read_text
from framecast.codecs import SIDE, Array, Find, Floats, Frames
from framecast.codecs.video import Segment, SegmentCodec

SEARCH = 2.5  # the usual side of a search window, in boxes
FIRST_FRAME = "first_frame"
_FIRST_FRAME_LINE = re.compile(r'[#"\s]*first[_ ]frame[=:,;"\t ]*([^\s,;"]*).*', re.IGNORECASE)
_JITTER = (1.2, 1.2, 0.5, 0.5)  # of x, y, w and h, in the frame's pixels
_RED = np.array([255, 0, 0], np.uint8)[:, None]
# Green is kept to this share of red or more, so that nothing in a video has the box's colour.
_PURITY = 4
# Of the reddest pixel: a side counts where it is redder. And the least that is a box at all.
_SIDE_SHARE, _FAINTEST = 0.3, 0.03


@dataclass(frozen=True)
class Boxes(SegmentCodec):
    """The box is drawn on every frame, or with `first_only` on the first.

    With `search`, those frames are only for reports: see `framecast.tracking` for the model's.
    """

    frames: int = 20
    first_only: bool = False
    augment: bool = True
    search: float = 0.0

    @property
    def columns(self) -> tuple[str, ...]:
        return self.field, "boxes"

    def parse(self, cells: Sequence[Any], find: Find) -> Segment:
        video, (boxes, first) = super().parse(cells, find), _parse_boxes(cells[1], find)
        if first is None:
            return replace(video, boxes=boxes)
        if (stop := first - 1 + len(boxes)) > video.length:
            raise InputError(
                f"{len(boxes)} boxes from frame {first} end at frame {stop}, and the video has "
                f"{video.length}. Count from 1, whatever its first file is called."
            )
        boxes = np.vstack([np.full((first - 1, 4), np.nan), boxes])
        return replace(video, boxes=boxes, stop=stop)

    def encode(self, value: Segment) -> Frames:
        frames = super().encode(value)
        np.maximum(frames[:, 1], frames[:, 0] // _PURITY + (frames[:, 0] > 0), out=frames[:, 1])
        return with_boxes(frames, self.truth(value, frames)[: 1 if self.first_only else None])

    def truth(self, value: Segment, frames: Frames) -> Array:
        """In the frame's own pixels, cut to its edges, and no longer than the video."""
        return in_frame(self._boxes(value), value.size)[: value.length - value.start]

    def changes(self, value: Segment) -> Iterator[str]:
        if not self.search:  # a window stops at the video's end, and repeats no frame
            yield from super().changes(value)
        corners = _corners(boxes := self._boxes(value), value.size)
        if (corners < -0.5).any() or (corners > SIDE + 0.5).any():
            yield "box partly outside the frame, cut to its edge"
        moves = np.abs(np.diff(boxes[:, :2] + boxes[:, 2:] / 2, axis=0)) / boxes[:-1, 2:]
        if self.search and (moves > (self.search - 1) / 2).any():
            yield "a move beyond the search window, which --set search=N widens"

    def decode(self, frames: Floats) -> Array | None:
        boxes = np.array([_find_box(frame) for frame in frames])
        return boxes if np.isfinite(boxes).any() else None

    def fed_back(self, frames: Floats) -> Floats:
        """The model's own frames with its own box drawn firmly, or the box would fade away."""
        frames, boxes = frames.copy(), np.array([_find_box(frame) for frame in frames])
        for frame in frames:
            frame[0] -= _redness(frame)
        _draw_boxes(frames, boxes, _RED / 255)
        return frames

    def shown(self, value: Any, prompt: Frames, answer: Frames, rng: np.random.Generator) -> Frames:
        """Each box a little off, so that the model learns to move its own back to the object."""
        if not self.augment:
            return answer
        frames, boxes = prompt[: self.frames].copy(), self.truth(value, answer)
        boxes += rng.normal(0, _JITTER, boxes.shape)
        boxes[:, :2] = boxes[:, :2].clip(0, SIDE - 1)
        boxes[:, 2:] = boxes[:, 2:].clip(1, SIDE - boxes[:, :2])
        _draw_boxes(frames[1:], boxes[1:])
        return frames

    def pieces(self, value: Segment) -> list[Segment]:
        if len(boxes := value.boxes) != value.length:
            raise InputError(
                f"the video has {value.length} frames and {len(boxes)} boxes. Give one a frame, "
                "with a width of 0 where the object is absent. If they cover a part of it, put a "
                f"line {FIRST_FRAME}=N above them, with 1 for the video's first frame."
            )
        _check_inside(boxes, value.size)
        return super().pieces(value)

    def answered(self, value: Segment, ask: Callable[[Any], Any]) -> Array:
        """In the video's pixels. Each segment starts from the last box that was found."""
        boxes = np.full((value.length, 4), np.nan)
        boxes[value.start] = latest = value.boxes[value.start]
        scale = np.tile(value.size[::-1], 2) / SIDE
        for start in range(value.start, value.length - 1, max(1, self.frames - 1)):
            found = ask(replace(value, start=start, boxes=np.broadcast_to(latest, boxes.shape)))
            if found is not None:
                part = boxes[start + 1 : start + self.frames]
                part[:] = scale * found[1 : value.length - start]
                latest = [latest, *part[np.isfinite(part[:, 0])]][-1]
        return boxes

    def _starts(self, value: Segment) -> Sequence[int]:
        """A segment starts where the object shows."""
        starts, boxes = list[int](), value.boxes
        for frame in np.flatnonzero(np.isfinite(boxes[:, 0])).tolist():
            if not starts or starts[-1] + self.frames <= frame <= len(boxes) - self.frames:
                starts.append(frame)
        return starts

    def _boxes(self, value: Segment) -> Array:
        return value.boxes[np.minimum(value.start + np.arange(self.frames), len(value.boxes) - 1)]


def in_frame(boxes: Array, size: tuple[int, int]) -> Array:
    """From the pixels of a video of this size to those of a frame, and cut to its edges."""
    corners = _corners(boxes, size).clip(0, SIDE)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _corners(boxes: Array, size: tuple[int, int]) -> Array:
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    return np.asarray(corners * SIDE / np.tile(size[::-1], 2))


def with_boxes(frames: Frames, boxes: Array) -> Frames:
    _draw_boxes(drawn := frames.copy(), boxes)
    return drawn


def from_first_box(video: Segment) -> Segment:
    """What `predict` tracks: from the first box that is given to the video's end."""
    start = int(np.isfinite(video.boxes[:, 0]).argmax())
    _check_inside(video.boxes[: start + 1], video.size)
    if start >= video.length:
        raise InputError(
            f"the first box is of frame {start + 1}, and the video has {video.length}. "
            "Give this video's own boxes."
        )
    return replace(video, start=start, boxes=video.boxes[: start + 1], stop=None)


def _check_inside(boxes: Array, size: tuple[int, int]) -> None:
    if not np.isfinite(boxes).any():
        raise InputError("every box is absent: a box is x,y,w,h with w and h above 0.")
    if np.nanmax(boxes) <= 1 and (boxes[:, 2:] < 1).any():
        raise InputError("the boxes are fractions of the frame. Give them in pixels.")
    outside = ((boxes[:, :2] >= size[::-1]) | (boxes[:, :2] + boxes[:, 2:] <= 0)).any(axis=1)
    if outside.any():
        frame = int(outside.argmax())
        raise InputError(
            f"box {frame + 1} ({','.join(f'{x:g}' for x in boxes[frame])}) is outside the frame, "
            f"which is {size[1]} wide and {size[0]} high. A box is x,y,w,h in the video's pixels."
        )


def _parse_boxes(cell: Any, find: Find) -> tuple[Array, int | None]:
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
            first, cell = split_first_frame(cell)
            cell = list(_parse_lines(cell))
        if isinstance(cell, Mapping):
            first, cell = cell.get(FIRST_FRAME), cell.get("boxes")
        # pandas gives an array of arrays, and `predict` writes null for an absent box.
        if isinstance(cell, list | np.ndarray):
            cell = [(0, 0, 0, 0) if box is None else box for box in cell]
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


def split_first_frame(text: str) -> tuple[str | None, str]:
    """The number in an opening line such as first_frame=300, and the text with that line blank."""
    if line := _FIRST_FRAME_LINE.match(text):
        return line[1], text[line.end() :]
    return None, text


def _parse_lines(text: str) -> Iterator[list[float]]:
    for number, line in enumerate(text.splitlines(), 1):
        cells = re.findall(r'[^,;"\s]+', line)
        if cells and [cell[0] for cell in map(str.lower, cells)] != list("xywh"):
            try:
                x, y, w, h = map(float, cells)
            except ValueError:
                raise ValueError(f"line {number} is {line.strip()[:40]!r}") from None
            yield [x, y, w, h]


def _draw_boxes(frames: Array, boxes: Array, colour: Array = _RED) -> None:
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


def _find_box(frame: Floats) -> Array:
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
