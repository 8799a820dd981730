"""A box as a pure red outline: drawing one on a frame, and finding one in a model's frame."""

import numpy as np

from framecast.codecs.base import SIDE, Array, Floats, Frames

_RED = np.array([255, 0, 0], np.uint8)[:, None]
# Green is kept to this share of red or more, so that nothing in a video has the box's colour.
_PURITY = 4
# Of the reddest pixel: a side counts where it is redder. And the least that is a box at all.
_SIDE_SHARE, _FAINTEST = 0.3, 0.03


def dull_reds(frames: Frames) -> None:
    np.maximum(frames[:, 1], frames[:, 0] // _PURITY + (frames[:, 0] > 0), out=frames[:, 1])


def find_each(frames: Floats) -> Array:
    """(T, 4), with NaN where a frame has no box."""
    return np.array([_found(frame) for frame in frames])


def redrawn(frames: Floats) -> Floats:
    """With the box that each frame leans to in place of its faint reds."""
    frames, boxes = frames.copy(), find_each(frames)
    for frame in frames:
        frame[0] -= _redness(frame)
    draw_each(frames, boxes, _RED / 255)
    return frames


def draw_each(frames: Array, boxes: Array, colour: Array = _RED) -> None:
    """A box on each frame, for as long as there are boxes."""
    first = np.minimum(boxes[:, :2].round(), SIDE - 1)
    last = np.maximum((boxes[:, :2] + boxes[:, 2:]).round() - 1, first)
    present = np.flatnonzero(np.isfinite(boxes).all(axis=1))
    corners = np.hstack([first, last])[present].astype(int).tolist()
    for index, (left, top, right, bottom) in zip(present, corners, strict=True):
        frame = frames[index]
        frame[:, top, left : right + 1] = frame[:, bottom, left : right + 1] = colour
        frame[:, top : bottom + 1, left] = frame[:, top : bottom + 1, right] = colour


def _redness(frame: Floats) -> Array:
    return np.asarray(np.maximum(frame[0] - _PURITY * frame[1], 0))


def _found(frame: Floats) -> Array:
    """The rectangle whose outline gathers the most red, which an unsure model spreads thin."""
    red = _redness(frame)
    if red.max() < _FAINTEST:
        return np.full(4, np.nan)
    worth = red / red.max() - _SIDE_SHARE
    rows, columns = (np.flatnonzero((worth > 0).any(axis=axis)) for axis in (1, 0))
    worth = worth[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    tops, bottoms = np.triu_indices(len(worth))
    above = np.vstack([np.zeros_like(worth[:1]), worth.cumsum(axis=0)])
    # For each pair of rows: what a column adds as an upright side, and as part of the flat ones.
    upright = above[bottoms + 1] - above[tops]
    flat = worth[tops] + worth[bottoms] * (bottoms > tops)[:, None]
    along = flat.cumsum(axis=1)
    opening, closing = upright - along, upright + along - flat
    best_opening = np.maximum.accumulate(opening, axis=1)
    wide = np.hstack([np.full((len(tops), 1), -np.inf), best_opening[:, :-1] + closing[:, 1:]])
    pair, right = np.unravel_index(np.maximum(wide, upright).argmax(), wide.shape)
    left = opening[pair, :right].argmax() if wide[pair, right] > upright[pair, right] else right
    top, bottom = tops[pair], bottoms[pair]
    return np.array([columns[0] + left, rows[0] + top, right - left + 1, bottom - top + 1], float)
