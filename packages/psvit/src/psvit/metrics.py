"""Scores of predicted frames: image similarity, FVD, and the divergence of tracked objects."""

from dataclasses import dataclass

import numpy as np
import scipy  # loads its parts on first use, which the image scores never make
import torch
from torch import Tensor

from psvit.data.clips import Array, Tracks

_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # of MS-SSIM
_DIVERGENCE_SIDE = 128  # divergence is in pixels of a frame this wide
# As shares of the objects' contrast with the background: what is an object, and what is nothing.
_BRIGHT, _FAINT = 0.5, 0.15
_LEAST_MASS = 0.25  # an object that keeps less of its mass than this is lost


def psnr(x: Tensor, y: Tensor) -> Tensor:
    """Return the peak signal-to-noise ratio of each frame, in dB, capped at 100.

    Args:
        x: Frames, (..., C, H, W) from 0 to 1.
        y: The frames to compare them with.
    """
    return (-10 * mean_over_frame((x - y) ** 2).log10()).clamp(max=100)


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """Return the SSIM of each frame, with a Gaussian window of up to 11 pixels and sigma 1.5.

    Args:
        x: Frames, (..., C, H, W) from 0 to 1.
        y: The frames to compare them with.
    """
    return _ssim_terms(x, y, _gaussian(min(x.shape[-2:])))[0].mean(dim=-1)


def masked_ssim(x: Tensor, y: Tensor, known: Tensor) -> Tensor:
    """Of each channel. A window holds its known cells alone, and counts by their share of it."""
    return _ssim_terms(x, y, _gaussian(min(x.shape[-2:])), known=known)[0]


def openstl_ssim(x: Tensor, y: Tensor) -> Tensor:
    """As OpenSTL calls scikit-image: a uniform window of 7, a range of 2, and sample variances."""
    return _ssim_terms(x, y, torch.full((7,), 1 / 7), span=2, correction=49 / 48)[0].mean(dim=-1)


