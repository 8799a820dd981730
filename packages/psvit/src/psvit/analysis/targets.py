"""A parameter of the simulation as a probe's target, and the clips on each side of the split."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit._common.errors import InputError, note, unknown
from psvit.data import splitting
from psvit.data.clips import Clip, Data

_LEAST_CLIPS = {"train": 10, "val": 2, "test": 2}


@dataclass(frozen=True)
class Targets:
    """Splits that share no clip: train, val, test, and ood where there is one."""

    parameter: str
    splits: dict[str, list[Clip]]
    mean: float  # of the train split, as is `spread`
    spread: float

    def standardised(self, clips: Sequence[Clip]) -> Tensor:
        values = [(clip.parameters[self.parameter] - self.mean) / self.spread for clip in clips]
        return torch.tensor(values, dtype=torch.float32)


def chosen_parameter(data: Data, name: str | None) -> str:
    """By default the first that has a held-out range, or the only one."""
    known = sorted({name for clip in data.clips() for name in clip.parameters})
    if not known:
        raise InputError(
            "This data stores no parameters. Use a simdata set, or from Python a Dataset whose "
            "items are dicts of `frames` and `parameters`."
        )
    if name is not None and name not in known:
        raise unknown("parameter", name, known)
    held_out = [name for name in data.held_out_parameters if name in known]
    if not (name or held_out or len(known) == 1):
        raise InputError(f"Name one with --parameter: {', '.join(known)}.")
    return name or (held_out or known)[0]


def targets_for(
    data: Data, parameter: str, frames: int, recorded: Mapping[str, Any], seed: int
) -> Targets:
    """`recorded` is the run's split: no clip that trained the model is tested."""
    digests = splitting.Digests()
    found = splitting.for_training(data, frames, digests)
    if "test" not in found:
        raise InputError(f"The data has no test split, only {', '.join(data.splits)}.")
    splits: dict[str, list[Clip]] = {}
    seen: set[str] = set()
    for name in (name for name in ("train", "val", "test", "ood") if name in found):
        seen.update(recorded.get("trained", ()) if name == "test" else ())
        clips = splitting.long_enough(found[name], frames, f"{name} clips")
        splits[name] = [clip for clip in clips if digests.of_clip(clip) not in seen]
        seen.update(map(digests.of_clip, clips))
        if count := len(clips) - len(splits[name]):
            note(f"{count:,} {name} clips are left out, as they trained the model or the probe.")
        _check(splits[name], name, parameter)
    values = np.array([clip.parameters[parameter] for clip in splits["train"]])
    if values.min() == values.max():
        raise InputError(f"{parameter} is {values[0]:g} in every clip. Name another --parameter.")
    # Probes read the clips in chunks, which must not be sorted by the target.
    order = np.random.default_rng(seed).permutation(len(values))
    splits["train"] = [splits["train"][index] for index in order]
    splits = {name: clips for name, clips in splits.items() if clips}
    return Targets(parameter, splits, float(values.mean()), float(values.std()))


def _check(clips: Sequence[Clip], split: str, parameter: str) -> None:
    if len(clips) < (least := _LEAST_CLIPS.get(split, 0)):
        raise InputError(f"A probe needs {least} {split} clips, and has {len(clips)}. Give more.")
    for clip in clips:
        if not math.isfinite(clip.parameters.get(parameter, math.nan)):
            raise InputError(f"{clip.name} has no finite {parameter}. Fill it in, or take it out.")
