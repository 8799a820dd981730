"""`compare`: what differs between runs, with intervals that are paired by sentence."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from probes._common.errors import InputError
from probes._common.files import PathLike
from probes.metrics import Bootstrap, Counts, central
from probes.ranking import STATISTICS
from probes.readers.corpora import overlap_remedy
from probes.results import MACRO_F1, MODEL, Result, ResultBuilder, Score, load_result

_NOT_COMPARABLE = ("own loss", "accuracy on visible arcs")
_TASK = ("binary", "label", "function_tags")
_INCIDENTAL = {"weights", "tokenizer", "source", "layers", "controls", "vectors", "causal"}


def compare(run: ResultBuilder, given: Sequence[PathLike | Result]) -> Result:
    results = [own if isinstance(own, Result) else load_result(own) for own in given]
    first, *others = results
    names = [result.model for result in results]
    if len(set(names)) < len(names):
        numbered = enumerate(given, 1)
        names = [f"run {n}" if isinstance(own, Result) else os.fspath(own) for n, own in numbered]
    if len(set(names)) < len(names):
        raise InputError("One run is named twice. Give different runs.")
    run.details["pairs"] = []
    for name, other in zip(names[1:], others, strict=True):
        _check(run, first, other, names[0], name)
        pairs = itertools.product(_scored(first), _scored(other))
        alike = [(a, b) for a, b in pairs if (a.target, a.metric) == (b.target, b.metric)]
        if not alike:
            raise InputError(f"{names[0]} and {name} have no score in common.")
        for before, after in alike:
            _add_change(run, name, before, after, first.arrays[before.key], other.arrays[after.key])
    if overlap := first.data["test"].get("overlap"):
        unit = "images" if first.command == "vision" else "sentences"
        remedy = overlap_remedy(keep=first.keeps_overlap)
        run.notes.append(f"{overlap:,} test {unit} are also in train or dev. {remedy}")
    run.data["test"] = first.data["test"]
    return run.build(names[0], of=first.command, runs=names, keep_overlap=first.keeps_overlap)


def _add_change(
    run: ResultBuilder, name: str, before: Score, after: Score, *arrays: NDArray[Any]
) -> None:
    """Between the two selected layers, and between layers of the same number."""
    target, metric = before.target, before.metric
    if is_selected := before.selected and after.selected:
        run.details["pairs"].append({"name": name, "before": vars(before), "after": vars(after)})
    if len(arrays[0]) > 2:  # no sum over sentences: each row's sentence, label and outputs
        group = arrays[0][0].astype(int)
        resamples = Bootstrap(int(group.max()) + 1, run.seed)
        first, later = (
            resamples.macro_f1(own[2:], own[1], group)
            if metric == MACRO_F1
            else resamples.resampled(STATISTICS[metric], own[2:].T, own[1], group)
            for own in arrays
        )
        (low, high), gain = central(later - first), after.value - before.value
        run.scores.append(Score(target, metric, name, gain, low=low, high=high))
        return
    change = Counts(*arrays[1]) - Counts(*arrays[0])
    if is_selected:
        run.add(target, metric, name, change)
    if before.layer is not None and before.layer == after.layer:
        run.add(target, metric, name, change, layer=before.layer, selected=False)


def _scored(result: Result) -> list[Score]:
    """Not the lower ranks, nor scores whose denominator depends on the model."""
    top_rank = result.best("distance").variant if result.command == "structure" else None
    scores = (s for s in result.rows(condition=MODEL) if top_rank in (None, s.variant))
    return [s for s in scores if s.key in result.arrays and s.metric not in _NOT_COMPARABLE]


def _check(run: ResultBuilder, first: Result, other: Result, first_name: str, name: str) -> None:
    both = f"{first_name} and {name}"
    if first.command != other.command:
        raise InputError(f"{both} come from different commands: {first.command}, {other.command}.")
    if first.command == "steer":
        raise InputError(f"{both} come from `steer`, whose replies cannot be paired.")
    is_paired = first.data["test"]["digest"] == other.data["test"]["digest"]
    if not is_paired and first.keeps_overlap != other.keeps_overlap:
        keeper, leaver = (first_name, name) if first.keeps_overlap else (name, first_name)
        raise InputError(
            f"{both} were scored on different test data, so they cannot be paired. {keeper} kept "
            f"what test shares with train and dev, and {leaver} did not. Run {keeper} again, or "
            f"{leaver} with --keep-overlap."
        )
    if not is_paired:
        raise InputError(
            f"{both} were scored on different test data ({first.data['test']['path']} and "
            f"{other.data['test']['path']}), so they cannot be paired. If the files are the same, "
            "one run skipped long sentences, drew another split, or left out other overlap with "
            "train and dev (--keep-overlap leaves out none)."
        )
    shared = sorted(first.settings.keys() & other.settings.keys() - _INCIDENTAL - {"keep_overlap"})
    changed = [key for key in shared if first.settings[key] != other.settings[key]]
    if tasks := [key for key in changed if key in _TASK]:
        raise InputError(f"{both} predict different labels: they differ in {tasks[0]}.")
    changed += ["keep_overlap"] * (first.keeps_overlap != other.keeps_overlap)
    changed += [
        f"{split} data"
        for split, own in first.data.items()
        if own["digest"] != other.data.get(split, own)["digest"]
    ]
    if changed:
        run.notes.append(f"{both} also differ in: {', '.join(changed)}.")
    if first.settings.get("weights", 0) == other.settings.get("weights", 1):
        run.notes.append(f"{both} have identical weights.")
