"""Bringing clips of any size to the one that a model takes: a centre crop, then a resize."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from psvit._common.errors import InputError, note
from psvit.data.clips import Clip
from psvit.data.tracks import Array, Tracks
from psvit.model.config import PSViTConfig

_LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]


def as_floats(frames: Tensor) -> Tensor:
    return frames / 255 if frames.dtype == torch.uint8 else frames.float()


@dataclass(frozen=True)
class Framing:
    channels: int
    size: tuple[int, int]
    is_fields: bool

    @classmethod
    def of(cls, config: PSViTConfig) -> "Framing":
        return cls(config.channels, config.size, config.output == "linear")

    def read(self, clip: Clip, start: int, stop: int) -> Tensor:
        """uint8 where the source is, so that a cache of clips stays small."""
        # Filled in place. Small frames that are kept among large ones that are freed pin the heap,
        # which then grows by a large frame for each.
        frames, done = torch.empty(stop - start, self.channels, *self.size, dtype=torch.uint8), 0
        for block in map(self.fitted, clip.blocks(clip.start + start, clip.start + stop)):
            if block.dtype != frames.dtype:
                frames, block = as_floats(frames), as_floats(block)
            frames[done : done + len(block)] = block
            done += len(block)
        if done != stop - start:
            raise InputError(f"{clip.name} ends early: it should have {clip.length} frames.")
        if frames.is_floating_point() and not frames.isfinite().all():
            raise InputError(f"{clip.name} holds NaN or infinity. Fill those values in.")
        return frames

    def tracks(self, clip: Clip, start: int, stop: int) -> Tracks | None:
        if clip.tracks is None:
            return None
        top, left, height, width = self._crop(*clip.shape[1:])
        scale = (self.size[1] / width, self.size[0] / height)
        return clip.tracks()[clip.start + start : clip.start + stop].mapped(scale, (left, top))

    def fitted(self, block: Array) -> Tensor:
        top, left, height, width = self._crop(*block.shape[2:])
        cropped = block[:, :, top : top + height, left : left + width]
        frames = torch.from_numpy(np.require(cropped, requirements=["C", "W"]))
        if frames.shape[2:] != self.size:
            frames = torch.nn.functional.interpolate(
                frames, self.size, mode="bilinear", antialias=True
            )
        if frames.shape[1] == 3 and self.channels == 1:
            grey = (frames * _LUMA).sum(dim=1, keepdim=True)
            frames = grey if frames.is_floating_point() else grey.round().to(frames.dtype)
        return frames.expand(-1, self.channels, -1, -1)

    def check(self, clips: Sequence[Clip], *, may_drop_colour: bool) -> None:
        """Refuse what cannot be brought to fit, and say what is changed."""
        for clip in clips:
            self._check_channels(clip, may_drop_colour)
        if count := sum(clip.shape[0] != self.channels for clip in clips):
            note(f"{count:,} clips are turned {'grey' if self.channels == 1 else 'to RGB'}.")
        if sizes := Counter(clip.shape[1:] for clip in clips if clip.shape[1:] != self.size):
            height, width = sizes.most_common(1)[0][0]
            others = " and other sizes" if len(sizes) > 1 else ""
            is_cropped = any(self._crop(*size)[2:] != size for size in sizes)
            verb = "centre-cropped and resized" if is_cropped else "resized"
            note(
                f"{sizes.total():,} clips of {height}x{width}{others} are {verb} to "
                f"{self.size[0]}x{self.size[1]}."
            )

    def _check_channels(self, clip: Clip, may_drop_colour: bool) -> None:
        kinds, channels = {True: "float fields", False: "pixels"}, clip.shape[0]
        converts = not self.is_fields and {channels, self.channels} == {1, 3}
        if clip.is_fields != self.is_fields or not (converts or channels == self.channels):
            raise InputError(
                f"{clip.name} has {channels} channels of {kinds[clip.is_fields]}, and the model "
                f"takes {self.channels} of {kinds[self.is_fields]}. Use data of one kind."
            )
        if channels > self.channels and not may_drop_colour:
            raise InputError(
                f"{clip.name} has 3 channels, and the model takes 1. Pass --grey to drop the "
                "colour, or use a model trained in colour."
            )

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
