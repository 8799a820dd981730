"""PAWS's soft nearest neighbours (Assran et al. 2021), and DINO's masks (Caron et al. 2021)."""

import torch
from torch import Tensor
from torch.nn import functional

from probes.method.rows import Rows, take

TEMPERATURE = 0.1


def soft_neighbours(rows: Rows, labels: Tensor, support: Tensor, queries: Tensor) -> Tensor:
    """Each query's class: the support's labels vote, weighted by a softmax over cosines."""
    anchors = functional.normalize(take(rows, support).float(), dim=1)
    votes = functional.one_hot(labels[support]).float()
    blocks = (functional.normalize(take(rows, part).float(), dim=1) for part in queries.split(2048))
    return torch.cat(
        [((own @ anchors.T / TEMPERATURE).softmax(1) @ votes).argmax(1) for own in blocks]
    )


def mass_mask(maps: Tensor, share: float) -> Tensor:
    """The fewest patches of each [..., side, side] map that hold `share` of its mass."""
    weights, order = maps.flatten(-2).sort(descending=True, stable=True)
    before = weights.cumsum(-1) - weights
    kept = before < share * weights.sum(-1, keepdim=True)
    return torch.zeros_like(kept).scatter(-1, order, kept).view(maps.shape)
