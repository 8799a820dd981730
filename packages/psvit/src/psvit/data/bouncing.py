"""Clips made on the fly: Moving MNIST without end, and the demo's ball."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from psvit._common.text import read_bytes
from psvit.data.clips import Clip, Data, reading
from psvit.data.tracks import Array, Tracks

_SPLITS = ("train", "val", "test")
_LENGTH = 100
_Maker = Callable[[str, int, int], tuple[Array, Tracks]]


def _paths(rng: np.random.Generator, count: int, room: float, speed: Array, frames: int) -> Array:
    """(T, count, 2) points that bounce within a square of side `room`."""
    start, angle = rng.uniform(0, room, (count, 2)), rng.uniform(0, 2 * np.pi, count)
    velocity = speed * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    free = start + np.arange(frames)[:, None, None] * velocity
    return np.asarray(room - np.abs(free % (2 * room) - room))


def _tracks(centres: Array, corners: Array, sides: Array | float) -> Tracks:
    boxes = np.concatenate([corners, np.broadcast_to(sides, corners.shape)], axis=2)
    return Tracks(centres, boxes, np.ones(centres.shape[:2]))


@dataclass(frozen=True, eq=False)
class _Digits:
    """Two digits at whole pixels in 64x64, 3.6 px a frame. No handwriting is in two splits."""

    images: Array

    def __call__(self, split: str, index: int, length: int) -> tuple[Array, Tracks]:
        rng, side = np.random.default_rng([_SPLITS.index(split), index]), self.images.shape[1]
        endings = rng.integers(8, size=2) if split == "train" else 7 + _SPLITS.index(split)
        digits = self.images[10 * rng.integers(len(self.images) // 10, size=2) + endings]
        corners = _paths(rng, 2, 64 - side, np.array(3.6), length).astype(int)
        frames = np.zeros((length, 1, 64, 64), np.uint8)
        for frame, places in zip(frames, corners.tolist(), strict=True):
            for digit, (x, y) in zip(digits, places, strict=True):
                patch = frame[0, y : y + side, x : x + side]
                np.maximum(patch, digit, out=patch)
        inks = np.stack([digits.sum(axis=1), digits.sum(axis=2)], axis=1)  # (digit, axis, side)
        centroids = inks @ (np.arange(side) + 0.5) / np.maximum(inks.sum(axis=2), 1)
        low, high = (inks > 0).argmax(axis=2), side - (inks[..., ::-1] > 0).argmax(axis=2)
        return frames, _tracks(corners + centroids, corners + low, high - low)


def _ball(split: str, index: int, length: int) -> tuple[Array, Tracks]:
    rng, size = np.random.default_rng([_SPLITS.index(split), index]), 32
    radius, speed = rng.uniform(2.5, 3.5), rng.uniform(0.5, 1.0, 1)
    corners = _paths(rng, 1, size - 2 * radius, speed, length)
    offsets = np.arange(size) + 0.5 - (corners[:, 0] + radius)[..., None]
    distance = np.hypot(offsets[:, 0, None], offsets[:, 1, :, None])
    frames = (255 * np.clip(radius + 0.5 - distance, 0, 1)).round().astype(np.uint8)
    return frames[:, None], _tracks(corners + radius, corners, 2 * radius)


def _blocks(make: _Maker, split: str, index: int, start: int, stop: int) -> list[Array]:
    return [make(split, index, stop)[0][start:]]


def _whole_tracks(make: _Maker, split: str, index: int) -> Tracks:
    return make(split, index, _LENGTH)[1]


def _example(make: _Maker, index: int, length: int) -> Array:
    return make("train", index, length)[0]


def _endless(make: _Maker, name: str, held_out: int, files: tuple[Path, ...] = ()) -> Data:
    _, channels, height, width = _example(make, 0, 1).shape
    splits = {
        split: [
            Clip(
                f"{name}[{split} {index}]",
                (channels, height, width),
                _LENGTH,
                functools.partial(_blocks, make, split, index),
                files,
                index,
                tracks=functools.partial(_whole_tracks, make, split, index),
            )
            for index in range(held_out)
        ]
        for split in _SPLITS
    }
    return Data(splits, functools.partial(_example, make), name=name)


def bouncing_ball() -> Data:
    return _endless(_ball, "a bouncing ball", 64)


def is_idx(path: Path) -> bool:
    return "idx3" in path.name.lower()


def moving_mnist(path: Path) -> Data:
    stored = read_bytes(path)
    with reading(path):
        magic, count, height, width = np.frombuffer(stored[:16], ">u4").tolist()
        if magic != 0x803 or count < 10 or not 0 < height == width < 64:
            raise ValueError("it is not an idx file of ten or more small square images")
        images = np.frombuffer(stored, np.uint8, offset=16).reshape(count, height, width)
    return _endless(_Digits(images), str(path), 1000, (path,))
