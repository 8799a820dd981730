"""Video files and GIFs, resampled by timestamp."""

import bisect
import contextlib
import functools
import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from psvit._common.errors import InputError
from psvit._common.files import is_clutter
from psvit.data.clips import Array, Clip, reading
from psvit.data.images import frame_folder, frames_among, is_grey, sampled_times

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm"}
SUFFIXES |= {".mpg", ".mpeg", ".ogv", ".wmv", ".flv", ".3gp", ".mts", ".m2ts", ".gif"}
_MOST_FRAMES = 10**8
Frames = Iterator[tuple[int, Any]]  # decoded, each with its number


class Footage:
    """One video's frames, upright and at an even rate. `len` counts them.

    Args:
        path: A video file, a GIF or a folder of frames. A bad one raises `InputError`.

    Attributes:
        size: The height and width of a frame.
        fps: Frames a second, or None for a folder.
    """

    def __init__(self, path: str | Path) -> None:
        self.path, self._video = Path(path), None
        if not self.path.exists():
            raise InputError(f"{path}: there is no such file or folder.")
        if self.path.is_dir():
            with reading(path):
                names = [name for name in self.path.iterdir() if not is_clutter(name.name)]
            if not (frames := frames_among(names)):
                raise InputError(f"{path} holds no frames.")
            self._clip = frame_folder(frames)
            if self._clip.is_fields:
                raise InputError(f"{path} holds measurements, and not grey or RGB pictures.")
        else:
            self._video = open_video(self.path)
            self._clip = self._video.clip(self._video.fps)
        self.size: tuple[int, int] = self._clip.shape[1:]
        self.fps: float | None = self._clip.fps

    def __len__(self) -> int:
        return self._clip.length

    def frames(self, indices: Sequence[int]) -> Iterator[Array]:
        """Yield frames, each as (3, H, W) uint8.

        Args:
            indices: Their numbers. They may repeat, but going back raises `InputError`.
        """
        wanted = np.asarray(indices, int)
        if not len(wanted):
            return
        if wanted[0] < 0 or wanted[-1] >= len(self) or (np.diff(wanted) < 0).any():
            raise InputError(f"{self.path}: give frames from 0 to {len(self) - 1}, in order.")
        if self._video is not None:
            blocks = self._video.sampled(self._video.fps, wanted)
        else:
            blocks = (block for i in wanted.tolist() for block in self._clip.blocks(i, i + 1))
        for block in blocks:
            frame = block[0] if block.dtype == np.uint8 else (255 * block[0]).round()
            yield np.broadcast_to(frame.astype(np.uint8), (3, *frame.shape[1:]))


@dataclass
class Keyframes:
    """The frames at which decoding can start.

    AVI and its like do not say when a packet is shown. There a keyframe's number is learnt by
    decoding up to it once, and `places` has its packet's time and offset.
    """

    numbers: list[int] = field(default_factory=lambda: [0])
    places: dict[int, tuple[int, int]] = field(default_factory=dict)
    is_checked: bool = False  # every frame has decoded without fault

    def before(self, index: int) -> int:
        return self.numbers[bisect.bisect(self.numbers, index) - 1]

    def add(self, number: int, place: tuple[int, int]) -> None:
        if number > self.numbers[-1]:
            self.places[number] = place
            self.numbers.append(number)


