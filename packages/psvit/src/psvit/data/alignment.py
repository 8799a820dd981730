"""A data set's grid, compared with the one that a model learnt, and put in the same order.

An extent is the first coordinate, the last and their number: of the rows, and then of the columns.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from psvit._common.errors import InputError, note
from psvit.config import PSViTConfig
from psvit.data.clips import Array, Clip, Data

Order = tuple[Array, Array]  # which of the rows, and of the columns, comes at each place
_NEAR = 0.25  # of a cell


def extent_of(clip: Clip) -> tuple[float, ...]:
    """Empty for a clip without coordinates."""
    if not (clip.origin and all(len(side) > 1 for side in clip.origin.coordinates)):
        return ()
    rows, columns = (side.astype(float) for side in clip.origin.coordinates)
    columns = np.unwrap(columns, period=360) if clip.origin.layout.has_longitudes else columns
    return tuple(float(x) for side in (rows, columns) for x in (side[0], side[-1], len(side)))


def is_regional(clip: Clip) -> bool:
    layout = clip.origin and clip.origin.layout
    return bool(extent_of(clip) and layout.has_longitudes and layout.periodic == "none")


def aligned(data: Data, extent: Sequence[float]) -> Data:
    """With each side in the direction of `extent`, and the globe cut at the same longitude."""
    splits = {name: [_aligned(c, extent) for c in clips] for name, clips in data.splits.items()}
    return replace(data, splits=splits)


def fits(clip: Clip, extent: Sequence[float]) -> bool:
    """Whether it has that grid, in any order. Without coordinates it is taken to."""
    if not (extent and (found := extent_of(_aligned(clip, extent)))):
        return True
    ours, theirs = np.reshape(extent, (2, 3)), np.reshape(found, (2, 3))
    apart = theirs[:, :2] - ours[:, :2]
    if clip.origin.layout.has_longitudes:
        apart[1] = _wrapped(apart[1])
    cells = np.abs(ours[:, 1] - ours[:, 0]) / (ours[:, 2] - 1)
    return bool((theirs[:, 2] == ours[:, 2]).all() and (_NEAR * cells >= np.abs(apart).T).all())


def check_grids(clips: Sequence[Clip], config: PSViTConfig) -> None:
    if not (others := [clip for clip in clips if not fits(clip, config.extent)]):
        return
    first, last, count = config.extent[3:]
    is_global = np.isclose(abs(last - first) * count / (count - 1), 360, rtol=0.01)
    learnt = f"the model's has {_described(config.extent)}"
    if is_global and "x" in config.periodic and (box := next(filter(is_regional, others), None)):
        raise InputError(
            f"The grid of {box.name} has {_described(extent_of(box))}, and {learnt}. The model "
            "would join its east to its west. Give it the whole globe and cut the region from its "
            "prediction, fine-tune it with --init, or train with --periodic none."
        )
    more = f" (as do {len(others) - 1:,} more clips)" * (len(others) > 1)
    note(
        f"{others[0].name} lies on another grid{more}: it has {_described(extent_of(others[0]))}, "
        f"and {learnt}. A model learns the places and the size of its cells, so regrid the data "
        "unless those do not matter."
    )


def reordered(values: Array, order: Order) -> Array:
    return values[..., order[0][:, None], order[1]]


def _described(extent: Sequence[float]) -> str:
    return "{2:g} rows from {0:g} to {1:g} and {5:g} columns from {3:g} to {4:g}".format(*extent)


def _wrapped(degrees: Array) -> Array:
    return np.asarray((degrees + 180) % 360 - 180)


def _aligned(clip: Clip, extent: Sequence[float]) -> Clip:
    if not (extent and (found := extent_of(clip))):
        return clip
    origin, places = clip.origin, [np.arange(side) for side in clip.shape[1:]]
    rows, columns = (
        side[:: 1 if (extent[at] < extent[at + 1]) == (found[at] < found[at + 1]) else -1]
        for side, at in zip(places, (0, 3), strict=True)
    )
    if origin.layout.periodic == "x":
        apart = _wrapped(origin.coordinates[1][columns].astype(float) - extent[3])
        columns = np.roll(columns, -int(np.abs(apart).argmin()))
    if all(map(np.array_equal, order := (rows, columns), places)):
        return clip
    coordinates = tuple(side[at] for side, at in zip(origin.coordinates, order, strict=True))
    return replace(
        clip,
        blocks=functools.partial(_blocks, clip.blocks, order),
        constants=clip.constants and functools.partial(_constants, clip.constants, order),
        origin=replace(origin, coordinates=coordinates, back=tuple(map(np.argsort, order))),
    )


def _blocks(
    blocks: Callable[[int, int], Iterable[Array]], order: Order, start: int, stop: int
) -> Iterator[Array]:
    return (reordered(block, order) for block in blocks(start, stop))


def _constants(constants: Callable[[], Array], order: Order) -> Array:
    return reordered(constants(), order)
