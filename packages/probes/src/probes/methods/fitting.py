"""One probe of any kind for one layer's texts. Every choice is made on dev, as is calibration."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from probes.corpus import Splits
from probes.features.options import ProbeKind
from probes.methods import attention, linear
from probes.methods.attention import TokenRows
from probes.methods.classifiers import PROTOCOLS, ProbeTrainer
from probes.methods.labels import Target
from probes.methods.readouts import Readout, calibration
from probes.methods.rows import Rows, blocks, take
from probes.metrics import Floats


@dataclass(frozen=True)
class Tried:
    """Something that predicts the label, as dev finds it."""

    dev: Floats  # [rows, classes] of calibrated logits, or [rows, 1] of numbers
    loss: float  # their cross-entropy, or their mean squared error
    scale: float  # of the calibration
    shift: Floats

    @classmethod
    def on_dev(cls, outputs: Floats, target: Target) -> "Tried":
        labels = target.labels.dev.numpy()
        if target.is_numeric:
            return cls(outputs, float(np.square(outputs[:, 0] - labels).mean()), 1, np.zeros(1))
        counts = target.labels.train.bincount().numpy()
        scale, shift, loss = calibration(outputs, labels, np.log(counts / counts.sum()))
        return cls(outputs * scale + shift, loss, scale, shift)


@dataclass(frozen=True)
class Trained:
    readout: Readout  # calibrated
    dev: Floats
    test: Floats
    loss: float  # on dev
    variant: str = ""
    steps: int | None = None
    other_seeds: tuple[Floats, ...] = ()  # their outputs on test


Candidate = TypeVar("Candidate")


def best_on_dev(
    candidates: Iterable[tuple[Candidate, Floats]], target: Target, patience: int = 2
) -> tuple[Candidate, Tried]:
    """From each with its outputs on dev. The search ends when `patience` in a row are no better."""
    best, misses = None, 0
    for candidate, outputs in candidates:
        tried, misses = Tried.on_dev(outputs, target), misses + 1
        if best is None or tried.loss < best[1].loss:
            best, misses = (candidate, tried), 0
        if misses >= patience:
            break
    assert best is not None
    return best


def fit_probe(
    kind: ProbeKind, rows: Splits[Rows], target: Target, seeds: range, device: torch.device
) -> Trained:
    """Where training draws random numbers, the seed that is best on dev is the one that is kept."""
    runs = []
    for seed in seeds if kind in ("mlp", "attention") else seeds[:1]:
        found = _candidates(kind, rows, target, seed, device)
        patience = attention.PATIENCE if kind == "attention" else 2
        with_outputs = ((own, outputs_of(own[0], rows.dev)) for own in found)
        (readout, variant, steps), tried = best_on_dev(with_outputs, target, patience)
        readout = readout.rescaled(tried.scale, tried.shift)
        dev, test = (outputs_of(readout, own) for own in (rows.dev, rows.test))
        runs.append(Trained(readout.to("cpu"), dev, test, tried.loss, variant, steps))
    best = min(runs, key=lambda own: own.loss)
    return dataclasses.replace(best, other_seeds=tuple(r.test for r in runs if r is not best))


def _candidates(
    kind: ProbeKind, rows: Splits[Rows], target: Target, seed: int, device: torch.device
) -> Iterator[tuple[Readout, str, int | None]]:
    """Each with its variant and its steps, from the most regularised to the least."""
    labels = target.labels.train
    if kind == "mean-difference":
        yield linear.mean_difference(rows.train, labels, target.known).to(device), "", None
    elif kind == "mlp":
        trainer = ProbeTrainer({0: rows}, PROTOCOLS["default"], kind, device)
        readout, steps = trainer.readout(target, seed)
        yield readout, "", steps
    elif isinstance(rows.train, TokenRows):
        rounds = attention.attention_rounds(rows.train, labels, target.known, seed, device)
        yield from ((readout, "", steps) for readout, steps in rounds)
    else:
        regression = linear.Regression(rows.train, labels, target.known, device)
        for c in linear.PENALTIES:
            readout, steps = regression.solve(c)
            yield readout, f"C={c:g}", steps


def outputs_of(readout: Readout, rows: Rows) -> Floats:
    parts = (
        rows.outputs(readout, index) if isinstance(rows, TokenRows) else readout(take(rows, index))
        for index in blocks(rows.shape[0])
    )
    return torch.cat([part.cpu() for part in parts]).double().numpy()
