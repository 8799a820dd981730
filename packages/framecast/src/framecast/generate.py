"""Autoregressive generation, and scoring its answers. No true answer frame is ever an input."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from framecast._common.errors import InputError
from framecast.codecs import AnswerCodec, Floats, Frames
from framecast.dataset import ClipDataset, subsample
from framecast.metrics import Judged
from psvit import PSViT

_BATCH_FRAMES = 384


@dataclass(frozen=True)
class Prediction:
    index: int
    frames: Floats
    answer: Any
    truth: Any
    judged: Judged


def generate_frames(model: PSViT, codec: AnswerCodec, prompts: Frames) -> Floats:
    """The frames that follow (B, T, 3, H, W)."""

    def feedback(frames: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(codec.fed_back(_finite(frames))).to(frames)

    given = torch.from_numpy(prompts).to(model.mean.device) / 255
    return _finite(model.rollout(given, codec.most_frames, feedback=feedback))


def predictions(model: PSViT, clips: ClipDataset, indices: Iterable[int]) -> Iterator[Prediction]:
    for batch in _batches(clips, indices):
        prompts = np.array([clips.prompt(index) for index in batch])
        yield from _decoded(clips, batch, generate_frames(model, clips.task.answer, prompts))


def perfect_predictions(clips: ClipDataset, indices: Iterable[int]) -> Iterator[Prediction]:
    """Those of a model that draws the true answer frames."""
    most = clips.task.answer.most_frames
    for batch in _batches(clips, indices):
        answers = [clips.answer(index) for index in batch]
        frames = [answer[np.minimum(np.arange(most), len(answer) - 1)] for answer in answers]
        yield from _decoded(clips, batch, np.divide(frames, 255, dtype=np.float32))


def ceiling(clips: ClipDataset, most: int) -> dict[str, float]:
    """The scores of such a model, on at most this many examples."""
    found = perfect_predictions(clips, subsample(range(len(clips)), most))
    return clips.task.metrics.summary([one.judged for one in found])


def _decoded(clips: ClipDataset, indices: Sequence[int], frames: Floats) -> Iterator[Prediction]:
    answers = clips.task.answer.decode_all(frames)
    for index, drawn, answer in zip(indices, frames, answers, strict=True):
        truth = clips.truth(index)
        yield Prediction(index, drawn, answer, truth, clips.task.metrics.judge(answer, truth))


def _finite(frames: torch.Tensor) -> Floats:
    if not frames.isfinite().all():
        raise InputError("The model's frames are NaN. Train again with a lower learning rate.")
    return frames.float().cpu().numpy()


def _batches(clips: ClipDataset, indices: Iterable[int]) -> Iterator[list[int]]:
    """Prompts of one length."""
    lengths = clips.lengths[:, 0].tolist()
    order = sorted(indices, key=lengths.__getitem__)
    for length, group in itertools.groupby(order, lengths.__getitem__):
        alike, size = list(group), 1 + _BATCH_FRAMES // (length + clips.task.answer.most_frames)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