def ms_ssim(x: Tensor, y: Tensor) -> Tensor:
    """Five scales with the widest window that fits the last, or fewer where even 3 does not."""
    side = min(x.shape[-2:])
    scales = max(1, min(5, (side // 3).bit_length()))
    window, weights = _gaussian(side >> scales - 1), _SCALE_WEIGHTS[:scales]
    score = torch.ones((), device=x.device)
    for scale, weight in enumerate(weights):
        whole, structure = _ssim_terms(x, y, window)
        term = whole if scale == scales - 1 else structure
        # A power of zero has no gradient. This clamp changes the value, and lets the gradient by.
        term = term + (term.clamp(min=1e-4) - term).detach()
        score = score * term ** (weight * sum(_SCALE_WEIGHTS) / sum(weights))
        halved = (torch.nn.functional.avg_pool2d(frames.flatten(0, -3), 2) for frames in (x, y))
        x, y = (frames.unflatten(0, x.shape[:-2]) for frames in halved)
    return score.mean(dim=-1)


def _ssim_terms(
    x: Tensor,
    y: Tensor,
    window: Tensor,
    span: float = 1,
    correction: float = 1,
    known: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The means of the whole index and of its contrast-structure part, for each channel."""
    with torch.autocast(x.device.type, enabled=False):
        x, y = x.float(), y.float()
        rows, columns = (_sliding(window, side).to(x.device) for side in x.shape[-2:])
        moments, shares = torch.stack([x, y, x * x + y * y, x * y]), None
        if known is None:
            mx, my, squares, product = rows @ moments @ columns.T
        else:
            shares = rows @ known.float() @ columns.T
            sums = rows @ moments.where(known, 0) @ columns.T
            mx, my, squares, product = sums / shares.clamp(min=1e-30)
        c1, c2 = (0.01 * span) ** 2, (0.03 * span) ** 2
        powers, cross = mx * mx + my * my, mx * my
        covariance = 2 * correction * (product - cross) + c2
        structure = covariance / (correction * (squares - powers) + c2)
        whole = (2 * cross + c1) / (powers + c1) * structure
        if shares is not None:
            weights = shares / shares.mean(dim=(-2, -1), keepdim=True)
            whole, structure = whole * weights, structure * weights
        return whole.mean(dim=(-2, -1)), structure.mean(dim=(-2, -1))


def _gaussian(side: int) -> Tensor:
    size = min(11, side - 1 + side % 2)
    bell = torch.exp(-((torch.arange(size) - size // 2) ** 2) / (2 * 1.5**2))
    return bell / bell.sum()


def _sliding(window: Tensor, side: int) -> Tensor:
    """Each placing of the window along a side, as a matrix: far faster than a convolution."""
    offsets = torch.arange(side) - torch.arange(side - len(window) + 1)[:, None]
    inside = (offsets >= 0) & (offsets < len(window))
    return window[offsets.clamp(0, len(window) - 1)] * inside


def mean_over_frame(values: Tensor) -> Tensor:
    return values.float().mean(dim=(-3, -2, -1))


def range_of(clip: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's least known value in (T, C, H, W), and how far the greatest is above it."""
    low = clip.nan_to_num(torch.inf).amin(dim=(0, 2, 3), keepdim=True)
    high = clip.nan_to_num(-torch.inf).amax(dim=(0, 2, 3), keepdim=True)
    return low, (high - low).where(high > low, 1)


def field_mse(predicted: Tensor, truth: Tensor) -> Tensor:
    """Of each channel, over the cells where `truth` is known. NaN where there are none."""
    errors = (predicted - truth).square().nan_to_num(torch.inf, torch.inf)
    return errors.where(~truth.isnan(), torch.nan).nanmean(dim=(-2, -1))


def field_vrmse(predicted: Tensor, truth: Tensor, size: Tensor | float = 1) -> Tensor:
    """The Well's score, for each channel: its error over its spread within the frame.

    The Well adds 1e-7 to the variance, which would hide every error in a field of small numbers.
    So that shrinks with `size`, the channel's mean square, below 1.
    """
    squares = (truth - truth.nanmean(dim=(-2, -1), keepdim=True)).square().nansum(dim=(-2, -1))
    variance = squares / ((~truth.isnan()).sum(dim=(-2, -1)) - 1).clamp(min=1)
    floor = 1e-7 * torch.as_tensor(size).clamp(max=1)
    return (field_mse(predicted, truth) / (variance + floor.where(floor > 0, 1e-7))).sqrt()


@torch.no_grad()
def i3d_features(network: torch.nn.Module, clip: Tensor) -> Array:
    """`network` is the usual TorchScript I3D, which takes (B, 3, T, 224, 224) from -1 to 1."""
    large = torch.nn.functional.interpolate(clip, (224, 224), mode="bilinear")
    video = (2 * large - 1).expand(-1, 3, -1, -1).transpose(0, 1)[None].contiguous()
    found = network(video, rescale=False, resize=False, return_features=True)
    return np.asarray(found[0].cpu().double())


def frechet_distance(a: Array, b: Array) -> float:
    """Between Gaussians fitted to the rows. Singular values need no root of a singular matrix."""
    x, y = ((rows - rows.mean(axis=0)) / np.sqrt(len(rows) - 1) for rows in (a, b))
    x, y = (np.asarray(np.linalg.qr(rows, mode="r")) for rows in (x, y))
    shared = np.linalg.norm(x @ y.T, "nuc")
    shift = np.square(a.mean(axis=0) - b.mean(axis=0)).sum()
    return float(max(0, shift + np.square(x).sum() + np.square(y).sum() - 2 * shared))


@dataclass(frozen=True)
class Divergence:
    """How far one rollout's objects are from their true places, at each step."""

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
        self.objects = int(self._scored.any(axis=0).sum())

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
        scale = _DIVERGENCE_SIDE / self._size[0]
        for step, centroids in enumerate(found):
            truth = self._tracks.positions[self._context + step, self._scored[step]]
            costs = scale * np.linalg.norm(truth[:, None] - centroids, axis=2)
            matched = costs[scipy.optimize.linear_sum_assignment(costs)]
            lost[step] = len(truth) - len(matched)
            if len(truth):
                distances[step] = (matched.sum() + _DIVERGENCE_SIDE / 2 * lost[step]) / len(truth)
                counted[step] = 1
        running = distances.cumsum() / np.maximum(counted.cumsum(), 1)
        return Divergence(running, np.maximum.accumulate(lost), self.objects)


class Tracker:
    """Finds one clip's objects in any frame, without being told where they should be.

    The true frames supply only the background, and the objects' number, contrast and mass.
    """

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
        blobs, count = scipy.ndimage.label(strength > _BRIGHT * contrast, np.ones((3, 3), bool))
        spare = np.bincount(blobs.ravel(), strength.ravel(), count + 1)
        spare[0], members = -1, np.zeros(count + 1, int)
        for mass in masses:  # objects that touch share a blob
            if spare[blob := spare.argmax()] >= _LEAST_MASS * mass:
                spare[blob] -= mass
                members[blob] += 1
        # A blob's soft edge holds its sub-pixel position.
        edged = np.where(blobs, blobs, scipy.ndimage.maximum_filter(blobs, 3))
        weights = np.maximum(strength - _FAINT * contrast, 0)
        found = [np.empty((0, 2))]
        for blob in np.flatnonzero(members):
            mine = edged == blob
            points = np.stack([self._x[mine], self._y[mine]], axis=1)
            found.append(_k_means(points, weights[mine], members[blob]))
        return np.concatenate(found)

    def _foreground(self, frame: Array) -> Array:
        return np.asarray(np.nan_to_num(np.abs(frame - self._background).max(axis=0)))

    def _within(self, boxes: Array, margin: float) -> Array:
        x, y, w, h = boxes.T[..., None, None]
        columns = np.abs(self._x[:1] - x - w / 2) <= w / 2 + margin
        return np.asarray((columns & (np.abs(self._y[:, :1] - y - h / 2) <= h / 2 + margin)).any(0))


def _k_means(points: Array, weights: Array, count: int) -> Array:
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
