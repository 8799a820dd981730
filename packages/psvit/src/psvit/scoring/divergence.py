"""How far a rollout's objects stray from where physics puts them, in pixels of a 128 px frame."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from psvit.data.tracks import Array, Tracks
from psvit.scoring.tracking import Tracker

SCALE = 128
LOST_COST = SCALE / 2
HORIZON_PIXELS = 4.0


@dataclass(frozen=True)
class Divergence:
    """One clip's, at each step."""

    running: Array  # the mean distance over steps 1..t
    lost: Array  # objects that were missing at any of steps 1..t
    objects: int


class ClipScorer:
    """`frames` and `tracks` cover the `context` frames and the steps after them.

    Objects that are not in the last context frame are left out: nothing could foresee them.
    """

    def __init__(self, frames: Array, tracks: Tracks, context: int) -> None:
        self._frames, self._tracks, self._context = frames, tracks, context
        self._tracker = Tracker(frames, tracks)
        self._size = np.array(frames.shape[:1:-1], float)
        self._known = np.isfinite(tracks.positions[context - 1]).all(axis=1)
        self._scored = (tracks.shown & self._known)[context:]

    @property
    def has_objects(self) -> bool:
        return bool(self._scored.any())

    def of_frames(self, predicted: Array) -> Divergence:
        times = enumerate(predicted, start=self._context)
        return self._matched([self._tracker.find(frame, time) for time, frame in times])

    def baselines(self) -> dict[str, Divergence]:
        """The first two start from true positions, and constant velocity stops at the edges."""
        last = self._tracks.positions[self._context - 1, self._known]
        before = self._tracks.positions[max(self._context - 2, 0), self._known]
        steps, velocity = range(1, len(self._scored) + 1), np.nan_to_num(last - before)
        coasting = [np.clip(last + step * velocity, 0, self._size) for step in steps]
        return {
            "copy_last": self._matched([last for _ in steps]),
            "constant_velocity": self._matched(coasting),
            "tracker_floor": self.of_frames(self._frames[self._context :]),
            "blank": self._matched([last[:0] for _ in steps]),
        }

    def _matched(self, found: list[Array]) -> Divergence:
        distances, counted, lost = np.zeros((3, len(found)))
        scale = SCALE / self._size[0]
        for step, centroids in enumerate(found):
            truth = self._tracks.positions[self._context + step, self._scored[step]]
            costs = scale * np.linalg.norm(truth[:, None] - centroids, axis=2)
            matched = costs[linear_sum_assignment(costs)]
            lost[step] = len(truth) - len(matched)
            if len(truth):
                distances[step] = (matched.sum() + LOST_COST * lost[step]) / len(truth)
                counted[step] = 1
        running = distances.cumsum() / np.maximum(counted.cumsum(), 1)
        return Divergence(running, np.maximum.accumulate(lost), int(self._scored.any(axis=0).sum()))
