"""Rolling a model out over held-out clips, and scoring it beside its baselines."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit import checkpoint, metrics
from psvit._common.errors import InputError, first_line, note
from psvit._common.progress import progress_bar
from psvit.config import PSViTConfig
from psvit.data import splitting
from psvit.data.alignment import aligned
from psvit.data.clips import UNSPLIT, Clip, Data, Tracks, Transform
from psvit.data.settings import check_fields
from psvit.data.sources import Source, open_source, source_name
from psvit.model import PSViT
from psvit.scores import Climatology, Scores, foreseeable

# Frames, and the model's other arguments for them: actions and constant fields.
Batch = tuple[Tensor, dict[str, Tensor]]
NOT_FINITE = "The model's rollouts reach NaN or infinity. Try fewer --steps."
_OPENSTL_FRAMES, _FVD_FRAMES = 10, 9
_ROLLOUT_TOKENS, _ROLLOUT_VALUES, _WINDOW_TOKENS = 2048, 2**25, 4096  # in a batch
# Without true positions and with fewer clips than this, a long clip gives several rollouts.
_FEW_CLIPS = 20


class Setup:
    """A model and the data to test it on: what `evaluate` and each analysis start from."""

    def __init__(
        self,
        model: PSViT | str | Path,
        source: Source,
        device: str | torch.device,
        grey: bool,
        fps: float | None = None,
        axes: str | None = None,
    ) -> None:
        self._run: dict[str, Any] = {}  # empty for a model that came without its folder
        if not isinstance(model, PSViT):
            folder = checkpoint.model_folder(model)
            model, self._run = checkpoint.load(folder, device=device), checkpoint.read_run(folder)
        self.model, self.config, self._grey = model.eval(), model.config, grey
        self.transform, self.recorded_split = Transform.of(model.config), self._run.get("split", {})
        self._data_name = source_name(source)
        self.data = open_source(source, fps=checkpoint.frame_rate(self._run, fps), axes=axes)
        self.data = aligned(self.data, self.config.extent)
        if self.data.is_sequential:
            self.data = Data({UNSPLIT: self.data.splits["val"]})
            note(f"Only the first {len(self.data.clips())} clips of a stream are scored.")

    def held_out(self, *splits: str) -> list[list[Clip]]:
        """The clips of each split that did not train the model, checked."""
        recorded, fields = self.recorded_split, self.config.fields
        parts = [splitting.for_evaluation(self.data, name, recorded, fields) for name in splits]
        self.check(*parts)
        return parts

    def check(self, *parts: Sequence[Clip]) -> None:
        clips = [clip for part in parts for clip in part]
        self.transform.check(clips, may_drop_colour=self._grey)
        check_fields(clips, self.config)

    def windows(self, clips: Sequence[Clip], start: int, length: int) -> Iterator[Batch]:
        """Batches of the same frames of each clip, on the model's device."""
        size = max(1, _WINDOW_TOKENS // (length * math.prod(self.config.grid())))
        for first in range(0, len(clips), size):
            batch, device = clips[first : first + size], self.model.mean.device
            conditions = self.transform.conditions(batch, start, start + length)
            frames = self.transform.stack(batch, start, start + length)
            yield frames.to(device), {name: x.to(device) for name, x in conditions.items()}

    def heading(self, **settings: object) -> dict[str, Any]:
        """What every metrics.json begins with."""
        progress = self._run.get("progress", {})
        return {
            "settings": {**settings, "data": self._data_name},
            "model": asdict(self.config),
            "overlap": {"can_be_checked": splitting.is_whole(self.recorded_split)},
            "training": {
                "parameters": sum(weight.numel() for weight in self.model.parameters()),
                "steps": progress.get("step"),
                "minutes": progress["seconds"] / 60 if progress else None,
                "seed": self._run.get("recipe", {}).get("seed"),
            },
        }


@dataclass(frozen=True)
class Example:
    rank: str
    name: str
    error: float
    truth: Tensor  # with the context
    predicted: Tensor
    origin: Any  # of a clip from xarray, with its coordinates


def score(
    setup: Setup,
    split: str,
    protocol: str,
    i3d: str | Path | None,
    context: int | None = None,
    steps: int | None = None,
    clips: int | None = None,
) -> tuple[dict[str, Any], Iterator[Example]]:
    """The metrics, and examples for the page, which are rolled out only if they are asked for."""
    model, is_openstl = setup.model, protocol == "openstl"
    context = context or (_OPENSTL_FRAMES if is_openstl else model.config.context)
    steps = steps or (_OPENSTL_FRAMES if is_openstl else 50)
    names = [split, "ood"] if split == "test" and "ood" in setup.data.splits else [split]
    parts = [Rollouts.cut(part, context, steps).at_most(clips) for part in setup.held_out(*names)]
    if is_openstl and parts[0].steps < steps:
        raise InputError(f"The openstl protocol needs clips of {context + steps} frames.")
    network = None if i3d is None else _load_i3d(i3d, model, parts[0].steps)
    results = [_scored(setup, part, is_openstl, network) for part in parts]
    found, errors = results[0]
    if len(results) > 1:
        found["ood"] = results[1][0]
    heading = setup.heading(split=split, protocol=protocol)
    return heading | found, _examples(model, parts[0], errors)


def _scored(
    setup: Setup, rollouts: "Rollouts", is_openstl: bool, i3d: torch.nn.Module | None
) -> tuple[dict[str, Any], dict[int, float]]:
    model, config, context, features = setup.model, setup.config, rollouts.context, []
    is_fields = config.output == "linear"
    scores = Scores(context, is_fields=is_fields, full=True, openstl=is_openstl)
    climatology = Climatology(setup.data, rollouts.clips, context) if is_fields else None
    with progress_bar("Rollouts", len(rollouts.clips)) as advance:
        for clip, transform, truth, predicted, tracks in rollouts.each(model):
            usual = climatology.frames(transform, clip, context)[None] if climatology else None
            scores.add(truth[None], predicted[None], [tracks], usual)
            if i3d is not None:
                pair = torch.stack([predicted, truth[context:]]).to(model.mean.device)
                features.append([metrics.i3d_features(i3d, frames) for frames in pair])
            advance(1)
    found = {"context": context, "steps": rollouts.steps, **scores.metrics()}
    if is_fields:
        variables = rollouts.clips[0].variables
        names = config.fields or variables.names or [f"channel {c}" for c in range(config.channels)]
        units = dict(zip(config.fields, config.units, strict=False))
        units |= {name: x for name, x in zip(variables.names, variables.units, strict=False) if x}
        each = {n: {"units": units.get(n, ""), **scores.of_channel(c)} for c, n in enumerate(names)}
        found["variables"] = each
    if features:
        ours, true = (np.array(rows) for rows in zip(*features, strict=True))
        found["fvd"] = metrics.frechet_distance(ours, true) if len(true) > 1 else None
    return found, scores.errors()


def _examples(model: PSViT, rollouts: "Rollouts", errors: Mapping[int, float]) -> Iterator[Example]:
    ranked, shown = sorted(errors, key=errors.__getitem__), set()
    for rank, index in (("Median", len(ranked) // 2), ("Worst", -1), ("Best", 0)):
        if (index := ranked[index]) not in shown:
            shown.add(index)
            clip = rollouts.clips[index]
            _, _, truth, predicted, _ = next(replace(rollouts, clips=[clip]).each(model))
            yield Example(rank, Path(clip.name).name, errors[index], truth, predicted, clip.origin)


def _load_i3d(path: str | Path, model: PSViT, steps: int) -> torch.nn.Module:
    if model.config.output == "linear" or steps < _FVD_FRAMES:
        raise InputError(f"FVD needs pixels, and rollouts of {_FVD_FRAMES} steps or more.")
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            network: torch.nn.Module = torch.jit.load(str(path), model.mean.device).eval()
        metrics.i3d_features(network, model.mean.new_zeros(steps, 1, *model.config.size))
    except (RuntimeError, ValueError, OSError) as error:
        problem = f"{path} is not a TorchScript I3D, such as i3d_torchscript.pt"
        raise InputError(f"{problem}: {first_line(error)}") from error
    return network


def batch_size(config: PSViTConfig, frames: int) -> int:
    """How many rollouts of so many frames go together."""
    values = frames * config.channels * math.prod(config.size)
    return max(1, min(_ROLLOUT_TOKENS // math.prod(config.grid()), _ROLLOUT_VALUES // values))


@dataclass(frozen=True)
class Rollouts:
    """The rollouts to make: clips of `context + steps` frames, which do not overlap."""

    clips: list[Clip]
    context: int
    steps: int

    @staticmethod
    def cut(clips: Sequence[Clip], context: int, steps: int, *, quiet: bool = False) -> "Rollouts":
        """Where most clips are too short for `steps`, the rollouts are as long as they allow."""
        lengths = sorted(clip.length for clip in splitting.long_enough(clips, context + 1, "clips"))
        allowed = min(steps, lengths[(len(lengths) - 1) // 2] - context)
        span = context + allowed
        kept = [clip for clip in clips if clip.length >= span]
        if allowed < steps and not quiet:
            note(f"The clips allow {allowed} of the {steps} steps after a context of {context}.")
        if len(kept) < len(lengths) and not quiet:
            note(f"{len(lengths) - len(kept):,} clips of under {span} frames are left out.")
        parts = [
            replace(clip, start=clip.start + part * span, length=span)
            for clip in kept
            for part in range(1 if clip.tracks or len(kept) >= _FEW_CLIPS else clip.length // span)
        ]
        return Rollouts(parts, context, allowed)

    def at_most(self, count: int | None) -> "Rollouts":
        total = len(self.clips)
        count = min(count or total, total)
        return replace(self, clips=[self.clips[i * total // count] for i in range(count)])

    def batches(self, model: PSViT) -> Iterator[tuple[Batch, list[Tracks | None]]]:
        """The true clips, and their tracks."""
        config, span = model.config, self.context + self.steps
        transform, size = Transform.of(config), batch_size(config, span)
        for first in range(0, len(self.clips), size):
            batch = self.clips[first : first + size]
            truth = transform.stack(batch, 0, span), transform.conditions(batch, 0, span)
            yield truth, [transform.tracks(clip, span) for clip in batch]

    def predicted(self, model: PSViT, truth: Batch) -> Tensor:
        device = model.mean.device
        conditions: dict[str, Any] = {name: x.to(device) for name, x in truth[1].items()}
        given = truth[0][:, : self.context].to(device)
        return model.rollout(given, self.steps, **conditions).float().cpu()

    def run(self, model: PSViT) -> Iterator[tuple[Tensor, Tensor, list[Tracks | None]]]:
        """Batches of the true clips, their predicted ends, and their tracks."""
        for truth, tracks in self.batches(model):
            yield truth[0], self.predicted(model, truth), tracks

    def each(self, model: PSViT) -> Iterator[tuple[Clip, Transform, Tensor, Tensor, Tracks | None]]:
        """The same, a clip at a time. Fields come on their own grid, as `predict` returns them."""
        fitted = Transform.of(model.config)
        rows = (row for batch in self.run(model) for row in zip(*batch, strict=True))
        for clip, (truth, predicted, tracks) in zip(self.clips, rows, strict=True):
            if not (predicted.isfinite() | foreseeable(truth, self.context).isnan()).all():
                raise InputError(NOT_FINITE)
            transform = fitted
            if fitted.is_fields and not fitted.crop and clip.shape[1:] != fitted.size:
                transform = fitted.unresized(clip)
                truth = transform.read(clip, 0, clip.length)
                predicted = fitted.restorer(truth[: self.context])(predicted)
            yield clip, transform, truth, predicted, tracks
