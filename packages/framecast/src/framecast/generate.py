"""Autoregressive generation, and scoring its answers. No true answer frame is ever an input."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from framecast._common.errors import InputError
from framecast.codecs import AnswerCodec, Array, Floats, Frames
from framecast.codecs.boxes import in_frame, with_boxes
from framecast.dataset import ClipDataset, clip_of, subsample
from framecast.metrics import Judged
from framecast.tracking.windows import Locate, follow, read_mask, true_masks_read
from psvit import PSViT

_BATCH_FRAMES = 384


@dataclass(frozen=True)
class Prediction:
    index: int
    frames: Floats
    answer: Any
    truth: Any
    judged: Judged
    certainty: float | None = None  # of an answer that could be read
    windows: Frames | None = None  # that a tracker searched, with its boxes


def generate_frames(model: PSViT, codec: AnswerCodec, prompts: Frames) -> Floats:
    """The frames that follow (B, T, 3, H, W)."""

    def feedback(frames: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(codec.fed_back(_finite(frames))).to(frames)

    return _finite(model.rollout(as_input(model, prompts), codec.most_frames, feedback=feedback))


def drawings(
    model: PSViT, clips: ClipDataset, indices: Iterable[int]
) -> Iterator[tuple[int, Floats, Any, float | None]]:
    """For each example: its index, what the model draws, the answer, and its certainty."""
    codec = clips.task.answer
    for batch in _batches(clips, indices):
        frames = generate_frames(model, codec, np.array([clips.prompt(index) for index in batch]))
        read = zip(batch, frames, codec.decode_all(frames), codec.certainties(frames), strict=True)
        for index, drawn, answer, certainty in read:
            yield index, drawn, answer, None if answer is None else certainty


def predictions(model: PSViT, clips: ClipDataset, indices: Iterable[int]) -> Iterator[Prediction]:
    if clips.search:
        return tracked(clips, indices, clips.search, functools.partial(locate, model))
    return (_judged(clips, *drawing) for drawing in drawings(model, clips, indices))


@torch.no_grad()
def locate(model: PSViT, views: Frames) -> Array:
    """The box that the model draws for each set of search windows."""
    prompts = np.array([clip_of([own]) for own in views])
    frames = model(as_input(model, prompts), start=prompts.shape[1] - 1)
    return np.array([read_mask(frame) for frame in _finite(frames[:, 0])])


def tracked(
    clips: ClipDataset, indices: Iterable[int], search: float, find: Locate
) -> Iterator[Prediction]:
    """Each segment from its first box. Its frames show the boxes that were found."""
    for batch in _batches(clips, indices):
        videos = [clips.value(index) for index in batch]
        steps = list(follow(videos, clips.task.answer.most_frames, search, find))
        boxes, windows = (np.stack(part, axis=1) for part in zip(*steps, strict=True))
        for index, video, own, seen in zip(batch, videos, boxes, windows, strict=True):
            answer = in_frame(own[: video.length - video.start], video.size)
            frames = np.divide(with_boxes(clips.frames(index, 0), answer), 255, dtype=np.float32)
            is_lost = len(answer) > 1 and np.isnan(answer[1:]).all()
            yield replace(_judged(clips, index, frames, None if is_lost else answer), windows=seen)


def perfect_predictions(clips: ClipDataset, indices: Iterable[int]) -> Iterator[Prediction]:
    """Those of a model that draws the true answer frames."""
    most = clips.task.answer.most_frames
    for batch in _batches(clips, indices):
        answers = [clips.answer(index) for index in batch]
        padded = [answer[np.minimum(np.arange(most), len(answer) - 1)] for answer in answers]
        frames = np.divide(padded, 255, dtype=np.float32)
        if clips.search:
            videos = map(clips.value, batch)
            read = [in_frame(true_masks_read(x, most, clips.search), x.size) for x in videos]
        else:
            read = clips.task.answer.decode_all(frames)
        yield from map(functools.partial(_judged, clips), batch, frames, read)


def ceiling(clips: ClipDataset, most: int) -> dict[str, float]:
    """The scores of such a model, on at most this many examples."""
    found = perfect_predictions(clips, subsample(range(len(clips)), most))
    return clips.task.metrics.summary([one.judged for one in found])


def as_input(model: PSViT, prompts: Frames) -> torch.Tensor:
    return torch.from_numpy(prompts).to(model.mean.device) / 255


def _judged(
    clips: ClipDataset, index: int, frames: Floats, answer: Any, certainty: float | None = None
) -> Prediction:
    truth = clips.truth(index)
    judged = clips.task.metrics.judge(answer, truth)
    return Prediction(index, frames, answer, truth, judged, certainty)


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
