"""`intervene`: what a rollout does when a head or the registers are off, or a layer is pushed."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from psvit._common.errors import InputError, note, unknown
from psvit._common.progress import progress_bar
from psvit.analysis import switches
from psvit.analysis.targets import chosen_parameter, targets_for
from psvit.checks import check_counts, check_seed
from psvit.data.sources import Source
from psvit.data.tracks import Array
from psvit.model.network import PSViT
from psvit.reports.intervention_page import page
from psvit.rollouts import Trials
from psvit.scoring.summary import Summary
from psvit.steering import Steering
from psvit.study import Study

_REGISTERS, _NONE = "registers", "none"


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
    """Returns the metrics. With `out`, also writes them as metrics.json, and a page.

    `off` names what to switch off in turn, such as `middle.0.time:2`, `registers` or `none`; by
    default, everything. `parameter` is steered at `layer`, by default the one that probes best.
    """
    check_counts(steps=steps, clips=clips)
    check_seed(seed)
    with Study.open(
        "intervene",
        model,
        data,
        out,
        fps=fps,
        axes=axes,
        grey=grey,
        device=device,
        overwrite=overwrite,
    ) as study:
        parts, held_out = _parts(study.model, off), study.held_out("test")
        study.check(held_out)
        trials = Trials.cut(held_out, study.model.config.context, steps).at_most(clips)
        steering = _steering(study, parameter, layer, clips, seed)
        metrics = {
            **study.heading(seed=seed),
            "clips": len(trials.clips),
            "steps": trials.steps,
            **_switched_off(study.model, trials, parts),
            "steering": steering and steering.results(),
        }
        if study.out:
            study.write(metrics, page(metrics))
        return metrics


def _parts(model: PSViT, asked: Sequence[str] | None) -> list[str]:
    heads = range(model.config.heads)
    known = [f"{name}:{head}" for name in switches.attentions(model) for head in heads]
    asked = [asked] if isinstance(asked, str) else asked
    if model.config.registers:
        known.append(_REGISTERS)
    else:
        message = "This model has no registers. Train with --set registers=4 to have them."
        if asked and _REGISTERS in asked:
            raise InputError(message)
        if not asked:
            note(message)
    for name in asked or ():
        if name not in (*known, _NONE):
            raise unknown("part", name, (*known, _NONE))
    return [name for name in known if not asked or name in asked]


def _steering(
    study: Study, parameter: str | None, layer: str | None, clips: int, seed: int
) -> Steering | None:
    """Data that cannot be steered is an error only if steering was asked for."""
    context = study.model.config.context
    try:
        name = chosen_parameter(study.data, parameter)
        targets = targets_for(study.data, name, context + 1, study.recorded_split, seed)
        return Steering(study, targets, layer, clips, seed)
    except InputError as error:
        if parameter or layer:
            raise
        note(f"Steering is left out. {error}")
        return None


def _switched_off(model: PSViT, trials: Trials, parts: Sequence[str]) -> dict[str, Any]:
    """Each change is paired with the same clips' intact rollouts."""
    is_fields, rows = model.config.output == "linear", []

    def scored(part: str | None) -> tuple[Array, dict[str, Any]]:
        summary = Summary(trials.context, is_fields=is_fields, full=part is None)
        with _off(model, part):
            for batch in trials.rolled_out(model):
                summary.add(*batch)
        errors = np.array([*summary.errors().values()])
        if not np.isfinite(errors).all():
            raise InputError("The model's rollouts reach NaN or infinity. Try fewer --steps.")
        return errors, summary.metrics()

    intact, scores = scored(None)
    with progress_bar("Switching off", len(parts)) as advance:
        for part in parts:
            errors, found = scored(part)
            changes = errors - intact
            noise = changes.std(ddof=1) / len(changes) ** 0.5 if len(changes) > 1 else None
            row = {"part": part, "change": changes.mean(), "standard_error": noise}
            rows.append(row | {"lost": found.get("lost")})
            advance(1)
    score = "divergence" if "divergence" in scores else "vrmse" if is_fields else "mse"
    copied = (
        scores["divergence_mean"]["copy_last"][-1]
        if score == "divergence"
        else np.mean(scores["baselines"]["copy_last"][score])
    )
    return {
        "score": score,
        "intact": intact.mean(),
        "copy_last": copied,
        "switched_off": sorted(rows, key=lambda row: -row["change"]),
    }


def _off(model: PSViT, part: str | None) -> contextlib.AbstractContextManager[None]:
    if part is None:
        return contextlib.nullcontext()
    if part == _REGISTERS:
        return switches.registers_off(model)
    attention, _, head = part.partition(":")
    return switches.head_off(model, attention, int(head))
