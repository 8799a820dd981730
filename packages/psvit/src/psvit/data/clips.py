"""A clip, wherever it is stored, and the transform that fits it to a model.

Frames are (T, C, H, W): uint8 pixels, or floats. In float fields, NaN marks a missing cell.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d, pad

from psvit._common.errors import InputError, first_line, note
from psvit.config import PSViTConfig
from psvit.data.grids import Regridding, last_known
from psvit.data.packing import Limited, narrowed

Array = NDArray[Any]
UNSPLIT = "all"
_LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
_SPLIT_WORD = re.compile(r"(train|val|test|ood)(?:ing|id|idation)?")
# What an array is called when its name tells nothing of what it holds.
FRAME_WORDS = {"array", "clip", "clips", "data", "dataset", "field", "fields", "frames", "images"}
FRAME_WORDS |= {"obs", "observations", "obses", "pixels", "tensor", "values", "video", "videos"}
_MOVED = 0.1  # a pixel that has changed by this much shows something else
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
class Actions:
    """Action t is taken between frame t and frame t + 1, so the last frame needs none."""

    length: int
    width: int
    read: Callable[[int, int], Array]  # from a start to a stop
    files: tuple[Path, ...] = ()  # if they are not the frames' own


@dataclass(frozen=True)
class Variables:
    """What a file says of its fields."""

    names: tuple[str, ...] = ()  # of the channels, if it names them
    units: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()  # the names of the fields that do not change
    periodic: str = "none"  # or x, y or xy, where x runs along a row
    time_step: float | None = None  # in seconds, if the file gives a unit
    may_have_gaps: bool = False  # it declares a value for missing cells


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
    is_simulated: bool = False  # it was drawn for its split, and shares no frames with others
    fps: float | None = None
    array: str = ""  # its name within an HDF5 file
    tracks: Callable[[], Tracks] | None = None
    parameters: Mapping[str, float] = field(default_factory=dict)  # of its simulation
    variables: Variables = Variables()
    constants: Callable[[], Array] | None = None  # (K, H, W)
    actions: Actions | None = None
    is_slow: bool = False  # worth keeping in memory, though it is not decoded
    limited: tuple[Limited, ...] = ()
    origin: Any = None  # of a clip from xarray: where it lies in its data set


@dataclass
class Data:
    """Clips by split. Where the data has no splits, they are all under UNSPLIT."""

    splits: dict[str, list[Clip]] = field(default_factory=dict)
    # Makes training example n, of so many frames, for data without end.
    endless: Callable[[int, int], Array | Clip] | None = None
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


def without_split(name: str) -> str:
    return "_".join(word for word in name.split("_") if not _SPLIT_WORD.fullmatch(word.lower()))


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
    return frames.float().div_(255) if frames.dtype == torch.uint8 else frames.float()


@dataclass(frozen=True)
class Transform:
    """To the frames that a model takes: its fields by name, its size, and grey or colour."""

    channels: int
    size: tuple[int, int]
    is_fields: bool
    variables: Variables = Variables()
    actions: int = 0
    crop: bool = True  # to the model's shape, or else the whole frame is kept
    slack: int = 0  # see `Regridding`

    @classmethod
    def of(cls, config: PSViTConfig) -> "Transform":
        c, slack = config, (config.patch_size << config.merges) * config.masked
        variables = Variables(c.fields, c.units, c.constants, c.periodic, c.time_step, c.masked)
        return cls(c.channels, c.size, c.output == "linear", variables, c.actions, c.crop, slack)

    def unresized(self, clip: Clip) -> "Transform":
        """To the model's channels, at the clip's own size."""
        return replace(self, size=clip.shape[1:])

    def read(self, clip: Clip, start: int, stop: int) -> Tensor:
        """uint8 where the source is, so that a cache of clips stays small."""
        # Filled in place. Small frames that are kept among large ones that are freed pin the heap,
        # which then grows by a large frame for each.
        frames, done = torch.empty(stop - start, self.channels, *self.size, dtype=torch.uint8), 0
        order = channel_order(self.variables.names, clip.variables.names)
        for stored in clip.blocks(clip.start + start, clip.start + stop):
            block = self.apply(self._finite(stored[:, order], clip))
            if block.dtype != frames.dtype:
                frames, block = as_floats(frames), as_floats(block)
            frames[done : done + len(block)] = block
            done += len(block)
        if done != stop - start:
            raise InputError(f"{clip.name} ends early: it should have {clip.length} frames.")
        return frames

    def stack(self, clips: Sequence[Clip], start: int, stop: int) -> Tensor:
        return torch.stack([as_floats(self.read(clip, start, stop)) for clip in clips])

    def beside(self, clip: Clip, start: int, stop: int) -> dict[str, Tensor]:
        """What the model takes with these frames: `actions` (T, A) and `constants` (K, H, W)."""
        found = {}
        if self.actions and clip.actions:
            rows = clip.actions.read(clip.start + start, clip.start + stop)
            if not np.isfinite(rows).all():
                raise InputError(f"{clip.name} has actions that are NaN or infinite. Fill them in.")
            values = torch.tensor(rows, dtype=torch.float32).reshape(-1, self.actions)
            found["actions"] = pad(values, (0, 0, 0, stop - start - len(values)))
        if self.variables.constants and clip.constants:
            chosen = clip.constants()[
                channel_order(self.variables.constants, clip.variables.constants)
            ]
            found["constants"] = self._resized(self._finite(chosen[None], clip))[0]
        return found

    def conditions(self, clips: Sequence[Clip], start: int, stop: int) -> dict[str, Tensor]:
        """The keyword arguments that go with `stack` to the model."""
        each = [self.beside(clip, start, stop) for clip in clips]
        return {name: torch.stack([found[name] for found in each]) for name in each[0]}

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
        frames = self._resized(block)
        if frames.shape[1] == 3 and self.channels == 1:
            grey = (frames * _LUMA).sum(dim=1, keepdim=True)
            frames = grey if frames.is_floating_point() else grey.round().to(frames.dtype)
        return frames.expand(-1, self.channels, -1, -1)

    def restorer(self, context: Tensor) -> Callable[[Tensor], Tensor]:
        """Takes predicted frames to the size of `context`, the true (T, C, H, W) before them.

        The predicted change is added to the last true frame, which so keeps the detail that the
        model is too coarse to see. A cell that the context never has stays missing.
        """
        stored = last_known(context)[None]
        last = as_floats(stored)
        own = last.shape[2], last.shape[3]
        if own == self.size:
            return lambda predicted: predicted.where(~last.isnan(), torch.nan)
        seen = as_floats(self._resized(stored.numpy()))
        if self.is_fields and not self.crop:
            to_own = self.regridding(own).to_own
            if self.regridding(own).is_exact:
                return to_own
            return lambda predicted: last + to_own(predicted - seen).nan_to_num()
        top, left, height, width = self._crop(*own)
        within = np.s_[:, :, top : top + height, left : left + width]

        def enlarged(frames: Tensor) -> Tensor:
            return interpolate(frames, (height, width), mode="bilinear", antialias=True)

        detail = last[within] - enlarged(seen)

        def restored(predicted: Tensor) -> Tensor:
            frames = last.repeat(len(predicted), 1, 1, 1)
            frames[within] += enlarged(predicted - seen)
            if self.is_fields:
                return frames
            # What has moved away would leave its outline behind.
            nearby = max_pool2d((predicted - seen).abs().amax(1, keepdim=True), 3, 1, padding=1)
            frames[within] -= detail * enlarged((nearby / _MOVED).clamp(max=1))
            return frames.clamp_(0, 1)

        return restored

    def check(self, clips: Sequence[Clip], *, may_drop_colour: bool) -> None:
        """Refuse what cannot be brought to fit, and say what is changed."""
        for clip in clips:
            self.check_fit(clip, may_drop_colour=may_drop_colour)
        if not self.actions and (count := sum(bool(clip.actions) for clip in clips)):
            note(f"{count:,} clips have actions, which this model does not take.")
        if self.is_fields:
            kinds = dict.fromkeys(clip.variables for clip in clips)
            for remark in dict.fromkeys(x for kind in kinds for x in self._remarks(kind)):
                note(remark)
        elif count := sum(clip.shape[0] != self.channels for clip in clips):
            note(f"{count:,} clips are turned {'grey' if self.channels == 1 else 'to RGB'}.")
        if sizes := Counter(clip.shape[1:] for clip in clips if clip.shape[1:] != self.size):
            usual, ours = ("{}x{}".format(*x) for x in (sizes.most_common(1)[0][0], self.size))
            others = " and other sizes" if len(sizes) > 1 else ""
            verb = "centre-cropped and resized" if any(map(self.is_cropped, sizes)) else "resized"
            if self.is_fields and not self.crop:
                is_exact = all(self.regridding(size).is_exact for size in sizes)
                verb = "padded" if is_exact else "resampled"
            noun, be = ("clip", "is") if sizes.total() == 1 else ("clips", "are")
            note(f"{sizes.total():,} {noun} of {usual}{others} {be} {verb} to {ours}.")

    def regridding(self, own: tuple[int, int]) -> Regridding:
        return Regridding(own, self.size, self.variables.periodic, self.slack)

    def is_cropped(self, own: tuple[int, int]) -> bool:
        return self._crop(*own)[2:] != own

    def check_fit(self, clip: Clip, *, may_drop_colour: bool) -> None:
        kinds, channels = {True: "float fields", False: "pixels"}, clip.shape[0]
        by_name = self.variables.names and clip.variables.names
        converts = not self.is_fields and {channels, self.channels} == {1, 3}
        if clip.is_fields != self.is_fields or not (
            by_name or converts or channels == self.channels
        ):
            raise InputError(
                f"{clip.name} has {channels} channels of {kinds[clip.is_fields]}, and the "
                f"model takes {self.channels} of {kinds[self.is_fields]}. Use data of one kind."
            )
        if converts and channels > self.channels and not may_drop_colour:
            raise InputError(
                f"{clip.name} has 3 channels, and the model takes 1. Pass --grey to drop the "
                "colour, or use a model trained in colour."
            )
        width = clip.actions.width if clip.actions else 0
        if self.actions not in (0, width):
            raise InputError(
                f"{clip.name} has {f'actions of {width}' if width else 'no actions'}, and the "
                f"model takes actions of {self.actions} numbers. Store them with every clip, "
                "or train with --set actions=0."
            )
        for kind, wanted, found in (
            ("field", self.variables.names if by_name else (), clip.variables.names),
            ("constant field", self.variables.constants, clip.variables.constants),
        ):
            if missing := [name for name in wanted if name not in found]:
                raise InputError(
                    f"{clip.name} has no {kind} {', '.join(missing)}, which the model takes. It "
                    f"has {', '.join(found) or 'none'}. Add it, or rename it if it is one of those."
                )

    def _remarks(self, found: Variables) -> Iterator[str]:
        """On how a file's fields differ from those that the model knows."""
        ours = self.variables
        if ours.names and not found.names:
            yield f"The data's channels have no names, and are taken as {', '.join(ours.names)}."
        if len(found.names) > 1 and not ours.names:
            yield f"The model's channels have no names, and are taken as {', '.join(found.names)}."
        unused = [name for name in found.names if ours.names and name not in ours.names]
        if unused := unused + [name for name in found.constants if name not in ours.constants]:
            yield f"The model does not take these fields: {', '.join(unused)}."
        units = dict(zip(found.names, found.units, strict=False))
        for name, unit in zip(ours.names, ours.units, strict=False):
            if unit and units.get(name, "") not in ("", unit):
                yield (
                    f"{name} is in {units[name]}, and the model learnt it in {unit}. Unless those "
                    "are the same, convert it, or the results will be wrong."
                )
        learnt, step = ours.time_step, found.time_step
        # Months differ in length.
        if learnt and step and abs(step / learnt - 1) > (0.12 if learnt > 2e6 else 0.02):
            yield (
                f"Frames are {step:g} apart in time, and the model learnt steps of {learnt:g} "
                "(seconds, if time has a unit). Resample them, or the results will be wrong."
            )

    def _finite(self, values: Array, clip: Clip) -> Array:
        values = narrowed(values)
        if values.dtype.kind != "f" or np.isfinite(values).all():
            return values
        if np.isinf(values).any() or not self.is_fields:
            raise InputError(f"{clip.name} holds NaN or infinity. Fill those values in.")
        if not self.variables.may_have_gaps:
            raise InputError(
                f"{clip.name} holds NaN or missing values, and the model takes none. Train it "
                "with --set masked=true, or fill them in."
            )
        return values

    def _resized(self, block: Array) -> Tensor:
        top, left, height, width = self._crop(*block.shape[2:])
        cropped = block[:, :, top : top + height, left : left + width]
        frames = torch.from_numpy(np.require(cropped, requirements=["C", "W"]))
        if frames.shape[2:] == self.size:
            return frames
        if self.is_fields and not self.crop:
            return self.regridding((height, width)).to_model(frames)
        return interpolate(frames, self.size, mode="bilinear", antialias=True)

    def _crop(self, height: int, width: int) -> tuple[int, int, int, int]:
        if not self.crop:
            return 0, 0, height, width
        zoom = min(height / self.size[0], width / self.size[1])
        rows, columns = (max(1, round(zoom * side)) for side in self.size)
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def channel_order(wanted: Sequence[str], found: Sequence[str]) -> list[int] | slice:
    """Where each wanted name is. Without names, channels go by their order."""
    if not (wanted and found) or wanted == found:
        return slice(None)
    return [found.index(name) for name in wanted]


def usual_size(clips: Sequence[Clip], *, step: int, longest: int, square: bool) -> tuple[int, int]:
    """The commonest size, scaled down to `longest` a side and rounded to the patches."""
    size = Counter(clip.shape[1:] for clip in clips).most_common(1)[0][0]
    size = (min(size), min(size)) if square else size
    zoom = min(1, longest / max(size))
    rounded = math.ceil if clips[0].is_fields and zoom == 1 else round  # so that no cell is lost
    height, width = (max(step, step * rounded(zoom * side / step)) for side in size)
    return height, width
