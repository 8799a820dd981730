"""Rolling a model out over held-out clips, and scoring it beside its baselines."""

import math
import warnings
from collections import defaultdict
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
from psvit.data import splitting
from psvit.data.clips import UNSPLIT, Array, Clip, Data, Tracks, Transform
from psvit.data.sources import Source, open_source, source_name
from psvit.model import PSViT

NOT_FINITE = "The model's rollouts reach NaN or infinity. Try fewer --steps."
HORIZON_PIXELS = 4
_OPENSTL_FRAMES, _FVD_FRAMES, _FIRST_STEPS = 10, 9, 5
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
        if self.data.is_sequential:
            self.data = Data({UNSPLIT: self.data.splits["val"]})
            note(f"Only the first {len(self.data.clips())} clips of a stream are scored.")

    def held_out(self, *splits: str) -> list[list[Clip]]:
        """The clips of each split that did not train the model, checked."""
        parts = [splitting.for_evaluation(self.data, name, self.recorded_split) for name in splits]
        self.check(*parts)
        return parts

    def check(self, *parts: Sequence[Clip]) -> None:
        self.transform.check([clip for part in parts for clip in part], may_drop_colour=self._grey)

    def windows(self, clips: Sequence[Clip], start: int, length: int) -> Iterator[Tensor]:
        """Batches of the same frames of each clip, on the model's device."""
        size = max(1, _WINDOW_TOKENS // (length * math.prod(self.config.grid())))
        for first in range(0, len(clips), size):
            batch = self.transform.stack(clips[first : first + size], start, start + length)
            yield batch.to(self.model.mean.device)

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
    results = [_scored(model, part, is_openstl, network) for part in parts]
    found, errors = results[0]
    if len(results) > 1:
        found["ood"] = results[1][0]
    heading = setup.heading(split=split, protocol=protocol)
    return heading | found, _examples(model, parts[0], errors)


def _scored(
    model: PSViT, rollouts: "Rollouts", is_openstl: bool, i3d: torch.nn.Module | None
) -> tuple[dict[str, Any], dict[int, float]]:
    context, is_fields, features = rollouts.context, model.config.output == "linear", []
    scores = Scores(context, is_fields=is_fields, full=True, openstl=is_openstl)
    with progress_bar("Rollouts", len(rollouts.clips)) as advance:
        for truth, predicted, tracks in rollouts.run(model):
            if not predicted.isfinite().all():
                raise InputError(NOT_FINITE)
            scores.add(truth, predicted, tracks)
            if i3d is not None:
                pairs = torch.stack([predicted, truth[:, context:]], dim=1).to(model.mean.device)
                features += [[metrics.i3d_features(i3d, clip) for clip in pair] for pair in pairs]
            advance(len(truth))
    found = {"context": context, "steps": rollouts.steps, **scores.metrics()}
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
            truth, predicted, _ = next(replace(rollouts, clips=[clip]).run(model))
            yield Example(rank, Path(clip.name).name, errors[index], truth[0], predicted[0])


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

    def batches(self, model: PSViT) -> Iterator[tuple[Tensor, list[Tracks | None]]]:
        """The true clips, and their tracks."""
        config, span = model.config, self.context + self.steps
        transform, values = Transform.of(config), span * config.channels * math.prod(config.size)
        size = max(1, min(_ROLLOUT_TOKENS // math.prod(config.grid()), _ROLLOUT_VALUES // values))
        for first in range(0, len(self.clips), size):
            batch = self.clips[first : first + size]
            yield transform.stack(batch, 0, span), [transform.tracks(c, span) for c in batch]

    def predicted(self, model: PSViT, truth: Tensor) -> Tensor:
        given = truth[:, : self.context].to(model.mean.device)
        return model.rollout(given, self.steps).float().cpu()

    def run(self, model: PSViT) -> Iterator[tuple[Tensor, Tensor, list[Tracks | None]]]:
        """Batches of the true clips, their predicted ends, and their tracks."""
        for truth, tracks in self.batches(model):
            yield truth, self.predicted(model, truth), tracks


class Scores:
    """Of many rollouts, batch by batch. Only `full` has the baselines, SSIM and PSNR."""

    def __init__(self, context: int, *, is_fields: bool, full: bool, openstl: bool = False) -> None:
        self._context, self._is_fields = context, is_fields
        self._full, self._openstl, self._clips = full, openstl, 0
        # By the model or a baseline; then by the score's name, or by the clip.
        self._images: dict[tuple[str, str], list[Array]] = defaultdict(list)
        self._paths: dict[str, dict[int, metrics.Divergence]] = defaultdict(dict)

    def add(self, truth: Tensor, predicted: Tensor, tracks: Sequence[Tracks | None]) -> None:
        """`truth` is (B, context + steps, C, H, W), and `predicted` its last `steps` frames."""
        for clip, rollout, track in zip(truth, predicted, tracks, strict=True):
            guesses = {"model": rollout}
            if self._full:
                guesses["copy_last"] = clip[self._context - 1].expand_as(rollout)
                guesses["blank"] = torch.zeros_like(rollout)
            for method, guess in guesses.items():
                for name, values in self._image_scores(guess, clip[self._context :]).items():
                    self._images[method, name].append(values.numpy())
            if track and (scorer := metrics.ClipScorer(clip.numpy(), track, self._context)).objects:
                self._paths["model"][self._clips] = scorer.of_frames(rollout.numpy())
                for method, path in scorer.baselines().items() if self._full else ():
                    self._paths[method][self._clips] = path
            self._clips += 1

    def errors(self) -> dict[int, float]:
        """By clip: its divergence at the last step, or else its mean error. Lower is better."""
        if self._paths:
            return {clip: float(path.running[-1]) for clip, path in self._paths["model"].items()}
        errors = self._images["model", "vrmse" if self._is_fields else "mse"]
        return {clip: float(values.mean()) for clip, values in enumerate(errors)}

    def metrics(self) -> dict[str, Any]:
        images: dict[str, dict[str, Any]] = defaultdict(dict)
        for (method, name), rows in self._images.items():
            by_step = np.mean(rows, axis=0, dtype=float)
            if name.startswith("openstl_"):
                images[method].setdefault("openstl", {})[name.partition("_")[2]] = by_step.mean()
            else:
                images[method][name] = by_step.tolist()
                images[method].setdefault("first_five", {})[name] = by_step[:_FIRST_STEPS].mean()
        divergence, ours = self._divergence() if self._paths else {}, images.pop("model")
        return {"clips": self._clips, **divergence, **ours, "baselines": dict(images)}

    def _divergence(self) -> dict[str, Any]:
        medians, means, lost = {}, {}, {}
        for method, by_clip in self._paths.items():
            paths = by_clip.values()
            medians[method] = np.median([path.running for path in paths], axis=0).tolist()
            means[method] = np.mean([path.running for path in paths], axis=0).tolist()
            lost[method] = np.sum([p.lost for p in paths], axis=0) / sum(p.objects for p in paths)
        beyond = (step for step, px in enumerate(medians["model"], 1) if px > HORIZON_PIXELS)
        return {
            "divergence": medians,
            "divergence_mean": means,
            "lost": float(lost["model"][-1]),
            "lost_by_step": lost["model"].tolist(),
            **({"tracker_lost": float(lost["tracker_floor"][-1])} if self._full else {}),
            "horizon": next(beyond, None),
        }

    def _image_scores(self, guess: Tensor, truth: Tensor) -> dict[str, Tensor]:
        errors = {"mse": (guess - truth) ** 2, "l1": (guess - truth).abs()}
        scores = {name: metrics.mean_over_frame(error) for name, error in errors.items()}
        if self._openstl:
            scores["openstl_mse"] = scores["mse"] * truth[0].numel()
            scores["openstl_mae"] = scores["l1"] * truth[0].numel()
            scores["openstl_ssim"] = metrics.openstl_ssim(guess, truth)
            scores["openstl_psnr"] = metrics.psnr(guess, truth)
        if self._is_fields:
            scores["vrmse"] = metrics.vrmse(guess, truth)
            guess, truth = (metrics.in_range_of(x, truth) for x in (guess, truth))
        if self._full:
            scores |= {"ssim": metrics.ssim(guess, truth), "psnr": metrics.psnr(guess, truth)}
        return scores
