"""Free generation, and scoring what is read out of it. No true answer frame is ever an input."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framecast._common.errors import InputError
from framecast.clips import Clips
from framecast.codecs.base import AnswerCodec, Floats, Frames
from framecast.tasks.metrics import Judged
from psvit import PSViT

_BATCH_FRAMES = 384


@dataclass(frozen=True)
class Outcome:
    index: int
    answer: Any
    truth: Any
    judged: Judged


def generated(model: PSViT, codec: AnswerCodec, prompts: Frames) -> Floats:
    """The frames that follow (B, T, 3, H, W)."""

    def fed_back(frames: Tensor) -> Tensor:
        return torch.from_numpy(codec.fed_back(_finite(frames))).to(frames)

    given = torch.from_numpy(prompts).to(model.mean.device) / 255
    return _finite(model.rollout(given, codec.most_frames, feedback=fed_back))


def _finite(frames: Tensor) -> Floats:
    if not frames.isfinite().all():
        raise InputError("The model's frames are NaN. Train again with a lower learning rate.")
    return frames.float().cpu().numpy()


def outcomes(model: PSViT, clips: Clips, indices: Sequence[int]) -> Iterator[Outcome]:
    task = clips.task
    for batch in _batches(clips, indices):
        frames = generated(model, task.answer, np.array([clips.prompt(i) for i in batch]))
        yield from judged(clips, batch, frames)


def ceiling(clips: Clips, indices: Sequence[int]) -> Iterator[Outcome]:
    """What reading the true answer frames gives."""
    most = clips.task.answer.most_frames
    for batch in _batches(clips, indices):
        answers = [clips.answer(index) for index in batch]
        frames = [answer[np.minimum(np.arange(most), len(answer) - 1)] for answer in answers]
        yield from judged(clips, batch, np.divide(frames, 255, dtype=np.float32))


def judged(clips: Clips, indices: Sequence[int], frames: Floats) -> Iterator[Outcome]:
    for index, answer in zip(indices, clips.task.answer.decode_all(frames), strict=True):
        truth = clips.truth(index)
        yield Outcome(index, answer, truth, clips.task.metrics.judge(answer, truth))


def _batches(clips: Clips, indices: Sequence[int]) -> Iterator[list[int]]:
    """Prompts of one length."""
    lengths = clips.lengths[:, 0].tolist()
    order = sorted(indices, key=lengths.__getitem__)
    for length, group in itertools.groupby(order, lengths.__getitem__):
        alike, size = list(group), 1 + _BATCH_FRAMES // (length + clips.task.answer.most_frames)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
