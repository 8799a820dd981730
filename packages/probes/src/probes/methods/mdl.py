"""Minimum description length by online coding (Voita and Titov 2020): the cost of train's labels.

Each block of sentences is coded with a probe that was trained on the blocks before it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from probes.corpus import Splits
from probes.methods.classifiers import Fit
from probes.methods.labels import Target
from probes.methods.rows import Rows, Subset
from probes.metrics import UNSCORED

FRACTIONS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)
_DEV_ROWS = 2048  # enough to stop on, and many rounds are short
Fitted = Mapping[tuple[int, str], Fit]  # by layer and target


def uniform_bits(target: Target, labels: Tensor) -> float:
    return int((labels != UNSCORED).sum()) * math.log2(target.known)


def prior_bits(target: Target) -> float:
    """With the labels' frequencies and no features."""
    counts = target.labels.train[target.labels.train != UNSCORED].bincount().double()
    return float(-torch.xlogy(counts, counts / counts.sum()).sum() / math.log(2))


def online_bits(
    layers: Mapping[int, Splits[Rows]],
    targets: Sequence[Target],
    lengths: Sequence[int],
    fit: Callable[[Mapping[int, Splits[Rows]], Sequence[Target]], Fitted],
    seed: int,
) -> dict[tuple[int, str], float]:
    """`lengths` gives the rows of each train sentence, which are sent together."""
    generator = torch.Generator().manual_seed(seed)
    sentences = torch.arange(sum(lengths)).split(list(lengths))
    order = [sentences[i] for i in torch.randperm(len(lengths), generator=generator).tolist()]
    ends = sorted({min(len(order), max(2, round(share * len(order)))) for share in FRACTIONS})
    dev = torch.randperm(len(targets[0].labels.dev), generator=generator)[:_DEV_ROWS]
    first = torch.cat(order[: ends[0]])
    bits = {(n, t.name): uniform_bits(t, t.labels.train[first]) for n in layers for t in targets}
    for start, end in itertools.pairwise(ends):
        sent, block = torch.cat(order[:start]), torch.cat(order[start:end])
        parts: dict[int, Splits[Rows]] = {
            layer: Splits(Subset(own.train, sent), Subset(own.dev, dev), Subset(own.train, block))
            for layer, own in layers.items()
        }
        staged = [
            dataclasses.replace(
                t, labels=Splits(t.labels.train[sent], t.labels.dev[dev], t.labels.train[block])
            )
            for t in targets
        ]
        for key, trained in fit(parts, staged).items():
            bits[key] += trained.test_loss / math.log(2)
    return bits
