"""A clip, wherever it is stored, and the transform that fits it to a model.

Frames are (T, C, H, W): uint8 pixels, or floats.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

from psvit._common.errors import InputError, first_line, note
from psvit.config import PSViTConfig

Array = NDArray[Any]
UNSPLIT = "all"
_LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
_SPLIT_WORD = re.compile(r"(train|val|test|ood)(?:ing|id|idation)?")
# Examples from this number on only time a step, so a stream need not spend its own on them.
FIRST_TIMING_EXAMPLE = 2**39


@dataclass(frozen=True)
class Tracks:
    """Where a clip's objects truly are, in pixels. NaN is absent."""

    positions: Array  # (T, K, 2)
    boxes: Array  # (T, K, 4)
    visible: Array  # (T, K)
    collisions: Array | None = None  # (T, K): whether it hit something since the frame before

    @property
    def shown(self) -> Array:
        return np.asarray(np.isfinite(self.positions).all(axis=2) & (self.visible >= 0.5))


@dataclass(frozen=True)
class Clip:
    name: str
    shape: tuple[int, int, int]  # C, H, W
    length: int
    # The frames from a start to a stop, in blocks, so that large ones shrink as they come.
    blocks: Callable[[int, int], Iterable[Array]]
    files: tuple[Path, ...] = ()
    row: int = 0  # within its file
    start: int = 0  # of this part of a longer clip
    digest: str | None = None  # of the frames, where there are no files
    is_fields: bool = False
    is_decoded: bool = False  # slow to read, and so worth keeping in memory
    is_linked: bool = False  # its frames lie outside its files, as a virtual HDF5 array's do
    fps: float | None = None
    array: str = ""  # its name within an HDF5 file
    tracks: Callable[[], Tracks] | None = None
    parameters: Mapping[str, float] = field(default_factory=dict)  # of its simulation


@dataclass
class Data:
    """Clips by split. Where the data has no splits, they are all under UNSPLIT."""

    splits: dict[str, list[Clip]] = field(default_factory=dict)
    # Makes training example n, of so many frames, for data without end.
    endless: Callable[[int, int], Array] | None = None
    is_sequential: bool = False  # `endless` must be called in order
    is_square: bool = False  # by the custom of its benchmark
    name: str = "clips"
    held_out_parameters: tuple[str, ...] = ()  # those whose range differs in the ood split

    def clips(self, preferred: str = "") -> list[Clip]:
        """Those of the `preferred` split if there is one, or else all."""
        return self.splits.get(preferred) or [c for clips in self.splits.values() for c in clips]


def row_clip(path: Path, row: int, shape: Any, length: int, blocks: Any, **facts: Any) -> Clip:
    """One of the many clips of a file."""
    return Clip(f"{path}[{row}]", tuple(shape), length, blocks, (path,), row, **facts)


def clip_at(clips: Sequence[Clip], index: int) -> Clip:
    if not 0 <= index < len(clips):
        raise InputError(f"There is no clip {index}: they run from 0 to {len(clips) - 1}.")
    return clips[index]


def split_within(*names: str) -> str:
    """From the first name such as train, video_validation, test-00000.h5 or mnist_val.npy."""
    words = (word for name in names for word in re.split(r"[^a-z]+", name.lower()))
    return next((match[1] for match in map(_SPLIT_WORD.fullmatch, words) if match), UNSPLIT)


@contextmanager
def reading(place: object, *others: type[Exception]) -> Iterator[None]:
    faults: tuple[type[Exception], ...] = (OSError, ValueError, KeyError, EOFError, *others)
    try:
        yield
    except InputError:
        raise
    except faults as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        problem = f"{place} is corrupt or cannot be read ({cause}). Replace it or take it out."
        raise InputError(problem) from error


def as_floats(frames: Tensor) -> Tensor:
    return frames / 255 if frames.dtype == torch.uint8 else frames.float()


