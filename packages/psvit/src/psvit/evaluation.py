"""`evaluate`: scores of free rollouts on held-out clips, beside their baselines."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from psvit._common.errors import InputError, first_line, unknown
from psvit._common.progress import progress_bar
from psvit.checks import check_counts
from psvit.data.sources import Source
from psvit.model.network import PSViT
from psvit.reports.evaluation_page import Example, page
from psvit.rollouts import Trials
from psvit.scoring import fvd
from psvit.scoring.summary import Summary
from psvit.study import Study

_OPENSTL_FRAMES = 10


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
    """Returns the metrics. With `out`, also writes them as metrics.json, and a page.

    Beside `test`, a split named `ood` is scored under that key. `clips` limits each split.
    """
    if protocol not in ("default", "openstl"):
        raise unknown("protocol", protocol, ("default", "openstl"))
    check_counts(steps=steps, context=context, clips=clips)
    with Study.open(
        "evaluate",
        model,
        data,
        out,
        fps=fps,
        axes=axes,
        grey=grey,
        device=device,
        overwrite=overwrite,
    ) as study:
        model = study.model
        is_openstl = protocol == "openstl"
        context = context or (_OPENSTL_FRAMES if is_openstl else model.config.context)
        steps = steps or (_OPENSTL_FRAMES if is_openstl else 50)
        names = [split, "ood"] if split == "test" and "ood" in study.data.splits else [split]
        chosen = {name: study.held_out(name) for name in names}
        study.check(*chosen.values())
        trials = {name: Trials.cut(part, context, steps) for name, part in chosen.items()}
        trials = {name: part.at_most(clips or len(part.clips)) for name, part in trials.items()}
        if is_openstl and trials[split].steps < steps:
            raise InputError(f"The openstl protocol needs clips of {context + steps} frames.")
        network = None if i3d is None else _i3d(Path(i3d), model, trials[split].steps)

        summaries, scores = {}, {}
        for name, part in trials.items():
            summaries[name], scores[name] = _scored(model, part, is_openstl, network)
        metrics = {**study.heading(split=split, protocol=protocol), **scores.pop(split), **scores}
        if study.out:
            examples = _examples(model, trials[split], summaries[split].errors())
            study.write(metrics, page(metrics, examples))
        return metrics


def _scored(
    model: PSViT, trials: Trials, is_openstl: bool, network: torch.nn.Module | None
) -> tuple[Summary, dict[str, Any]]:
    is_fields, device = model.config.output == "linear", model.mean.device
    summary = Summary(trials.context, is_fields=is_fields, full=True, openstl=is_openstl)
    features = None if network is None else fvd.VideoFeatures(network)
    with progress_bar("Rollouts", len(trials.clips)) as advance:
        for truth, predicted, tracks in trials.rolled_out(model):
            if not predicted.isfinite().all():
                raise InputError("The model's rollouts reach NaN or infinity. Try fewer --steps.")
            summary.add(truth, predicted, tracks)
            if features:
                features.add(predicted.to(device), truth[:, trials.context :].to(device))
            advance(len(truth))
    scores = {"context": trials.context, "steps": trials.steps, **summary.metrics()}
    return summary, scores | ({"fvd": features.distance()} if features else {})


def _examples(model: PSViT, trials: Trials, errors: Mapping[int, float]) -> list[Example]:
    ranked = sorted(errors, key=errors.__getitem__)
    picks = {ranked[-1]: "Worst", ranked[0]: "Best", ranked[len(ranked) // 2]: "Median"}
    shown = []
    for index in sorted(picks, key=lambda index: ("Median", "Worst", "Best").index(picks[index])):
        truth, predicted, _ = next(trials.only([index]).rolled_out(model))
        name = Path(trials.clips[index].name).name
        shown.append(Example(picks[index], name, errors[index], truth[0], predicted[0]))
    return shown


def _i3d(path: Path, model: PSViT, steps: int) -> torch.nn.Module:
    if model.config.output == "linear" or steps < fvd.LEAST_FRAMES:
        raise InputError(f"FVD needs pixels, and rollouts of {fvd.LEAST_FRAMES} steps or more.")
    device, size = model.mean.device, model.config.size
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            network: torch.nn.Module = torch.jit.load(str(path), map_location=device).eval()
        fvd.VideoFeatures(network).add(*torch.zeros(2, 1, steps, 1, *size, device=device))
    except (RuntimeError, ValueError, OSError) as error:
        raise InputError(
            f"{path} is not a TorchScript I3D, such as i3d_torchscript.pt: {first_line(error)}"
        ) from error
    return network
