"""The jobs that write a report: each checks its arguments, runs, and writes a page and JSON."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import torch

from psvit import evaluation
from psvit._common.errors import InputError, check_at_least, check_choice, note
from psvit._common.output import OutputFolder, check_outside_exports, optional_folder
from psvit.analysis import ablation, attention, probing
from psvit.analysis.steering import Steering
from psvit.checkpoint import METRICS, PAGE, stamped_json
from psvit.data.datasets import bouncing_ball
from psvit.data.sources import Source
from psvit.evaluation import Rollouts, Setup
from psvit.model import PSViT
from psvit.prediction import predict
from psvit.reports.analysis import inspect_page, intervene_page, probe_page
from psvit.reports.evaluation import evaluate_page
from psvit.training import train

_MOST_CELLS = 16


def evaluate(
    model: PSViT | str | Path,
    data: Source,
    out: str | Path | None = None,
    *,
    steps: int | None = None,
    context: int | None = None,
    split: str = "test",
    clips: int | None = None,
    protocol: Literal["default", "openstl"] = "default",
    i3d: str | Path | None = None,
    fps: float | None = None,
    axes: str | None = None,
    grey: bool = False,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score rollouts on held-out clips beside baselines, and return what `metrics.json` holds.

    Args:
        model: A run's folder, an export, a hub name or a model. Only a run knows what trained it.
        data: Any data that `train` takes.
        out: A folder for `metrics.json` and `index.html`. Without it, nothing is written.
        steps: How many frames to predict. By default 50, or as many as the clips allow.
        context: How many true frames come before them. By default the model's own context.
        split: `test`, `val`, `train`, `ood` or `all`. With `test`, any `ood` split is scored too.
        clips: Score at most this many rollouts of each split.
        protocol: `openstl` predicts 10 frames from 10, and adds that benchmark's scores.
        i3d: A TorchScript Kinetics I3D, to add the Fréchet video distance (FVD).
        fps: Resample videos to this rate. By default the rate that trained the model.
        axes: The axes of an array, such as `NTHWC`. By default they are guessed.
        grey: Turn colour clips grey, for a grey model.
        device: Where to load the model. `auto` takes a GPU if there is one.
        overwrite: Move a report that is in `out` aside.

    Raises:
        InputError: If no held-out clip fits the model, or `out` is taken or lies in an export.
    """
    check_choice("protocol", protocol, ("default", "openstl"))
    counts = {"steps": steps, "context": context, "clips": clips}
    check_at_least(1, **{name: count for name, count in counts.items() if count is not None})
    with _report_folder(out, "evaluate", (model, data), overwrite) as folder:
        setup = Setup(model, data, device, grey, fps, axes)
        metrics, examples = evaluation.score(setup, split, protocol, i3d, **counts)
        if folder:
            _write(folder, metrics, evaluate_page(metrics, examples))
        return metrics


