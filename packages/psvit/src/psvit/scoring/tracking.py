"""Finding objects in frames, without being told where they should be.

The truth supplies only the background, and the objects' number, contrast and mass.
"""

import numpy as np
from scipy import ndimage

from psvit.data.tracks import Array, Tracks

# As shares of the objects' contrast with the background: what is an object, and what is nothing.
_BRIGHT, _FAINT = 0.5, 0.15
# An object that keeps less of its mass than this is lost.
_LEAST_MASS = 0.25
_NEIGHBOURS = np.ones((3, 3), bool)


class Tracker:
    """For one clip, from its true frames, (T, C, H, W)."""

    def __init__(self, frames: Array, tracks: Tracks) -> None:
        height, width = frames.shape[2:]
        self._x, self._y = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
        self._frames, self._tracks, self._shown = frames, tracks, tracks.shown
        covered = np.array([self._within(boxes, margin=1) for boxes in tracks.boxes])
        uncovered = np.sort(np.where(covered[:, None], np.inf, frames), axis=0)
        counts = (~covered).sum(axis=0)
        middle = np.take_along_axis(uncovered, (counts // 2)[None, None], axis=0)[0]
        usual = np.median(middle[:, counts > 0], axis=1) if counts.any() else np.zeros(len(middle))
        self._background = np.where(counts > 0, middle, usual[:, None, None])

    def find(self, frame: Array, time: int) -> Array:
        """The centroids, (n, 2), of as many of that time's objects as the frame shows."""
        boxes = self._tracks.boxes[time, self._shown[time]]
        truth = self._foreground(self._frames[time])
        inside = np.sort(truth[self._within(boxes, margin=0)])
        if not len(inside) or not (contrast := inside[3 * len(inside) // 4]):
            return np.empty((0, 2))
        shares = boxes[:, 2] * boxes[:, 3] * self._tracks.visible[time, self._shown[time]]
        masses = np.sort(shares)[::-1] / shares.sum() * truth[truth > _BRIGHT * contrast].sum()
        strength = self._foreground(frame)
        blobs, count = ndimage.label(strength > _BRIGHT * contrast, _NEIGHBOURS)
        spare = np.bincount(blobs.ravel(), strength.ravel(), count + 1)
        spare[0], members = -1, np.zeros(count + 1, int)
        for mass in masses:  # objects that touch share a blob
            if spare[blob := spare.argmax()] >= _LEAST_MASS * mass:
                spare[blob] -= mass
                members[blob] += 1
        # A blob's soft edge holds its sub-pixel position.
        edged = np.where(blobs, blobs, ndimage.maximum_filter(blobs, 3))
        weights = np.maximum(strength - _FAINT * contrast, 0)
        found = [np.empty((0, 2))]
        for blob in np.flatnonzero(members):
            mine = edged == blob
            points = np.stack([self._x[mine], self._y[mine]], axis=1)
            found.append(_centres(points, weights[mine], members[blob]))
        return np.concatenate(found)

    def _foreground(self, frame: Array) -> Array:
        return np.asarray(np.nan_to_num(np.abs(frame - self._background).max(axis=0)))

    def _within(self, boxes: Array, margin: float) -> Array:
        x, y, w, h = boxes.T[..., None, None]
        columns = np.abs(self._x[:1] - x - w / 2) <= w / 2 + margin
        return np.asarray((columns & (np.abs(self._y[:, :1] - y - h / 2) <= h / 2 + margin)).any(0))


def _centres(points: Array, weights: Array, count: int) -> Array:
    """Weighted k-means, started at points far from each other."""
    centres = (weights @ points / weights.sum())[None]
    if count == 1:
        return np.asarray(centres)
    strong = points[weights >= weights.max() / 2]
    for _ in range(count):
        nearest = np.linalg.norm(strong[:, None] - centres, axis=2).min(axis=1)
        centres = np.vstack([centres, strong[nearest.argmax()]])
    centres = centres[1:]
    for _ in range(10):
        owner = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        owned = (owner == np.arange(count)[:, None]) * weights
        totals = owned.sum(axis=1, keepdims=True)
        centres = np.where(totals > 0, owned @ points / np.maximum(totals, 1e-12), centres)
    return np.asarray(centres)
