"""Canary exposure: how far ahead of its unseen rivals the model ranks a planted code."""

import math
import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memguard.attacks.decoding import Passage, run_passages
from memguard.attacks.language_model import LanguageModel
from memguard.attacks.prompts import Extraction
from memguard.data.tokens import Ids


@dataclass(frozen=True, kw_only=True)
class Exposure:
    """`bits` is log2 R - log2 rank among R codes, estimated unless every one was ranked."""

    repeats: int
    bits: float
    # It beat every rival in a sample, so its true exposure may be higher.
    at_least: bool


def log_likelihoods(
    model: LanguageModel, rows: list[Ids], batch_tokens: int
) -> NDArray[np.float64]:
    """Of each row, from the first token at which any two differ to the last."""
    lists = [row.tolist() for row in rows]
    first = max(len(os.path.commonprefix(lists)), 1)
    tail = len(os.path.commonprefix([row[first:][::-1] for row in lists]))
    cut = [row[max(len(row) - tail - model.context, 0) : len(row) - tail] for row in rows]
    passages = [
        Passage(ids, np.arange(len(row) - tail)[-len(ids) :] >= first)
        for ids, row in zip(cut, rows, strict=True)
    ]
    run_passages(model, passages, batch_tokens=batch_tokens, sampling=Extraction())
    return np.array([passage.scores.log_probs[passage.wanted].sum() for passage in passages])


def exposure(own: float, rivals: NDArray[np.float64], *, space: int, repeats: int) -> Exposure:
    """`rivals` are the scores of other codes: all of them, or a uniform sample."""
    rank = 1 + int((rivals > own).sum())
    return Exposure(
        repeats=repeats,
        bits=math.log2((len(rivals) + 1) / rank),
        at_least=rank == 1 and len(rivals) + 1 < space,
    )
