"""Carrying trained weights to another frame size, context or number of channels."""

import torch
from torch import Tensor

from psvit.model.config import PSViTConfig, stem_ages
from psvit.model.network import PSViT


def adapted_weights(trained: PSViT, config: PSViTConfig) -> dict[str, Tensor]:
    old, weights = trained.config, dict(trained.state_dict())
    for name, before, after in (
        ("positions.space", old.grid(), config.grid()),
        ("positions.time", (old.context, 1), (config.context, 1)),
    ):
        if name in weights and before != after:
            table = weights[name].T.reshape(1, -1, *before)
            stretched = torch.nn.functional.interpolate(table, after, mode="bilinear")
            weights[name] = stretched[0].flatten(1).T
    if (old.channels, config.channels) == (1, 3) and old.output == "sigmoid":
        # The same function on grey frames, from which colour can be learnt.
        first = "embed.first.weight" if old.stem_filters else "embed.weight"
        embed = weights[first].unflatten(1, (len(stem_ages(old)), 1, -1))
        weights[first] = torch.cat([embed] * 3, dim=2).flatten(1, 3) / 3
        for name in weights.keys() & {"head.weight", "head.bias", "mean", "std", "skip_gain"}:
            weights[name] = torch.cat([weights[name]] * 3)
    return weights