@dataclass(frozen=True, eq=False)
class Video:
    path: Path
    stamps: Array  # of each frame, sorted, in ticks
    tick: float
    duration: float
    is_seekable: bool  # by its timestamps
    keyframes: Keyframes = field(default_factory=Keyframes)
    display: list[int] = field(default_factory=list)  # its matrix, once a frame has given it

    @functools.cached_property
    def fps(self) -> float:
        """The usual frame's rate. A GIF's writer merges equal frames, so there the fastest's."""
        gaps = np.diff(self.stamps * self.tick, append=self.stamps[0] * self.tick + self.duration)
        gaps = gaps[gaps > 0]
        quantile = 0.1 if self.path.suffix.lower() == ".gif" else 0.5
        usual = np.quantile(gaps, quantile, method="lower")
        # Timestamps are rounded, so 30 a second may stand as gaps of 33 and 34 ms.
        return round(float(1 / gaps[np.abs(gaps / usual - 1) < 0.34].mean()), 3)

    def clip(self, fps: float) -> Clip:
        length = max(1, round(self.duration * fps))
        if length > _MOST_FRAMES:
            raise InputError(f"{self.path} has {length:,} frames at {fps:g} fps. Lower --fps.")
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
        moments = np.floor(self.stamps[0] + seconds / self.tick).astype(self.stamps.dtype)
        return self._decoded(np.searchsorted(self.stamps, moments, side="right") - 1)

    def _decoded(self, wanted: Array) -> Iterator[Array]:
        import av

        done = 0
        with reading(self.path, av.FFmpegError):
            frames = self._frames_for(int(wanted[0]))
            for index, frame in frames:
                if frame.is_corrupt or index > wanted[done]:
                    break
                if (repeats := int(np.searchsorted(wanted, index, side="right") - done)) > 0:
                    pixels = self._upright(frame)
                    if is_last := (done := done + repeats) == len(wanted):
                        frames.last = index, frame
                        _paused.append(frames)
                    yield from [pixels.transpose(2, 0, 1)[None]] * repeats
                    if is_last:
                        return
            raise ValueError(f"frame {wanted[done]} does not decode")

    def _frames_for(self, index: int) -> "_Decoder":
        """The last read goes on, unless it has passed this frame or a keyframe is nearer."""
        with contextlib.suppress(IndexError):
            paused = _paused.pop()
            nearest = self.keyframes.before(index)
            if paused.video is self and paused.last and nearest - 1 <= paused.last[0] <= index:
                return paused
        return _Decoder(self, self._from_keyframe(index))

    def _upright(self, frame: Any) -> Array:
        """(H, W, 3) as a player shows it: a phone's file may ask to be turned, and mirrored."""
        if not self.display:  # asked once, since it ties the frame up until garbage is collected
            matrix = frame.side_data.get("DISPLAYMATRIX")
            self.display.extend(np.frombuffer(bytes(matrix), "i4") if matrix else (1, 0, 0, 0, 1))
        (a, b, _, c, d), pixels = self.display[:5], frame.to_ndarray(format="rgb24")
        if abs(b) > abs(a):  # (x, y) is shown at (ax + cy, bx + dy)
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return np.asarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])

    def _from_keyframe(self, index: int) -> Frames:
        import av

        decode = self._stamped if self.is_seekable else self._counted
        reached = first = self.keyframes.before(index)
        if first:
            with contextlib.suppress(av.FFmpegError):
                for count, frame in decode(first):
                    if frame.is_corrupt or (reached == first and count > index):
                        break
                    yield count, frame
                    reached = count + 1
            # More is wanted, so the seek failed. To a strict decoder an open GOP looks damaged:
            # check the whole file once, and be lenient from then on.
            if not self.keyframes.is_checked:
                self.keyframes.is_checked = not any(x.is_corrupt for _, x in decode(0))
                if self.keyframes.is_checked:
                    yield from self._from_keyframe(max(index, reached))
                    return
        yield from itertools.dropwhile(lambda pair: pair[0] < reached, decode(0))

    def _stamped(self, first: int) -> Frames:
        """From the start or a keyframe, in a file that says when each frame is shown."""
        with _decoding(self.path, is_strict=not self.keyframes.is_checked) as (container, stream):
            if first:
                container.seek(int(self.stamps[first]), stream=stream)
            for frame in container.decode(stream):
                # An open GOP begins with frames that are shown before its keyframe.
                if (number := int(np.searchsorted(self.stamps, frame.pts))) >= first:
                    yield number, frame

    def _counted(self, first: int) -> Frames:
        """From the start or a known keyframe. It learns the keyframes that it passes."""
        with _decoding(self.path, is_strict=not self.keyframes.is_checked) as (container, stream):
            start, packets = self.keyframes.places.get(first), container.demux(stream)
            if start:
                # MPEG lands within a packet, so aim at the keyframe before, and skip from there.
                if earlier := self.keyframes.places.get(self.keyframes.before(first - 1)):
                    container.seek(earlier[0], stream=stream)
                packets = itertools.dropwhile(lambda p: (p.dts, p.pos) != start, packets)
            count, places = first, {}
            for number, packet in enumerate(packets):
                if packet.is_keyframe and packet.dts is not None and packet.pos is not None:
                    places[number] = packet.dts, packet.pos
                packet.pts = number  # frames come out in another order, and carry this with them
                for frame in packet.decode():
                    if start and count == first and frame.pts != 0:
                        continue  # it is shown before the keyframe, and stored after it
                    # A palette may be set long before the frames that use it.
                    if frame.key_frame and frame.pts in places and frame.format.name != "pal8":
                        self.keyframes.add(count, places.pop(frame.pts))
                    yield count, frame
                    count += 1


