"""Fréchet video distance, through the user's I3D."""

import numpy as np
import torch
from torch import Tensor

from psvit.data.tracks import Array

LEAST_FRAMES = 9
_SIDE = 224


class VideoFeatures:
    """`network` is the usual TorchScript I3D, which takes (B, 3, T, 224, 224) from -1 to 1."""

    def __init__(self, network: torch.nn.Module) -> None:
        self._network = network
        self._seen: tuple[list[Array], list[Array]] = ([], [])

    @torch.no_grad()
    def add(self, predicted: Tensor, truth: Tensor) -> None:
        for seen, clips in zip(self._seen, (predicted, truth), strict=True):
            for clip in clips:
                large = torch.nn.functional.interpolate(clip, (_SIDE, _SIDE), mode="bilinear")
                video = (2 * large - 1).expand(-1, 3, -1, -1).transpose(0, 1)[None].contiguous()
                found = self._network(video, rescale=False, resize=False, return_features=True)
                seen.append(found[0].double().cpu().numpy())

    def distance(self) -> float | None:
        predicted, truth = (np.array(seen) for seen in self._seen)
        return frechet_distance(predicted, truth) if len(truth) > 1 else None


def frechet_distance(a: Array, b: Array) -> float:
    """Between Gaussians fitted to the rows. Singular values need no root of a singular matrix."""
    x, y = ((rows - rows.mean(axis=0)) / np.sqrt(len(rows) - 1) for rows in (a, b))
    x, y = (np.asarray(np.linalg.qr(rows, mode="r")) for rows in (x, y))
    shared = np.linalg.norm(x @ y.T, "nuc")
    shift = np.square(a.mean(axis=0) - b.mean(axis=0)).sum()
    return float(max(0, shift + np.square(x).sum() + np.square(y).sum() - 2 * shared))
