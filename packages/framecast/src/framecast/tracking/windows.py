"""Following an object through windows that are cropped round its last box.

A window is `search` times as wide and as high as that box, so the object starts as the same square
in the middle of each, whatever its size and shape. A box is x, y, w, h, and NaN where absent.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import PIL.Image

from framecast.codecs import SIDE, Array, Floats, Frames, as_rgb
from framecast.codecs.boxes import in_frame, with_boxes
from framecast.codecs.video import Segment

VIEWS = 3  # the windows of the first frame, of the last one and of this one
_SMALLEST, _FAINTEST = 2.0, 0.1  # a box's side in the video's pixels, and a mask's peak
# The share of a change in size that a box takes. Errors there compound, and true changes are slow.
_RESIZING = 0.25
Locate = Callable[[Frames], Array]  # from (N, VIEWS, 3, SIDE, SIDE) to (N, 4) in the windows


def around(box: Array, factor: float) -> Array:
    return np.hstack([box[:2] - (factor - 1) / 2 * box[2:], factor * box[2:]])


def within(window: Array, box: Array, side: int = SIDE) -> Array:
    """The box in the window's own pixels."""
    return np.hstack([(box[:2] - window[:2]) * side / window[2:], box[2:] * side / window[2:]])


def from_window(window: Array, box: Array) -> Array:
    scaled = box * np.tile(window[2:] / SIDE, 2)
    return np.hstack([window[:2] + scaled[:2], scaled[2:]])


def crop(frame: Array, window: Array, side: int = SIDE) -> Array:
    """(3, side, side) from (1 or 3, H, W). It is black beyond the frame."""
    size = np.array(frame.shape[:0:-1])
    low, high = window[:2].clip(0, size), (window[:2] + window[2:]).clip(0, size)
    # Whole pixels of the result, so that the cost is the frame's at most, however large the box.
    first = np.ceil((low - window[:2]) * side / window[2:] - 1e-6).astype(int)
    last = np.floor((high - window[:2]) * side / window[2:] + 1e-6).astype(int)
    found = np.zeros((3, side, side), np.uint8)
    if (last > first).all():
        low, high = ((window[:2] + x * window[2:] / side).clip(0, size) for x in (first, last))
        reach = 1 + window[2:] / side  # of the filter
        (left, top), (right, bottom) = np.clip([low - reach, high + reach], 0, size).astype(int)
        part = np.broadcast_to(frame[:, top:bottom, left:right], (3, bottom - top, right - left))
        picture = PIL.Image.fromarray(np.ascontiguousarray(part.transpose(1, 2, 0)))
        area = low[0] - left, low[1] - top, high[0] - left, high[1] - top
        picture = picture.resize(tuple(last - first), PIL.Image.Resampling.BILINEAR, area)
        found[:, first[1] : last[1], first[0] : last[0]] = np.asarray(picture).transpose(2, 0, 1)
    return found


def draw_mask(box: Array) -> Frames:
    """One frame, white within the box. Its grey edges place the box to a fraction of a pixel."""
    starts, pixels = np.nan_to_num(box[:2, None]), np.arange(SIDE)
    stops = starts + np.nan_to_num(box[2:, None])
    columns, rows = (np.minimum(stops, pixels + 1) - np.maximum(starts, pixels)).clip(0)
    return as_rgb((255 * np.outer(rows, columns)).round().astype(np.uint8)[None])


def read_mask(frame: Floats) -> Array:
    """The box of the brightest patch in (3, SIDE, SIDE), out to where it is half as bright."""
    grey = frame.mean(axis=0)
    if grey.max() < _FAINTEST:
        return np.full(4, np.nan)
    weights = grey**2  # so that a second, fainter patch does not widen the first
    left, right = _half_maximum(weights.sum(axis=1) @ grey)
    top, bottom = _half_maximum(grey @ weights.sum(axis=0))
    return np.array([left, top, right - left, bottom - top])


