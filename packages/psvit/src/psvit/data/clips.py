"""A clip, wherever it is stored. Frames are (T, C, H, W): uint8 pixels, or floats."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from psvit._common.errors import InputError, first_line
from psvit.data.tracks import Array, Tracks

UNSPLIT = "all"
_SPLIT_WORD = re.compile(r"(train|val|test|ood)(?:ing|id|idation)?")
# Examples from this number on only time a step, so a stream need not spend its own on them.
FIRST_REHEARSED = 2**39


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

    def clips(self) -> list[Clip]:
        return [clip for clips in self.splits.values() for clip in clips]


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
        raise InputError(
            f"{place} is corrupt or cannot be read ({cause}). Replace it or take it out."
        ) from error
