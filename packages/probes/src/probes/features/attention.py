"""A model's attention between words, from its attention between pieces."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probes._common.progress import progress_bar
from probes.features.network import Network
from probes.features.pieces import Pieces, batches, pooling_matrix
from probes.method.attention import most_attended

_BATCH_PIECES = 512  # maps grow with the square of the length, and there is one for each head


def word_maps(network: Network, batch: Sequence[Pieces]) -> list[Tensor]:
    """Each sentence's [layers, heads, from, to]: the mean from a word's pieces, the sum to them.

    Special tokens belong to no word, and so drop out.
    """
    maps = network.attentions(torch.tensor([pieces.ids for pieces in batch]))
    means, sums = (pooling_matrix(batch, kind).to(maps.device) for kind in ("mean", "sum"))
    counts = [len(pieces.spans) for pieces in batch]
    return [(means[i, :n] @ maps[i] @ sums[i, :n].T).cpu() for i, n in enumerate(counts)]


def attended_words(network: Network, encoded: Sequence[Pieces], label: str) -> NDArray[np.int16]:
    """[layers, heads, words of all sentences]: the word that each attends to most."""
    choices: dict[int, Tensor] = {}
    with progress_bar(label, sum(len(pieces.ids) for pieces in encoded)) as advance:
        for members in batches(encoded, _BATCH_PIECES):
            maps = word_maps(network, [encoded[index] for index in members])
            choices.update(zip(members, map(most_attended, maps), strict=True))
            advance(len(members) * len(encoded[members[0]].ids))
    return torch.cat([choices[index] for index in range(len(encoded))], -1).numpy()
