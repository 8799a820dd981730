"""A tracked object, as a red box on the frames. Boxes are x, y, w, h, and NaN where absent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from framecast._common.errors import InputError
from framecast.codecs import outlines
from framecast.codecs.base import SIDE, Array, Find, Floats, Frames
from framecast.codecs.box_lists import FIRST_FRAME, parse_boxes
from framecast.codecs.footage import Excerpt
from framecast.codecs.video import Run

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
        video, (boxes, first) = super().parse(cells, find), parse_boxes(cells[1], find)
        if first is None:
            return replace(video, boxes=boxes)
        if (stop := first - 1 + len(boxes)) > video.length:
            raise InputError(
                f"{len(boxes)} boxes from frame {first} end at frame {stop}, and the video has "
                f"{video.length}. Count from 1, whatever its first file is called."
            )
        boxes = np.vstack([np.full((first - 1, 4), np.nan), boxes])
        return replace(video, boxes=boxes, stop=stop)

    def encode(self, value: Excerpt) -> Frames:
        if self.first_only and not value.start and np.isfinite(first := _boxes_of(value)[:1]).all():
            _check_inside(first, value.size)
        frames = super().encode(value)
        outlines.dull_reds(frames)
        outlines.draw_each(frames, self.truth(value, frames)[: 1 if self.first_only else None])
        return frames

    def truth(self, value: Excerpt, frames: Frames) -> Array:
        """In the frame's own pixels, cut to its edges, and no longer than the video."""
        corners = self._corners(value).clip(0, SIDE)[: value.length - value.start]
        return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])

    def changes(self, value: Excerpt) -> Iterator[str]:
        yield from super().changes(value)
        corners = self._corners(value)
        if (corners < -0.5).any() or (corners > SIDE + 0.5).any():
            yield "box partly outside the frame, cut to its edge"

    def decode(self, frames: Floats) -> Array | None:
        boxes = outlines.find_each(frames)
        return boxes if np.isfinite(boxes).any() else None

    def fed_back(self, frames: Floats) -> Floats:
        """The model's own frames with its own box drawn firmly, or the box would fade away."""
        return outlines.redrawn(frames)

    def shown(self, value: Any, prompt: Frames, answer: Frames, rng: np.random.Generator) -> Frames:
        """Each box a little off, so that the model learns to move its own back to the object."""
        if not self.augment:
            return answer
        frames, boxes = prompt[: self.frames].copy(), self.truth(value, answer)
        boxes += rng.normal(0, _JITTER, boxes.shape)
        boxes[:, :2] = boxes[:, :2].clip(0, SIDE - 1)
        boxes[:, 2:] = boxes[:, 2:].clip(1, SIDE - boxes[:, :2])
        outlines.draw_each(frames[1:], boxes[1:])
        return frames

    def pieces(self, value: Excerpt) -> list[Excerpt]:
        boxes = _boxes_of(value)
        if len(boxes) != value.length:
            raise InputError(
                f"the video has {value.length} frames and {len(boxes)} boxes. Give one a frame, "
                "with a width of 0 where the object is absent. If they cover a part of it, put a "
                f"line {FIRST_FRAME}=N above them, with 1 for the video's first frame."
            )
        _check_inside(boxes, value.size)
        return super().pieces(value)

    def answered(self, value: Excerpt, ask: Callable[[Any], Any]) -> Array:
        """In the video's pixels. Each run starts from the last box that the one before found."""
        if value.stop is not None:
            raise InputError(f"Tracking starts at the video's first frame. Give no {FIRST_FRAME}.")
        _check_inside(_boxes_of(value)[:1], value.size)
        boxes = np.full((value.length, 4), np.nan)
        boxes[0] = latest = _boxes_of(value)[0]
        scale = np.tile(value.size[::-1], 2) / SIDE
        for start in range(0, value.length - 1, max(1, self.frames - 1)):
            found = ask(replace(value, start=start, boxes=np.broadcast_to(latest, boxes.shape)))
            if found is not None:
                run = boxes[start + 1 : start + self.frames]
                run[:] = scale * found[1 : value.length - start]
                latest = [latest, *run[np.isfinite(run[:, 0])]][-1]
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
        return np.asarray(corners * SIDE / np.tile(value.size[::-1], 2))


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
