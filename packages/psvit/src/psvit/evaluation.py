"""`evaluate`: scores of free rollouts on held-out clips, beside their baselines."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from psvit import files, storage
from psvit.data.clips import UNSPLIT, Data
from psvit.data.framing import Framing
from psvit.data.sources import Source, open_source, source_name
from psvit.data.splitting import for_evaluation
from psvit.errors import InputError, first_line, unknown
from psvit.model.network import PSViT
from psvit.notes import note
from psvit.progress import progress_bar
from psvit.reports.evaluation_page import Example, page
from psvit.rollouts import Trials
from psvit.scoring import fvd
from psvit.scoring.summary import Summary

RESULTS = ("metrics.json", "index.html")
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
    for name, value in {"steps": steps, "context": context, "clips": clips}.items():
        if value is not None and value < 1:
            raise InputError(f"{name} must be 1 or more, not {value}.")
    if out is not None:
        files.check_folder(Path(out), overwrite=overwrite)
    model, run = _model_and_run(model, device)
    is_openstl = protocol == "openstl"
    context = context or (_OPENSTL_FRAMES if is_openstl else model.config.context)
    steps = steps or (_OPENSTL_FRAMES if is_openstl else 50)
    found = open_source(data, fps=fps or run.get("inputs", {}).get("fps"), axes=axes)
    if found.is_sequential:
        found = Data({UNSPLIT: found.splits["val"]})
        note(f"Of a stream, the first {len(found.clips())} clips are scored.")
    names = [split, "ood"] if split == "test" and "ood" in found.splits else [split]
    chosen = {name: for_evaluation(found, name, run.get("split", {})) for name in names}
    every = [clip for part in chosen.values() for clip in part]
    Framing.of(model.config).check(every, may_drop_colour=grey)
    trials = {name: Trials.cut(part, context, steps) for name, part in chosen.items()}
    trials = {name: part.at_most(clips or len(part.clips)) for name, part in trials.items()}
    if is_openstl and trials[split].steps < steps:
        raise InputError(f"The openstl protocol needs clips of {context + steps} frames.")
    network = None if i3d is None else _i3d(Path(i3d), model, trials[split].steps)

    summaries, scores = {}, {}
    for name, part in trials.items():
        summaries[name], scores[name] = _scored(model, part, is_openstl, network)
    metrics = {
        "settings": {"split": split, "protocol": protocol, "data": source_name(data)},
        "model": dataclasses.asdict(model.config),
        "training": _budget(run, model),
        **scores.pop(split),
        **scores,
    }
    if out is not None:
        html = page(metrics, _examples(model, trials[split], summaries[split].errors()))
        files.claim(Path(out), RESULTS, overwrite=overwrite)
        files.write_json(Path(out, RESULTS[0]), metrics)
        files.write_bytes(Path(out, RESULTS[1]), html.encode(errors="backslashreplace"))
    return metrics


def _model_and_run(
    model: PSViT | str | Path, device: str | torch.device
) -> tuple[PSViT, dict[str, Any]]:
    if isinstance(model, PSViT):
        return model.eval(), {}
    folder = storage.model_folder(model)
    return storage.load(folder, device=device), storage.read_run(folder)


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


def _budget(run: Mapping[str, Any], model: PSViT) -> dict[str, Any]:
    progress = run.get("progress", {})
    return {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "steps": progress.get("step"),
        "minutes": progress["seconds"] / 60 if progress else None,
        "seed": run.get("recipe", {}).get("seed"),
    }