def _half_maximum(profile: Array) -> tuple[float, float]:
    levels = np.pad(profile / profile.max(), 1)
    below, peak = np.flatnonzero(levels < 0.5), levels.argmax()
    first, last = below[below < peak][-1], below[below > peak][0]
    start = np.interp(0.5, levels[first : first + 2], [first, first + 1])
    stop = np.interp(0.5, levels[last : last - 2 : -1], [last, last - 1])
    return float(start) - 0.5, float(stop) - 0.5


def true_masks_read(video: Segment, most: int, search: float) -> Array:
    """The boxes of a tracker that draws every mask perfectly."""
    boxes = video.boxes[video.start : min(video.start + most, video.length)].copy()
    latest = boxes[0]
    for box in boxes[1:]:
        window = around(latest, search)
        box[:] = from_window(window, read_mask(draw_mask(within(window, box))[0] / np.float32(255)))
        latest = box if np.isfinite(box[0]) else latest
    return boxes


def follow(
    videos: Sequence[Segment], most: int, search: float, locate: Locate
) -> Iterator[tuple[Array, Frames]]:
    """For each frame from the segments' starts: (N, 4) in the videos' pixels, and in the windows.

    Only the first box is read. Where the object is lost, the window waits. A video that ends
    before the others repeats its last frame.
    """
    count = min(most, max(video.length - video.start for video in videos))
    times = (np.minimum(x.start + np.arange(count), x.length - 1).tolist() for x in videos)
    streams = zip(*map(Segment.read_whole, videos, times), strict=True)
    sizes = np.array([video.size[::-1] for video in videos])
    latest = np.array([video.boxes[video.start] for video in videos])

    def cropped(frames: Sequence[Array]) -> Frames:
        return np.array([crop(frames[n], around(box, search)) for n, box in enumerate(latest)])

    first = before = cropped(next(streams))
    yield latest.copy(), first
    for frames in streams:
        now, windows = cropped(frames), [around(box, search) for box in latest]
        found = locate(np.stack([first, before, now], axis=1))
        drawn = np.array(list(map(from_window, windows, found)))
        sides = latest[:, 2:] * (drawn[:, 2:] / latest[:, 2:]) ** _RESIZING
        sides = sides.clip(_SMALLEST, 2 * sizes)
        centres = (drawn[:, :2] + drawn[:, 2:] / 2).clip(0, sizes)
        boxes, shows = np.hstack([centres - sides / 2, sides]), np.isfinite(drawn[:, 0])
        latest[shows] = boxes[shows]
        before = np.where(shows[:, None, None, None], cropped(frames), before)
        outlines = in_frame(np.array(list(map(within, windows, boxes))), (SIDE, SIDE))
        yield boxes, with_boxes(now, outlines)


def first_views(video: Segment, search: float) -> Frames:
    """What `follow` gives its `locate` first."""
    window = around(video.boxes[video.start], search)
    frames = video.read_whole([video.start, min(video.start + 1, video.length - 1)])
    return np.array([crop(frame, window) for frame in frames])[[0, 0, 1]]


def match_templates(search: float, views: Frames) -> Array:
    """Where the first frame's patch has its highest normalised cross-correlation."""
    from scipy.signal import fftconvolve

    size = SIDE / search
    margin = round((SIDE - size) / 2)
    templates, windows = views[:, 0, :, margin:-margin, margin:-margin] / 255, views[:, -1] / 255
    templates -= templates.mean(axis=(2, 3), keepdims=True)
    ones = np.ones_like(templates)
    products, sums, squares = (
        fftconvolve(x, kernel[..., ::-1, ::-1], "valid", axes=(2, 3))
        for x, kernel in ((windows, templates), (windows, ones), (windows**2, ones))
    )
    spreads = (squares - sums**2 / ones[0, 0].size).sum(axis=1)
    scores = products.sum(axis=1) / np.sqrt(spreads.clip(1e-4))
    scores[:, margin, margin] += 1e-6  # a blank patch stays where it is
    rows, columns = np.divmod(scores.reshape(len(views), -1).argmax(axis=1), scores.shape[2])
    corners = np.stack([columns, rows], axis=1) - margin + (SIDE - size) / 2
    return np.hstack([corners, np.full_like(corners, size)])
