"""Data sets that need code of their own: BAIR's TFRecords, Moving MNIST, and the demo's ball."""

import functools
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from psvit._common.text import read_bytes
from psvit.data.clips import Actions, Array, Clip, Data, Tracks, reading, row_clip

TFRECORD_SUFFIXES = {".tfrecords", ".tfrecord"}
_SIDE = 64  # of BAIR's frames, and of Moving MNIST's
_BAIR_FRAME = 3, _SIDE, _SIDE
_HEADER, _FOOTER = 12, 4  # a record's length with its checksum; the record's checksum
_BYTES, _FLOATS = 1, 2  # the kinds of a tf.train.Feature
_FIXED_SIZES = {1: 8, 5: 4}
_SPLITS, _LENGTH = ("train", "val", "test"), 100
_Maker = Callable[[str, int, int], tuple[Array, Tracks]]  # from a split, an index and a length


def bair_clips(path: Path) -> list[Clip]:
    """Read without TensorFlow."""
    clips: list[Clip] = []
    with reading(path, struct.error), path.open("rb") as file:
        size = path.stat().st_size
        while header := file.read(_HEADER):
            place = file.tell(), struct.unpack("<QI", header)[0]
            if sum(place) + _FOOTER > size:
                raise ValueError(f"record {len(clips)} is cut short")
            file.seek(sum(place) + _FOOTER)
            blocks = functools.partial(_record_blocks, path, *place)
            read = functools.partial(_record_actions, path, *place)
            if not clips:
                length, shape = len(blocks(0, None)[0]), read(0, None).shape
            actions = Actions(shape[0], shape[1], read) if shape[0] else None
            if actions and actions.length < length - 1:
                raise ValueError(f"it has {actions.length} actions for {length} frames")
            clips.append(row_clip(path, len(clips), _BAIR_FRAME, length, blocks, actions=actions))
    return clips


def _record_blocks(path: Path, offset: int, size: int, start: int, stop: int | None) -> list[Array]:
    with reading(path, IndexError):
        if not (frames := _series(path, offset, size, "image_aux1/encoded", _BYTES)):
            raise ValueError("it has no feature 0/image_aux1/encoded, as BAIR's records do")
        pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(len(frames), _SIDE, _SIDE, 3)
    return [np.ascontiguousarray(pixels[start:stop].transpose(0, 3, 1, 2))]


def _record_actions(path: Path, offset: int, size: int, start: int, stop: int | None) -> Array:
    with reading(path, IndexError):
        rows = _series(path, offset, size, "action", _FLOATS)
        if not rows and stop is not None:
            raise ValueError("only some of its records have actions")
        return np.array([np.frombuffer(row, "<f4") for row in rows[start:stop]])


def _series(path: Path, offset: int, size: int, name: str, kind: int) -> list[memoryview]:
    """The values of a record's features 0/name, 1/name and so on."""
    with path.open("rb") as file:
        file.seek(offset)
        entries = _fields(_only(memoryview(file.read(size)), 1), 1)
    features = {bytes(_only(entry, 1)): _only(entry, 2) for entry in entries}
    values: list[memoryview] = []
    while feature := features.get(f"{len(values)}/{name}".encode()):
        values.append(_only(_only(feature, kind), 1))
    return values


def _only(message: memoryview, number: int) -> memoryview:
    return next(_fields(message, number), message[:0])


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    """The length-delimited fields of a protocol buffer that have this number."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[key & 7]
            continue
        value, at = _varint(message, at)
        if key & 7 == 2:
            if key >> 3 == number:
                yield message[at : at + value]
            at += value


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (message[at + count] & 127) << 7 * count
        if message[at + count] < 128:
            return value, at + count + 1
    raise ValueError("a number in it runs on")


def moving_mnist(path: Path) -> Data:
    """Without end, from MNIST's idx file of images."""
    stored = read_bytes(path)
    with reading(path):
        magic, count, height, width = np.frombuffer(stored[:16], ">u4").tolist()
        if magic != 0x803 or count < 10 or not 0 < height == width < _SIDE:
            raise ValueError("it is not an idx file of ten or more small square images")
        images = np.frombuffer(stored, np.uint8, offset=16).reshape(count, height, width)
    return _endless(functools.partial(_digits, images), str(path), 1000, (path,))


def bouncing_ball() -> Data:
    return _endless(_ball, "a bouncing ball", 64)


def _endless(make: _Maker, name: str, held_out: int, files: tuple[Path, ...] = ()) -> Data:
    _, channels, height, width = _example(make, 0, 1).shape
    data, shape = Data({}, functools.partial(_example, make), name=name), (channels, height, width)
    for split in _SPLITS:
        for row in range(held_out):
            made = functools.partial(make, split, row)
            blocks = functools.partial(_blocks, made)
            tracks = functools.partial(_whole_tracks, made)
            clip = Clip(f"{name}[{split} {row}]", shape, _LENGTH, blocks, files, row, tracks=tracks)
            data.splits.setdefault(split, []).append(replace(clip, is_simulated=True))
    return data


def _example(make: _Maker, index: int, length: int) -> Array:
    return make("train", index, length)[0]


def _blocks(made: Callable[[int], tuple[Array, Tracks]], start: int, stop: int) -> list[Array]:
    return [made(stop)[0][start:]]


def _whole_tracks(made: Callable[[int], tuple[Array, Tracks]]) -> Tracks:
    return made(_LENGTH)[1]


def _digits(images: Array, split: str, index: int, length: int) -> tuple[Array, Tracks]:
    """Two digits at whole pixels, 3.6 px a frame. No handwriting is in two splits."""
    rng, side = np.random.default_rng([_SPLITS.index(split), index]), images.shape[1]
    endings = rng.integers(8, size=2) if split == "train" else 7 + _SPLITS.index(split)
    digits = images[10 * rng.integers(len(images) // 10, size=2) + endings]
    corners = _paths(rng, 2, _SIDE - side, np.array(3.6), length).astype(int)
    frames = np.zeros((length, 1, _SIDE, _SIDE), np.uint8)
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


def _paths(rng: np.random.Generator, count: int, room: float, speed: Array, frames: int) -> Array:
    """(T, count, 2) points that bounce within a square of side `room`."""
    start, angle = rng.uniform(0, room, (count, 2)), rng.uniform(0, 2 * np.pi, count)
    velocity = speed * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    free = start + np.arange(frames)[:, None, None] * velocity
    return np.asarray(room - np.abs(free % (2 * room) - room))


def _tracks(centres: Array, corners: Array, sides: Array | float) -> Tracks:
    boxes = np.concatenate([corners, np.broadcast_to(sides, corners.shape)], axis=2)
    return Tracks(centres, boxes, np.ones(centres.shape[:2]))
