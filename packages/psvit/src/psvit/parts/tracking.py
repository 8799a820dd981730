"""Finds the objects in a foreground, and follows them, with no labels and no weights.

B clips    T frames    K objects    A foreground is from 0 to 1. Places are (y, x), in pixels.

Each clip's objects are cut from the frame that shows them most apart. From there they are followed
both ways by template matching, which holds while they touch or overlap.
"""

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional

_SOLID = 0.2  # a blob is what is stronger than this
_LEAST_SHARE = 0.08  # of the heaviest blob's mass. A lighter one is a speck, or a loose part
_SWEEPS = 2
_INERTIA = 0.7  # the most that a match loses for lying far from where it was expected


def cut_out(foreground: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Each clip's best frame, (B,), and its objects' masks, (B, K, H, W), the heaviest first."""
    masks = np.zeros((len(foreground), most, *foreground.shape[2:]), np.float32)
    in_frame, keys = np.zeros((3, 3, 3), bool), []
    in_frame[1] = True
    for clip, found in zip(foreground.cpu().numpy(), masks, strict=True):
        solid = clip > _SOLID
        blobs, count = scipy.ndimage.label(solid, in_frame)
        masses, times = np.bincount(blobs[solid], clip[solid], count + 1), np.zeros(count + 1, int)
        times[blobs[solid]] = solid.nonzero()[0]
        whole = np.flatnonzero(masses > _LEAST_SHARE * masses.max())
        counts = np.bincount(times[whole], minlength=len(clip)).clip(max=most)
        # Of the frames with the most blobs, the one where the least is hidden.
        keys.append(key := np.lexsort((clip.sum(axis=(1, 2)), counts))[-1])
        if kept := sorted(whole[times[whole] == key], key=lambda blob: -masses[blob])[:most]:
            gaps, nearest = scipy.ndimage.distance_transform_edt(
                ~np.isin(blobs[key], kept), return_indices=True
            )
            owners = blobs[key][tuple(nearest)]
            is_loose = solid[key] & ~np.isin(blobs[key], whole)
            near = (gaps == 0) | (is_loose & (gaps < np.sqrt(masses.max())))
            edged = scipy.ndimage.maximum_filter(near, 3)  # a soft edge holds the sub-pixel place
            found[: len(kept)] = edged & (owners == np.array(kept)[:, None, None])
    return torch.tensor(keys, device=foreground.device), torch.from_numpy(masks).to(foreground)


def follow(foreground: Tensor, keys: Tensor, templates: Tensor) -> Tensor:
    """How far each of (B, K, H, W) has moved from its key frame, as (B, T, K, 2)."""
    (batch, length), count = foreground.shape[:2], templates.shape[1]
    used = max(1, int((templates.amax(dim=(0, 2, 3)) > 0).sum()))  # the empty ones come last
    matcher, shifts = _Matcher(templates[:, :used]), templates.new_zeros(batch, length, used, 2)
    rows = torch.arange(batch, device=keys.device)
    for step in range(1, length):
        is_ahead = keys + step < length
        time, way = (keys + step).where(is_ahead, length - 1 - step), 2 * is_ahead - 1
        last, before = shifts[rows, time - way], (time - 2 * way).clamp(0, length - 1)
        expected = last if step == 1 else 2 * last - shifts[rows, before]
        shifts[rows, time] = matcher.match(foreground[rows, time, None], expected)
    return functional.pad(shifts, [0, 0, 0, count - used])


class _Matcher:
    def __init__(self, templates: Tensor) -> None:
        self._templates, self._centres = templates, centroids(templates)
        self._peaks = templates.amax(dim=(2, 3), keepdim=True)
        self._masses = templates.sum(dim=(2, 3))[..., None].clamp(min=1e-6)
        energies = templates.square().sum(dim=(2, 3), keepdim=True).clamp(min=1e-6)
        self._spectra = torch.fft.rfft2(templates / energies).conj().resolve_conj()
        reach = functional.max_pool2d((templates > 0).to(templates), 3, 1, 1)
        # Where two reaches meet, a pixel belongs mostly to the object that it is deeper in.
        reach = reach * (functional.avg_pool2d(templates, 3, 1, 1) + 0.02)
        self._layers = torch.stack([templates, reach], dim=2)
        self._sides = templates.new_tensor(templates.shape[2:])

    def match(self, frame: Tensor, expected: Tensor) -> Tensor:
        """The shifts (B, K, 2) at which the templates best explain (B, 1, H, W)."""
        shifts = expected
        for _ in range(_SWEEPS if expected.shape[1] > 1 else 1):
            shifts = self._to_a_pixel(frame, shifts, expected)
        for _ in range(_SWEEPS):
            shifts = shifts + self._correction(frame, shifts)
        return shifts

    def _to_a_pixel(self, frame: Tensor, shifts: Tensor, expected: Tensor) -> Tensor:
        """A template gains by what it covers that no other does, and loses by the background."""
        seen = frame.minimum(self._peaks)
        wanted = 2 * seen
        if shifts.shape[1] > 1:
            placed = shifted(self._templates, shifts)
            wanted -= (placed.sum(dim=1, keepdim=True) - placed).minimum(seen)
        size = frame.shape[2:]
        gains = torch.fft.irfft2(torch.fft.rfft2(wanted) * self._spectra, size)
        # The correlation is circular. Of a shift's aliases, one keeps the centre in the frame.
        ys, xs = (
            (torch.arange(side).to(frame) + self._centres[..., axis, None]) % side
            - (self._centres + expected)[..., axis, None]
            for axis, side in enumerate(size)
        )
        apart = ys.square()[..., None] + xs.square()[..., None, :]
        best = (gains - _INERTIA * apart / (apart + self._masses[..., None])).flatten(2).argmax(2)
        found = ys.gather(2, best[..., None] // size[1]), xs.gather(2, best[..., None] % size[1])
        return expected + torch.cat(found, dim=2)

    def _correction(self, frame: Tensor, shifts: Tensor) -> Tensor:
        """By the moment of what is unexplained, which takes a lone object to its centroid."""
        placed, reach = shifted(self._layers, shifts[:, :, None]).unbind(2)
        left = frame - placed.amax(dim=1, keepdim=True)
        own = reach * (left / (reach.sum(dim=1, keepdim=True) + 1e-6))
        mass = own.sum(dim=(2, 3))[..., None]
        moved = _moments(own) - mass * (self._centres + shifts)
        return (moved / (self._masses + mass.clamp(min=0))).clamp(-1, 1)


def centroids(images: Tensor) -> Tensor:
    """(..., H, W) to (..., 2). That of an empty image is 0."""
    return _moments(images) / images.sum(dim=(-2, -1))[..., None].clamp(min=1e-6)


def shifted(images: Tensor, shifts: Tensor, *, cubic: bool = False) -> Tensor:
    """(..., H, W), moved by (..., 2). Cubic interpolation is sharper, and overshoots a little."""
    rows, columns = (
        _interpolation(shifts[..., axis], side, cubic)
        for axis, side in enumerate(images.shape[-2:])
    )
    return rows @ images @ columns.mT


def _interpolation(shift: Tensor, side: int, cubic: bool) -> Tensor:
    """(..., side, side): the weight of each old pixel in each new one."""
    gap = (torch.arange(1 - side, side).to(shift) - shift[..., None]).abs()
    weights = (1 - gap).clamp(min=0)
    if cubic:  # Catmull-Rom
        outer = -0.5 * (gap - 1) * (2 - gap).clamp(min=0).square()
        weights = outer.where(gap > 1, 1 + gap.square() * (1.5 * gap - 2.5))
    return weights.unfold(-1, side, 1).flip(-1)


def _moments(images: Tensor) -> Tensor:
    sums = images.sum(dim=-1), images.sum(dim=-2)
    return torch.stack([(x * torch.arange(x.shape[-1]).to(x)).sum(dim=-1) for x in sums], dim=-1)
