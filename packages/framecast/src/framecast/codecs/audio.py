"""A recording as one frame: its log-mel spectrogram."""

import functools
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image

from framecast._common.errors import InputError
from framecast.codecs import SIDE, Array, Codec, Frames, as_rgb, random_stretch

_WINDOW_SECONDS, _HOP_SECONDS, _LOWEST_HZ = 0.032, 0.008, 60
_SHOWN_DB, _SILENT_DB = 60, 35  # below the loudest
_LONGEST_SECONDS = 600
_SAMPLED_FILES, _BLOCK_HOPS = 25, 1000


@dataclass(frozen=True)
class Audio(Codec):
    """A recording as a log-mel spectrogram. It takes a path, a file's bytes, or (samples, rate).

    Silence is trimmed from both ends, and the rest is stretched over one frame.

    Attributes:
        rate: The sample rate in Hz. Training lowers it to that of its files, so that a finer
            recording shows the model nothing new.
        augment: Whether training stretches and masks the spectrogram at random (SpecAugment).
    """

    is_slow = True
    suffixes = frozenset(
        {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac", ".aif", ".aiff", ".wma"}
        | {".au", ".amr", ".caf", ".sph"}
    )

    rate: int = 16_000
    augment: bool = True

    def fitted(self, values: Sequence[Any]) -> Self:
        rates = []
        for value in values[:: math.ceil(len(values) / _SAMPLED_FILES)]:
            try:
                rates.append(_load(value)[1])
            except InputError:
                continue  # `encode` reports it, with its record
        return replace(self, rate=min(self.rate, int(np.median(rates or [self.rate]))))

    def encode(self, value: Any) -> Frames:
        from scipy.signal import resample_poly

        samples, rate = _load(value)
        samples = resample_poly(samples - samples.mean(), self.rate, rate)
        window, hop = (max(2, round(s * self.rate)) for s in (_WINDOW_SECONDS, _HOP_SECONDS))
        pieces = np.lib.stride_tricks.sliding_window_view(np.pad(samples, window // 2 + 1), window)
        blocks = np.array_split(pieces[::hop], 1 + len(pieces) // (hop * _BLOCK_HOPS))
        spectra = (np.fft.rfft(block * np.hanning(window), 2 * window) for block in blocks)
        power = np.vstack([np.abs(x) ** 2 @ _mel_filters(self.rate, 2 * window) for x in spectra])
        loudness = power.sum(axis=1)
        loud = np.flatnonzero(loudness >= loudness.max() * 10 ** (-_SILENT_DB / 10))
        decibels = 10 * np.log10(power[loud[0] : loud[-1] + 1] / (power.max() + 1e-30) + 1e-12)
        levels = (255 * (1 + decibels / _SHOWN_DB)).clip(0, 255).T[::-1].astype(np.uint8)
        picture = PIL.Image.fromarray(levels).resize((SIDE, SIDE), PIL.Image.Resampling.BILINEAR)
        return as_rgb(np.asarray(picture)[None])

    def varied(self, frames: Frames, rng: np.random.Generator) -> Frames:
        if not self.augment:
            return frames
        bands, times = random_stretch(rng, 0.04, 1.5), random_stretch(rng, 0.2, 6)
        grey = frames[:, 0].take(bands, axis=1).take(times, axis=2)
        (row, column), (height, width) = rng.integers(SIDE, size=2), rng.integers(9, size=2)
        grey[:, row : row + height] = grey[:, :, column : column + width] = 0
        return as_rgb(grey)


@functools.cache
def _mel_filters(rate: int, length: int) -> Array:
    """(frequencies, SIDE) triangles."""
    low, high = 2595 * np.log10(1 + np.array([_LOWEST_HZ, 0.475 * rate]) / 700)
    edges = 700 * (10 ** (np.linspace(low, high, SIDE + 2) / 2595) - 1)
    hertz = np.fft.rfftfreq(length, 1 / rate)
    return np.array([np.interp(hertz, edges[i : i + 3], [0, 1, 0]) for i in range(SIDE)]).T


def _load(value: Any) -> tuple[Array, int]:
    """Mono, at the recording's own rate."""
    name = value if isinstance(value, Path) else "the recording"
    try:
        if isinstance(value, Path | bytes | memoryview):
            samples, rate = _decode_file(value)
        else:
            samples, rate = np.asarray(value[0], float), int(value[1])
            if samples.ndim == 2:
                samples = samples.mean(axis=int(np.argmin(samples.shape)))
        if samples.ndim != 1 or not len(samples) or not np.isfinite(samples).all() or rate < 200:
            raise ValueError("it has no samples that can be used")
    except (OSError, ValueError, TypeError, LookupError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"{name} is corrupt or is not audio ({cause}). Replace it or take it out."
        ) from error
    if len(samples) > _LONGEST_SECONDS * rate:
        raise InputError(f"{name} is over {_LONGEST_SECONDS} seconds long. Cut it into pieces.")
    return samples, rate


def _decode_file(value: Path | bytes | memoryview) -> tuple[Array, int]:
    import av

    # As a file, so that a name is never taken for a URL.
    source = f"file:{value.absolute()}" if isinstance(value, Path) else io.BytesIO(value)
    try:
        with av.open(source, "r", metadata_errors="ignore") as container:
            stream, planar = container.streams.audio[0], av.AudioResampler("fltp")
            blocks, count = [np.zeros(0)], 0
            for frame in container.decode(stream):
                blocks += [part.to_ndarray().mean(axis=0) for part in planar.resample(frame)]
                if (count := count + frame.samples) > _LONGEST_SECONDS * stream.rate:
                    break
            return np.concatenate(blocks), stream.rate
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