@dataclass
class _Decoder:
    video: Video
    frames: Frames
    last: tuple[int, Any] | None = None  # which the next read may want again

    def __iter__(self) -> Frames:
        return itertools.chain([self.last] if self.last else [], self.frames)


# A GIF has one keyframe, and a video may have few: reading one piece by piece must not start over.
_paused: deque[_Decoder] = deque(maxlen=1)
if hasattr(os, "register_at_fork"):  # a child would share its file, and lack its threads
    os.register_at_fork(before=_paused.clear)


@contextlib.contextmanager
def _decoding(path: Path, *, is_strict: bool = True) -> Iterator[tuple[Any, Any]]:
    with _opened(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.options = {"err_detect": "explode"} if is_strict else {}
        yield container, stream


def _opened(path: Path) -> Any:
    import av

    # As a file, so that a name is never taken for a URL or a pattern.
    return av.open(f"file:{path.absolute()}", metadata_errors="ignore")


def open_video(path: Path) -> Video:
    """Lists the packets without decoding them: a header's count of frames may be 0 or wrong."""
    import av

    with reading(path, av.FFmpegError), _opened(path) as container:
        if not container.streams.video:
            raise InputError(f"{path} has no video stream. Take it out.")
        stream = container.streams.video[0]
        count, is_cut, shown = 0, False, []
        for packet in (packet for packet in container.demux(stream) if packet.size):
            count, is_cut = count + 1, is_cut or packet.is_corrupt
            if not packet.is_discard:
                shown.append((packet.pts, packet.duration or 0, packet.is_keyframe))
        is_indexed = "mp4" in container.format.name
        if is_cut or not shown:
            raise ValueError("it is cut short")
        if is_indexed and len(shown) == count < stream.frames:
            raise ValueError(f"it has {count} of its {stream.frames} frames")
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        if any(stamp is None for stamp, _, _ in shown) or container.format.name == "avi":
            return Video(path, np.arange(len(shown)), 1 / rate, len(shown) / rate, False)
        stamps, tick = np.sort([stamp for stamp, _, _ in shown]), float(stream.time_base)
        last = max(shown)[1] * tick or 1 / rate
        is_matroska = "matroska" in container.format.name
        # Its header has the length of its longest stream, and sound may outlast the picture.
        declared = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
        if is_matroska and stamps[-1] * tick + last < 0.9 * declared - 0.5:
            raise ValueError("it is cut short")
        duration = float(np.ptp(stamps) * tick + last)
        if not (is_indexed or is_matroska):
            return Video(path, stamps, tick, duration, False)
        keys = np.searchsorted(stamps, sorted(stamp for stamp, _, is_key in shown if is_key))
        return Video(path, stamps, tick, duration, True, Keyframes([0, *keys.tolist()]))
