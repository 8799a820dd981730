"""Scores. Each example is judged as it comes, so that no frames need be kept."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

import psvit
from framecast.codecs import Array, Frames

_CDC_GAPS = (1, 2, 4)


class Judged(NamedTuple):
    """The score of one example.

    Attributes:
        merit: Higher is better. It ranks the examples on a report's page.
        details: Anything else that `Metrics.summary` needs.
    """

    merit: float
    details: Any = None


class Metrics(ABC):
    """How a task's answers are scored.

    Attributes:
        main: The name of the score that chooses the checkpoint. Higher must be better.
        scale: That score's usual range, which weighs it against those of other tasks.
        is_right_or_wrong: Whether a merit of 1 means right, and any less means wrong.
    """

    main: ClassVar[str]
    scale: ClassVar[float] = 1.0
    is_right_or_wrong: ClassVar[bool] = False

    @abstractmethod
    def judge(self, answer: Any, truth: Any) -> Judged:
        """Return the score of one example.

        Args:
            answer: What the answer codec decoded, or None if it was unreadable.
            truth: The ground truth, in the same form.
        """

    def summary(self, judged: Sequence[Judged]) -> dict[str, float]:
        """Return the scores of a set by name, with `main` among them. By default, the mean merit.

        Args:
            judged: What `judge` returned for each example.
        """
        return {self.main: float(np.mean([one.merit for one in judged]))}


class Accuracy(Metrics):
    main, scale, is_right_or_wrong = "accuracy", 100.0, True

    def judge(self, answer: Any, truth: Any) -> Judged:
        return Judged(float(answer == truth), (() if answer is None else (answer,), (truth,)))

    def summary(self, judged: Sequence[Judged]) -> dict[str, float]:
        accuracy = 100 * float(np.mean([one.merit for one in judged]))
        return {"accuracy": accuracy, "macro_f1": macro_f1([one.details for one in judged])}


class MultiLabel(Accuracy):
    """Its accuracy is the share of examples with exactly the right labels."""

    main = "macro_f1"

    def judge(self, answer: Any, truth: Any) -> Judged:
        return Judged(float(answer == truth), (answer or (), truth))


def macro_f1(pairs: Sequence[tuple[Collection[Any], Collection[Any]]]) -> float:
    """In percent, over the labels that are answered or true."""
    mentions = Counter(label for pair in pairs for labels in pair for label in labels)
    hits = Counter(label for answer, truth in pairs for label in answer if label in truth)
    return 100 * float(np.mean([2 * hits[label] / n for label, n in mentions.items()] or [1]))


class MeanIoU(Metrics):
    """Mean IoU after the first frame, whose box is given. A missed box scores 0."""

    main = "iou"

    def judge(self, answer: Array | None, truth: Array) -> Judged:
        shown = np.isfinite(truth[:, 0]) & (np.arange(len(truth)) > 0)
        found = np.zeros(len(truth)) if answer is None else iou(answer[: len(truth)], truth)
        return Judged(float(found[shown].mean()) if shown.any() else 0.0, int(shown.sum()))

    def summary(self, judged: Sequence[Judged]) -> dict[str, float]:
        frames = sum(one.details for one in judged)
        return {"iou": sum(one.merit * one.details for one in judged) / max(frames, 1)}


def iou(a: Array, b: Array) -> Array:
    sides = np.minimum(a[:, :2] + a[:, 2:], b[:, :2] + b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])
    shared = sides.clip(0).prod(axis=1)
    union = a[:, 2:].prod(axis=1) + b[:, 2:].prod(axis=1) - shared
    return np.asarray(np.nan_to_num(shared / np.maximum(union, 1e-12)))


class ColourScores(Metrics):
    main, scale = "psnr", 50.0

    def judge(self, answer: Frames, truth: Frames) -> Judged:
        import torch

        answer = answer[: len(truth)]
        x, y = (torch.from_numpy(frames / np.float32(255)) for frames in (answer, truth))
        # Over the clip as a whole: one frame without colour would score without limit.
        whole = (frames.transpose(0, 1).flatten(1, 2) for frames in (x, y))
        scores = {"psnr": float(psvit.psnr(*whole)), "ssim": float(psvit.ssim(x, y).mean())}
        scores |= {"colourfulness": colourfulness(answer), "cdc": cdc(answer)}
        return Judged(scores["psnr"], scores)

    def summary(self, judged: Sequence[Judged]) -> dict[str, float]:
        names = judged[0].details
        return {name: float(np.mean([one.details[name] for one in judged])) for name in names}


def colourfulness(frames: Frames) -> float:
    """Hasler and Süsstrunk's, on values from 0 to 255, averaged over frames."""
    red, green, blue = frames.reshape(len(frames), 3, -1).astype(float).transpose(1, 0, 2)
    opponents = np.array([red - green, (red + green) / 2 - blue])
    spread, offset = (np.hypot(*x) for x in (opponents.std(axis=2), opponents.mean(axis=2)))
    return float(np.mean(spread + 0.3 * offset))


def cdc(frames: Frames) -> float:
    """Colour distribution consistency: Jensen-Shannon divergences in nats. Lower is steadier."""
    from scipy.special import rel_entr

    planes = frames.reshape(3 * len(frames), -1)
    counts = np.array([np.bincount(plane, minlength=256) for plane in planes])
    shares = counts.reshape(len(frames), 3, 256) / planes.shape[1]
    pairs = [(shares[:-gap], shares[gap:]) for gap in _CDC_GAPS if gap < len(frames)]
    by_gap = [
        (rel_entr(p, (p + q) / 2) + rel_entr(q, (p + q) / 2)).sum(axis=2).mean() / 2
        for p, q in pairs
    ]
    return float(np.mean(by_gap or [0]))