def probe(
    model: PSViT | str | Path,
    data: Source,
    out: str | Path | None = None,
    *,
    parameter: str | None = None,
    start: int = 0,
    contexts: int = 1,
    cells: int = 1,
    spans: int = 3,
    grey: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Probe each layer for a simulation's parameter, and return what `metrics.json` holds.

    Args:
        model: A run's folder, an export, a hub name or a model.
        data: A simdata set, or a `Dataset` of dicts with `frames` and `parameters`.
        out: A folder for `metrics.json` and `index.html`. Without it, nothing is written.
        parameter: What to predict. By default the first that has a held-out range.
        start: The first frame of each clip that the model sees.
        contexts: How many contexts it sees, one after another.
        cells: Pool the patches into a grid of this many cells a side, up to 16.
        spans: Pool each context into this many stretches of time.
        grey: Turn colour clips grey, for a grey model.
        seed: Decides the probes' training and the random weights of the control.
        device: Where to load the model. `auto` takes a GPU if there is one.
        overwrite: Move a report that is in `out` aside.

    Raises:
        InputError: If too few clips have the parameter, or `out` is taken or lies in an export.
    """
    pooling = {"contexts": contexts, "cells": cells, "spans": spans}
    check_at_least(1, **pooling)
    _check_seed(seed)
    if start < 0 or cells > _MOST_CELLS:
        raise InputError(f"start must be 0 or more, and cells at most {_MOST_CELLS}.")
    with _report_folder(out, "probe", (model, data), overwrite) as folder:
        setup = Setup(model, data, device, grey)
        metrics = probing.probe_layers(setup, parameter, seed, start=start, **pooling)
        if folder:
            _write(folder, metrics, probe_page(metrics))
        return metrics


def inspect(
    model: PSViT | str | Path,
    data: Source,
    out: str | Path | None = None,
    *,
    split: str = "test",
    clips: int = 100,
    clip: int = 0,
    fps: float | None = None,
    axes: str | None = None,
    grey: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Measure and draw each head's attention, and return what `metrics.json` holds.

    Args:
        model: A run's folder, an export, a hub name or a model.
        data: Any data that `train` takes. Ranking the heads needs true positions.
        out: A folder for `metrics.json` and `index.html`. Without it, nothing is written.
        split: `test`, `val`, `train`, `ood` or `all`.
        clips: Measure over at most this many clips.
        clip: Which of those the page draws, from 0.
        fps: Resample videos to this rate. By default the rate that trained the model.
        axes: The axes of an array, such as `NTHWC`. By default they are guessed.
        grey: Turn colour clips grey, for a grey model.
        seed: Decides how clips are shuffled for the control.
        device: Where to load the model. `auto` takes a GPU if there is one.
        overwrite: Move a report that is in `out` aside.

    Raises:
        InputError: If no held-out clip fits the model, or `out` is taken or lies in an export.
    """
    check_at_least(1, clips=clips)
    _check_seed(seed)
    with _report_folder(out, "inspect", (model, data), overwrite) as folder:
        setup = Setup(model, data, device, grey, fps, axes)
        metrics, draw = attention.measure_heads(setup, split, clips, clip, seed)
        if folder:
            _write(folder, metrics, inspect_page(metrics, draw()))
        return metrics


@torch.no_grad()
def intervene(
    model: PSViT | str | Path,
    data: Source,
    out: str | Path | None = None,
    *,
    off: Sequence[str] | None = None,
    parameter: str | None = None,
    layer: str | None = None,
    steps: int = 20,
    clips: int = 64,
    fps: float | None = None,
    axes: str | None = None,
    grey: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Ablate heads and registers, steer a parameter, and return what `metrics.json` holds.

    Args:
        model: A run's folder, an export, a hub name or a model.
        data: Any data that `train` takes. Steering needs parameters and true positions.
        out: A folder for `metrics.json` and `index.html`. Without it, nothing is written.
        off: What to ablate in turn, as `middle.0.time:2`, `registers` or `none`. By default, all.
        parameter: What to steer. By default the first that has a held-out range.
        layer: Where to steer it. By default the layer with the best linear probe.
        steps: How many frames to predict with a part ablated.
        clips: Use at most this many test clips.
        fps: Resample videos to this rate. By default the rate that trained the model.
        axes: The axes of an array, such as `NTHWC`. By default they are guessed.
        grey: Turn colour clips grey, for a grey model.
        seed: Decides the probes' training and the random direction of the control.
        device: Where to load the model. `auto` takes a GPU if there is one.
        overwrite: Move a report that is in `out` aside.

    Raises:
        InputError: As for `evaluate`, or if a part, layer or parameter that was named is missing.
    """
    check_at_least(1, steps=steps, clips=clips)
    _check_seed(seed)
    with _report_folder(out, "intervene", (model, data), overwrite) as folder:
        setup, steering = Setup(model, data, device, grey, fps, axes), None
        parts, (held_out,) = ablation.chosen_parts(setup.model, off), setup.held_out("test")
        rollouts = Rollouts.cut(held_out, setup.config.context, steps).at_most(clips)
        try:
            steering = Steering(setup, parameter, layer, clips, seed)
        except InputError as error:
            if parameter or layer:  # only then was steering asked for
                raise
            note(f"Steering is left out. {error}")
        metrics = setup.heading(seed=seed) | {"clips": len(rollouts.clips), "steps": rollouts.steps}
        metrics |= ablation.ablate(setup.model, rollouts, parts)
        metrics["steering"] = steering and steering.results()
        if folder:
            _write(folder, metrics, intervene_page(metrics))
        return metrics


def demo(out: Path, *, minutes: float, seed: int, device: str, overwrite: bool) -> dict[str, Any]:
    """Train on a bouncing ball, and evaluate it."""
    results = "run", "rollout.gif", METRICS, PAGE
    with OutputFolder(out, "demo", results, overwrite=overwrite) as folder:
        work = folder.work if folder.is_resumed else folder.start()
        data, run = bouncing_ball(), folder.path / "run"
        train(data, run, minutes=minutes, seed=seed, device=device)
        predict(run, data, work / "rollout.gif", clip=0, start=0, device=device, overwrite=True)
        return evaluate(run, data, work, device=device, overwrite=True)


def _check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")


def _report_folder(
    out: str | Path | None, command: str, inputs: Sequence[object], overwrite: bool
) -> AbstractContextManager[OutputFolder | None]:
    if out is not None:
        check_outside_exports(out)
    return optional_folder(out, command, (PAGE, METRICS), inputs=inputs, overwrite=overwrite)


def _write(folder: OutputFolder, metrics: Mapping[str, Any], page: str) -> None:
    folder.write({PAGE: page, METRICS: stamped_json(metrics)})
