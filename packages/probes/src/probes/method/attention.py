"""Attention heads as classifiers of dependency relations (Clark et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probes.corpus import Sentence
from probes.method.scoring import Ints

DIRECTIONS = ("dependent to head", "head to dependent")
OFFSETS = np.array(sorted((n for n in range(-10, 11) if n), key=abs))


def most_attended(maps: Tensor) -> Tensor:
    """[..., from, to] over words, to each word's choice among the others; -1 if it sees none."""
    weights, choices = maps.masked_fill(torch.eye(maps.shape[-1], dtype=torch.bool), 0).max(-1)
    return choices.where(weights > 0, -1).short()


@dataclass(frozen=True)
class Arcs:
    """Every arc of a split. Words are counted within their sentence."""

    sentence: Ints
    dependent: Ints
    head: Ints
    first_row: Ints  # of the arc's sentence, among all the split's words
    relation: NDArray[np.str_]

    @classmethod
    def of(cls, sentences: Sequence[Sentence]) -> "Arcs":
        starts = np.cumsum([0, *(len(sentence.words) for sentence in sentences)])
        places, relations = [], []
        for index, sentence in enumerate(sentences):
            for word, head in enumerate(sentence.parents):
                if head >= 0:
                    places.append((index, word, head, starts[index]))
                    relations.append(sentence.columns["deprel"][word])
        number, dependent, heads, first_row = np.array(places, dtype=np.int64).reshape(-1, 4).T
        return cls(number, dependent, heads, first_row, np.array(relations))

    def hits(self, choices: NDArray[np.int16], chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """[direction, layer, head, chosen arcs], from choices [layer, head, words]."""
        dependent, head, first = self.dependent[chosen], self.head[chosen], self.first_row[chosen]
        return np.stack(
            [choices[..., first + dependent] == head, choices[..., first + head] == dependent]
        )

    def offset_hits(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """[offsets, chosen arcs]: whether the head lies that far from its dependent."""
        hits: NDArray[np.bool_] = (self.head - self.dependent)[chosen] == OFFSETS[:, None]
        return hits

    def visible(self, direction: int) -> NDArray[np.bool_]:
        """Under a causal mask, a word can only attend to those before it."""
        return self.head > self.dependent if direction else self.head < self.dependent
