"""A tracker's training clips: from the labelled boxes, and made up from the same videos' pixels.

A few videos show a few objects, which a model would learn by heart. So most clips move a real
patch over a real background, and it must learn to follow whatever it was shown first.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from framecast._common.progress import with_progress
from framecast.codecs import SIDE, Array, Frames
from framecast.codecs.video import Segment
from framecast.frame_cache import FrameCache
from framecast.tracking.windows import VIEWS, around, crop, within

# What is kept of a frame is a wider window at the same scale, from which any nearby one is cut.
_KEPT = 96
_MADE_UP, _BACKGROUNDS = 0.75, 4  # the share of such clips, and the crops of each segment for them
_MOST_SOURCES = 2000  # segments, few enough that the cache holds them
_SPRITE, _CORNERS = 32, 10
_BILINEAR = Image.Resampling.BILINEAR


class Pairs:
    """Gives three windows, and the object's box in the last."""

    def __init__(self, videos: Sequence[Segment], codec: Any) -> None:
        self._videos, self._search, self._augment = videos, codec.search, codec.augment
        self._boxes = [x.boxes[x.start : min(x.start + codec.frames, x.length)] for x in videos]
        self._cache, self._offsets = FrameCache((3, _KEPT, _KEPT)), dict[int, int]()
        self._order = np.random.default_rng(0).permutation(len(videos)).tolist()
        for index in with_progress("Cropping", self._order):
            if self._cache.is_full:
                break
            every = range(len(self._boxes[index]) + _BACKGROUNDS)
            self._offsets[index] = self._cache.put(self._cropped(index, every))
        self.is_slow = self._cache.is_full

    def __call__(self, index: int, rng: np.random.Generator) -> tuple[Frames, Array]:
        is_made_up = self._augment and rng.random() < _MADE_UP
        pictures, box = self._made_up(rng) if is_made_up else self._labelled(index, rng)
        views = np.array([np.asarray(x) for x in pictures]).transpose(0, 3, 1, 2)
        return views, box

    def _labelled(self, index: int, rng: np.random.Generator) -> tuple[list[Image.Image], Array]:
        boxes = self._boxes[index]
        shown = np.flatnonzero(np.isfinite(boxes[:, 0]))
        now = int(rng.integers(min(1, len(boxes) - 1), len(boxes)))
        before = int(shown[shown < max(now, 1)][-1])
        times = [int(rng.choice(shown)), before, now]
        # The tracker's own last box is a little off, and it must learn to correct that.
        latest = _moved(boxes[before], rng, 0.05, 0.05) if self._augment else boxes[before]
        windows = [around(box, self._search) for box in (boxes[times[0]], latest, latest)]
        pictures = [
            _cut(self._picture(index, time), within(self._area(index, time), window, _KEPT))
            for time, window in zip(times, windows, strict=True)
        ]
        return pictures, within(windows[-1], boxes[now])

    def _made_up(self, rng: np.random.Generator) -> tuple[list[Image.Image], Array]:
        size = SIDE / self._search
        first = around(np.array([0.0, 0, SIDE, SIDE]), 1 / self._search)
        before = _moved(first, rng, 0.06, 0.07)
        boxes = [first, before, _moved(before, rng, rng.choice([0.05, 0.1, 0.2]), 0.025)]
        ground, place = self._any_picture(rng), _any_place(rng)
        if rng.random() < 0.15:  # a part of the scene, which the camera moves
            part = around(place, 1 / self._search)
            cuts = [_outer(part, box) for box in boxes]
            return _filmed([_cut(ground, cut) for cut in cuts], rng), boxes[-1]
        panned = _moved(place, rng, 0.03, 0.005) if rng.random() < 0.5 else place
        earlier = self._any_picture(rng) if rng.random() < 0.4 else ground
        pictures = [_cut(earlier, _moved(place, rng, 0.1, 0.05))]
        pictures += [_cut(ground, place), _cut(ground, panned)]
        layers = [boxes]
        for _ in range(rng.integers(3)):  # others pass behind it, or over its edge
            other = np.hstack(
                [rng.uniform(-size / 2, SIDE - size / 2, 2), size * rng.uniform(0.4, 1.5, 2)]
            )
            path = [_moved(other, rng, 0.7, 0.1), other, _moved(other, rng, 0.1, 0.02)]
            layers.insert(len(layers) if rng.random() < 0.25 else 0, path)
        is_gone = rng.random() < 0.02
        for path in layers:
            count = VIEWS - (is_gone and path is boxes)
            _paste(pictures[:count], self._any_picture(rng), path, rng)
        return _filmed(pictures, rng), np.full(4, np.nan) if is_gone else boxes[-1]

    def _any_picture(self, rng: np.random.Generator) -> Image.Image:
        index = self._order[rng.integers(min(len(self._order), _MOST_SOURCES))]
        count = len(self._boxes[index])
        is_background = rng.random() < 0.6
        slot = count + rng.integers(_BACKGROUNDS) if is_background else rng.integers(count)
        picture = self._picture(index, int(slot))
        if turn := int(rng.integers(8)):
            picture = picture.transpose(Image.Transpose(turn - 1))
        gain, tint = rng.uniform(0.4, 1.4), rng.normal(0, 0.12, (3, 3))
        matrix = np.hstack(
            [gain * (np.eye(3) + tint), rng.normal(110 * (1 - gain), 25, (1, 1)).repeat(3, 0)]
        )
        return picture.convert("RGB", tuple(matrix.flat))

    def _picture(self, index: int, slot: int) -> Image.Image:
        kept = self._cache.get(self._offsets.get(index, -1), 1, skip=slot)
        frame = (self._cropped(index, [slot]) if kept is None else kept)[0]
        return Image.merge("RGB", [Image.fromarray(plane) for plane in frame])

    def _cropped(self, index: int, slots: Sequence[int]) -> Frames:
        """A slot for each frame, and then some for crops from anywhere in the last."""
        video, last = self._videos[index], len(self._boxes[index]) - 1
        frames = video.read_whole([video.start + min(slot, last) for slot in slots])
        areas = (self._area(index, slot) for slot in slots)
        return np.array([crop(x, area, _KEPT) for x, area in zip(frames, areas, strict=True)])

    def _area(self, index: int, slot: int) -> Array:
        boxes, size = self._boxes[index], np.array(self._videos[index].size[::-1])
        if slot < len(boxes):
            shown = boxes[: slot + 1][np.isfinite(boxes[: slot + 1, 0])]
            return around(shown[-1], self._search * _KEPT / SIDE)
        rng = np.random.default_rng([index, slot])
        sides = size.min() * rng.uniform(0.15, 0.8) * rng.uniform(0.6, 1.2, 2)
        return np.hstack([(size - sides) * rng.random(2), sides])


