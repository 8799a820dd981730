"""Video files and GIFs, resampled by timestamp."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np

from psvit._common.errors import InputError
from psvit.data.clips import Clip, reading
from psvit.data.images import is_grey, sampled_times
from psvit.data.tracks import Array

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm"}
SUFFIXES |= {".mpg", ".mpeg", ".ogv", ".wmv", ".flv", ".3gp", ".mts", ".m2ts", ".gif"}
_MOST_FRAMES = 10**8


@dataclass(frozen=True, eq=False)
class Video:
    path: Path
    stamps: Array  # of each frame, sorted, in ticks
    tick: float
    duration: float
    is_seekable: bool

    @functools.cached_property
    def fps(self) -> float:
        """The usual frame's rate. A GIF's writer merges equal frames, so there the fastest's."""
        gaps = np.diff(self.stamps * self.tick, append=self.stamps[0] * self.tick + self.duration)
        gaps = gaps[gaps > 0]
        usual = np.quantile(
            gaps, 0.1 if self.path.suffix.lower() == ".gif" else 0.5, method="lower"
        )
        # Timestamps are rounded, so 30 a second may stand as gaps of 33 and 34 ms.
        return round(float(1 / gaps[np.abs(gaps / usual - 1) < 0.34].mean()), 3)

    def clip(self, fps: float) -> Clip:
        length = max(1, round(self.duration * fps))
        if length > _MOST_FRAMES:
            raise InputError(
                f"{self.path} would have {length:,} frames at {fps:g} fps. Lower --fps."
            )
        times = sampled_times(len(self.stamps) if self.is_seekable else min(len(self.stamps), 100))
        seen = (next(self._decoded(np.array([time]))) for time in times)
        first = next(seen)
        channels = 1 if is_grey(first) and all(map(is_grey, seen)) else 3
        blocks = functools.partial(self._blocks, fps)
        shape = (channels, first.shape[2], first.shape[3])
        return Clip(str(self.path), shape, length, blocks, (self.path,), is_decoded=True, fps=fps)

    def _blocks(self, fps: float, start: int, stop: int) -> Iterator[Array]:
        return self.sampled(fps, np.arange(start, stop))

    def sampled(self, fps: float, indices: Array) -> Iterator[Array]:
        """Each sample takes the frame on show just after it starts, to allow for rounding."""
        seconds = indices / fps + 0.25 / max(fps, self.fps)
        moments = self.stamps[0] + seconds / self.tick
        return self._decoded(np.searchsorted(self.stamps, moments, side="right") - 1)

    def _decoded(self, wanted: Array) -> Iterator[Array]:
        done, first = 0, int(self.stamps[wanted[0]])
        with reading(self.path, av.FFmpegError), _opened(self.path) as container:
            stream = container.streams.video[0]
            stream.codec_context.options = {"err_detect": "explode"}
            if self.is_seekable and wanted[0]:
                container.seek(first, stream=stream)
            for count, frame in enumerate(container.decode(stream)):
                index = np.searchsorted(self.stamps, frame.pts) if self.is_seekable else count
                if frame.is_corrupt or index > wanted[done]:
                    break
                if (repeats := int(np.searchsorted(wanted, index, side="right") - done)) > 0:
                    pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                    yield from [pixels.transpose(2, 0, 1)[None]] * repeats
                    if (done := done + repeats) == len(wanted):
                        return
            raise ValueError(f"frame {wanted[done]} does not decode")


def _opened(path: Path) -> Any:
    # As a file, so that a name is never taken for a URL or a pattern.
    return av.open(f"file:{path.absolute()}", metadata_errors="ignore")


def open_video(path: Path) -> Video:
    """Lists the packets without decoding them: a header's count of frames may be 0 or wrong."""
    with reading(path, av.FFmpegError), _opened(path) as container:
        if not container.streams.video:
            raise InputError(f"{path} has no video stream. Take it out.")
        stream = container.streams.video[0]
        packets = [
            (packet.pts, packet.duration or 0, packet.is_corrupt, packet.is_discard)
            for packet in container.demux(stream)
            if packet.size
        ]
        shown = [packet for packet in packets if not packet[3]]
        is_indexed = "mp4" in container.format.name
        if not shown or any(packet[2] for packet in packets):
            raise ValueError("it is cut short")
        if is_indexed and len(packets) == len(shown) and len(packets) < stream.frames:
            raise ValueError(f"it has {len(packets)} of its {stream.frames} frames")
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        if any(packet[0] is None for packet in shown) or container.format.name == "avi":
            return Video(path, np.arange(len(shown)), 1 / rate, len(shown) / rate, False)
        stamps, tick = np.sort([packet[0] for packet in shown]), float(stream.time_base)
        last = max(shown)[1] * tick or 1 / rate
        is_matroska = "matroska" in container.format.name
        # Its header has the length of its longest stream, and sound may outlast the picture.
        declared = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
        if is_matroska and stamps[-1] * tick + last < 0.9 * declared - 0.5:
            raise ValueError("it is cut short")
        duration = float(np.ptp(stamps) * tick + last)
        return Video(path, stamps, tick, duration, is_indexed or is_matroska)
