"""BAIR robot pushing's TFRecords, read without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from psvit.data.clips import Clip, reading
from psvit.data.tracks import Array

SUFFIXES = {".tfrecords", ".tfrecord"}
_SIDE = 64
_HEADER, _FOOTER = 12, 4  # a length with its checksum; the record's checksum
_FIXED_SIZES = {1: 8, 5: 4}


def tfrecord_clips(path: Path) -> list[Clip]:
    clips: list[Clip] = []
    with reading(path, struct.error), path.open("rb") as file:
        size, length = path.stat().st_size, 0
        while header := file.read(_HEADER):
            place = file.tell(), struct.unpack("<QI", header)[0]
            if sum(place) + _FOOTER > size:
                raise ValueError(f"record {len(clips)} is cut short")
            file.seek(sum(place) + _FOOTER)
            length = length or len(_frames(path, *place))
            blocks, row = functools.partial(_blocks, path, *place), len(clips)
            clips.append(Clip(f"{path}[{row}]", (3, _SIDE, _SIDE), length, blocks, (path,), row))
    return clips


def _blocks(path: Path, offset: int, size: int, start: int, stop: int) -> list[Array]:
    return [_frames(path, offset, size)[start:stop]]


def _frames(path: Path, offset: int, size: int) -> Array:
    with reading(path, IndexError), path.open("rb") as file:
        file.seek(offset)
        features = {}
        for entry in _fields(_only(memoryview(file.read(size)), 1), 1):
            features[bytes(_only(entry, 1))] = _only(entry, 2)
        frames: list[Array] = []
        while feature := features.get(f"{len(frames)}/image_aux1/encoded".encode()):
            pixels = np.frombuffer(_only(_only(feature, 1), 1), np.uint8)
            frames.append(pixels.reshape(_SIDE, _SIDE, 3).transpose(2, 0, 1))
        if not frames:
            raise ValueError("it has no feature 0/image_aux1/encoded, as BAIR's records do")
    return np.array(frames)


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