def _any_place(rng: np.random.Generator) -> Array:
    side = SIDE * rng.uniform(0.6, 1)
    return np.hstack([(_KEPT - side) * rng.uniform(0.25, 0.75, 2), side, side])


def _moved(box: Array, rng: np.random.Generator, shift: float, zoom: float) -> Array:
    """By shares of its own size. Most moves are small and a few are large, as in real video."""
    centre = box[:2] + box[2:] * (0.5 + rng.laplace(0, shift, 2).clip(-0.7, 0.7))
    sides = box[2:] * np.exp(rng.normal(0, 0.7 * zoom, 2) + rng.normal(0, 0.7 * zoom))
    return np.hstack([centre - sides / 2, sides])


def _outer(part: Array, box: Array) -> Array:
    """The area to cut from a picture, so that its `part` lands on `box`."""
    scale = part[2:] / box[2:]
    return np.hstack([part[:2] - box[:2] * scale, SIDE * scale])


def _cut(picture: Image.Image, area: Array, side: int = SIDE) -> Image.Image:
    extent = (*area[:2], *(area[:2] + area[2:]))
    return picture.transform((side, side), Image.Transform.EXTENT, extent, _BILINEAR)


def _paste(
    pictures: Sequence[Image.Image],
    skin: Image.Image,
    path: Sequence[Array],
    rng: np.random.Generator,
) -> None:
    """One object in each view. Its shape and skin change much after the first, and then little."""
    angles = (np.arange(_CORNERS) + rng.random(_CORNERS)) * 2 * np.pi / _CORNERS
    rays = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    rays /= np.abs(rays).max(axis=1, keepdims=True) ** rng.random()  # from round to square
    outline = rays * (1 - rng.uniform(0, 0.7) * rng.random((_CORNERS, 1)))
    side, fill, softness = rng.uniform(14, 44), rng.uniform(0.85, 1.05, 2), rng.random()
    quad = (_KEPT + side * np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])) / 2
    for picture, box, change in zip(pictures, path, (0, 0.16, 0.04), strict=False):
        outline = outline + rng.normal(0, change * softness, outline.shape)
        quad = quad + rng.normal(0, 0.6 * side * change * softness, quad.shape)
        sprite = skin.transform((_SPRITE,) * 2, Image.Transform.QUAD, tuple(quad.flat), _BILINEAR)
        corners = (outline - outline.min(axis=0)) / np.ptp(outline, axis=0) * (_SPRITE - 1)
        alpha = Image.new("L", sprite.size)
        ImageDraw.Draw(alpha).polygon(corners.flatten().tolist(), 255)
        sprite.putalpha(alpha)
        sides = box[2:] * fill
        place = np.hstack([box[:2] + (box[2:] - sides) / 2, sides])
        placed = _cut(sprite, _outer(np.array([0, 0, _SPRITE, _SPRITE]), place))
        picture.paste(placed, mask=placed)


def _filmed(pictures: Sequence[Image.Image], rng: np.random.Generator) -> list[Image.Image]:
    """With the blur of a small object's few pixels, and changing light."""
    coarse = tuple(rng.integers(20, 90, 2).clip(max=SIDE).tolist())
    gains = np.exp(rng.normal(0, (0.2, 0.02, 0.02)))
    return [
        picture.resize(coarse, _BILINEAR)
        .resize((SIDE, SIDE), _BILINEAR)
        .convert("RGB", tuple((gain * np.eye(3, 4)).flat))
        for picture, gain in zip(pictures, gains, strict=True)
    ]