@dataclass(frozen=True)
class Transform:
    """To the frames that a model takes: a centre crop, a resize, and grey or colour."""

    channels: int
    size: tuple[int, int]
    is_fields: bool

    @classmethod
    def of(cls, config: PSViTConfig) -> "Transform":
        return cls(config.channels, config.size, config.output == "linear")

    def read(self, clip: Clip, start: int, stop: int) -> Tensor:
        """uint8 where the source is, so that a cache of clips stays small."""
        # Filled in place. Small frames that are kept among large ones that are freed pin the heap,
        # which then grows by a large frame for each.
        frames, done = torch.empty(stop - start, self.channels, *self.size, dtype=torch.uint8), 0
        for block in map(self.apply, clip.blocks(clip.start + start, clip.start + stop)):
            if block.dtype != frames.dtype:
                frames, block = as_floats(frames), as_floats(block)
            frames[done : done + len(block)] = block
            done += len(block)
        if done != stop - start:
            raise InputError(f"{clip.name} ends early: it should have {clip.length} frames.")
        if frames.is_floating_point() and not frames.isfinite().all():
            raise InputError(f"{clip.name} holds NaN or infinity. Fill those values in.")
        return frames

    def stack(self, clips: Sequence[Clip], start: int, stop: int) -> Tensor:
        return torch.stack([as_floats(self.read(clip, start, stop)) for clip in clips])

    def tracks(self, clip: Clip, length: int) -> Tracks | None:
        """Over the clip's first frames, after the crop and the resize."""
        if clip.tracks is None:
            return None
        top, left, height, width = self._crop(*clip.shape[1:])
        whole, scale = clip.tracks(), (self.size[1] / width, self.size[0] / height)
        span = slice(clip.start, clip.start + length)
        positions = (whole.positions[span] - (left, top)) * scale
        boxes = (whole.boxes[span] - (left, top, 0, 0)) * (*scale, *scale)
        hits = None if whole.collisions is None else whole.collisions[span]
        return Tracks(positions, boxes, whole.visible[span], hits)

    def apply(self, block: Array) -> Tensor:
        top, left, height, width = self._crop(*block.shape[2:])
        cropped = block[:, :, top : top + height, left : left + width]
        frames = torch.from_numpy(np.require(cropped, requirements=["C", "W"]))
        if frames.shape[2:] != self.size:
            frames = interpolate(frames, self.size, mode="bilinear", antialias=True)
        if frames.shape[1] == 3 and self.channels == 1:
            grey = (frames * _LUMA).sum(dim=1, keepdim=True)
            frames = grey if frames.is_floating_point() else grey.round().to(frames.dtype)
        return frames.expand(-1, self.channels, -1, -1)

    def check(self, clips: Sequence[Clip], *, may_drop_colour: bool) -> None:
        """Refuse what cannot be brought to fit, and say what is changed."""
        kinds = {True: "float fields", False: "pixels"}
        for clip in clips:
            channels = clip.shape[0]
            converts = not self.is_fields and {channels, self.channels} == {1, 3}
            if clip.is_fields != self.is_fields or not (converts or channels == self.channels):
                raise InputError(
                    f"{clip.name} has {channels} channels of {kinds[clip.is_fields]}, and the "
                    f"model takes {self.channels} of {kinds[self.is_fields]}. Use data of one kind."
                )
            if channels > self.channels and not may_drop_colour:
                raise InputError(
                    f"{clip.name} has 3 channels, and the model takes 1. Pass --grey to drop the "
                    "colour, or use a model trained in colour."
                )
        if count := sum(clip.shape[0] != self.channels for clip in clips):
            note(f"{count:,} clips are turned {'grey' if self.channels == 1 else 'to RGB'}.")
        if sizes := Counter(clip.shape[1:] for clip in clips if clip.shape[1:] != self.size):
            usual, ours = ("{}x{}".format(*x) for x in (sizes.most_common(1)[0][0], self.size))
            others = " and other sizes" if len(sizes) > 1 else ""
            is_cropped = any(self._crop(*size)[2:] != size for size in sizes)
            verb = "centre-cropped and resized" if is_cropped else "resized"
            noun, be = ("clip", "is") if sizes.total() == 1 else ("clips", "are")
            note(f"{sizes.total():,} {noun} of {usual}{others} {be} {verb} to {ours}.")

    def _crop(self, height: int, width: int) -> tuple[int, int, int, int]:
        zoom = min(height / self.size[0], width / self.size[1])
        rows, columns = (max(1, round(zoom * side)) for side in self.size)
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def usual_size(clips: Sequence[Clip], *, step: int, longest: int, square: bool) -> tuple[int, int]:
    """The commonest size, scaled down to `longest` a side and rounded to the patches."""
    size = Counter(clip.shape[1:] for clip in clips).most_common(1)[0][0]
    size = (min(size), min(size)) if square else size
    zoom = min(1, longest / max(size))
    height, width = (max(step, step * round(zoom * side / step)) for side in size)
    return height, width
