"""Digits from MNIST's idx files, which bounce off the frame's edges and pass through each other."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simdata._common.errors import InputError
from simdata._common.text import read_bytes
from simdata.clip import Array
from simdata.scene import PALETTE, Body, Scene
from simdata.shapes import Sprite, pairs
from simdata.system import NOT_NEGATIVE, Motion, Parameters, Range, System, Trial
from simdata.systems.balls import fly

_UNSIGNED_BYTES = b"\0\0\x08"
_SIDE, _DIGIT = 64, 28
# The last digit of an image's index decides its split, so that no handwriting is in two.
_ENDINGS = {"train": range(8), "val": (8,), "test": (9,), "ood": (9,)}


@dataclass(frozen=True, kw_only=True)
class MovingMnist(System):
    """Lengths are pixels of a 64x64 frame, and time is frames."""

    name = "moving-mnist"
    ranges = {
        "count": Range(2, 2, limits=(1, 8), whole=True),
        "speed": Range(3.6, 3.6, limits=NOT_NEGATIVE),
    }
    state_names = ("x", "y", "vx", "vy")
    default_size = _SIDE

    frame_interval: float = 1.0
    digits: Path | None = None
    digit_labels: Path | None = None
    whole_pixels: bool = False

    def __post_init__(self) -> None:
        if self.digits is None:
            return
        object.__setattr__(self, "digits", Path(self.digits))
        images, labels = self._images(), self.digit_labels or _labels_beside(Path(self.digits))
        if labels is not None:
            object.__setattr__(self, "digit_labels", Path(labels))
            if len(read_idx(Path(labels), 1)) != len(images):
                raise InputError(f"{labels} does not hold one label for each of {self.digits}.")

    def most_bodies(self, ranges: Mapping[str, Range]) -> int:
        return int(ranges["count"].highest)

    def simulate(self, trial: Trial) -> Motion:
        rng, count, images = trial.rng, int(trial.parameters["count"]), self._images()
        chosen = 10 * rng.integers(len(images) // 10, size=count)
        chosen += rng.choice(_ENDINGS[trial.split], size=count)
        for index in chosen:
            if not images[index].any():
                raise InputError(f"{self.digits}: image {index} is blank. Take it out.")
        radii = np.full(count, _DIGIT / _SIDE / 2)
        starts = rng.uniform(radii[0], 1 - radii[0], (count, 2))
        velocities = pairs(np.exp(2j * np.pi * rng.random(count))) * trial.parameters["speed"]
        times = np.arange(trial.frames) * self.frame_interval
        flight = fly(starts, velocities / _SIDE, radii, times, collide=False)
        extras = {"image": chosen, "colour": rng.integers(len(PALETTE), size=count)}
        return replace(flight, state=_SIDE * flight.state, extras=extras)

    def scene(self, parameters: Parameters, motion: Motion) -> Scene:
        bodies = []
        for k, index in enumerate(motion.extras["image"].tolist()):
            centre, velocity = motion.state[:, k, :2], motion.state[:, k, 2:]
            centre = np.round(centre) if self.whole_pixels else centre
            attributes = {"image": index}
            if self.digit_labels:
                attributes["digit"] = int(read_idx(self.digit_labels, 1)[index])
            colour = list(PALETTE.values())[motion.extras["colour"][k]]
            sprite = Sprite(centre, self._images()[index] / 255, _DIGIT)
            bodies.append(Body(sprite, velocity, colour, attributes))
        return Scene(bodies, _SIDE, (_SIDE / 2, _SIDE / 2), lighten=True)

    def _images(self) -> Array:
        if self.digits is None:
            raise InputError(
                "moving-mnist needs MNIST's images: pass --digits train-images-idx3-ubyte.gz, "
                "or settings={'digits': PATH} from Python."
            )
        images = read_idx(self.digits, 3)
        if len(images) < 10 or images.shape[1] != images.shape[2]:
            raise InputError(f"{self.digits} must hold 10 or more square images: {images.shape}.")
        return images


def _labels_beside(images: Path) -> Path | None:
    labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
    return labels if labels != images and labels.is_file() else None


def read_idx(path: Path, dimensions: int) -> Array:
    try:
        return _parse_idx(path, dimensions, path.stat().st_mtime_ns)
    except OSError as error:
        raise InputError(
            f"{path}: cannot read it ({error.strerror}). Give an MNIST idx file."
        ) from error


@functools.lru_cache(maxsize=4)
def _parse_idx(path: Path, dimensions: int, modified: int) -> Array:
    data = read_bytes(path)
    start = 4 + 4 * dimensions
    if data[:4] != _UNSIGNED_BYTES + bytes([dimensions]) or len(data) < start:
        kind = "images" if dimensions == 3 else "labels"
        raise InputError(
            f"{path} is not an idx file of {kind}, such as train-{kind}-idx{dimensions}-ubyte.gz."
        )
    shape = np.frombuffer(data[4:start], ">u4").tolist()
    if 0 in shape:
        raise InputError(f"{path} holds nothing. Download it again.")
    if len(data) - start != math.prod(shape):
        raise InputError(
            f"{path} should hold {math.prod(shape):,} values, but holds {len(data) - start:,}. "
            "Download it again."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def write_idx(path: Path, array: Array) -> None:
    header = _UNSIGNED_BYTES + bytes([array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(header + array.astype(np.uint8).tobytes())
