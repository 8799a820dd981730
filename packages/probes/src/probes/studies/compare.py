"""What differs between runs, sentence by sentence."""

import os
from collections.abc import Sequence

from probes._common.errors import InputError, check_at_least
from probes._common.files import PathLike
from probes._common.output import optional_folder
from probes.method.scoring import Bootstrap, Ints, Tally, central
from probes.readers.overlap import fate
from probes.reports.publishing import publish
from probes.results import MACRO_F1, MODEL, RESULT_FILES, Result, Score, load_result
from probes.studies.ledger import Ledger

_TASK = ("binary", "label", "function_tags")
_INCIDENTAL = {"weights", "tokenizer", "source", "layers", "controls", "vectors", "causal"}


def compare(
    runs: Sequence[PathLike | Result],
    *,
    out: PathLike | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Result:
    """Each later run minus the first: at their selected layers, and at each layer that both have.

    A score's value is the difference, and its condition is the later run's name.
    """
    if isinstance(runs, str) or len(runs) < 2:
        raise InputError(
            "Give two runs or more: the --out folders of one command on the same data."
        )
    check_at_least(0, seed=seed)
    with optional_folder(out, "compare", RESULT_FILES, inputs=runs, overwrite=overwrite) as folder:
        ledger = Ledger(seed)
        first, *others = results = [
            run if isinstance(run, Result) else load_result(run) for run in runs
        ]
        names = [result.model for result in results]
        if len(set(names)) < len(names):
            names = [
                f"run {n}" if isinstance(r, Result) else os.fspath(r) for n, r in enumerate(runs, 1)
            ]
        if len(set(names)) < len(names):
            raise InputError("One run is named twice. Give different runs.")
        ledger.details["pairs"] = []
        for name, other in zip(names[1:], others, strict=True):
            _check(ledger, first, other, names[0], name)
            pairs = [(a, b) for a in _scored(first) for b in _scored(other) if _are_alike(a, b)]
            if not pairs:
                raise InputError(f"{names[0]} and {name} have no score in common.")
            for before, after in pairs:
                arrays = first.arrays[before.key], other.arrays[after.key]
                if is_selected := before.selected and after.selected:
                    ledger.details["pairs"].append(
                        {"name": name, "before": vars(before), "after": vars(after)}
                    )
                if before.metric == MACRO_F1:
                    low, high = _macro_f1_interval(*arrays, seed)
                    gain = after.value - before.value
                    ledger.scores.append(
                        Score(before.target, MACRO_F1, name, gain, low=low, high=high)
                    )
                    continue
                change = Tally(*arrays[1]) - Tally(*arrays[0])
                if is_selected:
                    ledger.add(before.target, before.metric, name, change)
                if before.layer is not None and before.layer == after.layer:
                    ledger.add(
                        before.target,
                        before.metric,
                        name,
                        change,
                        layer=before.layer,
                        selected=False,
                    )
        if overlap := first.data["test"].get("overlap"):
            unit = "images" if first.command == "vision" else "sentences"
            done = fate(keep=first.keeps_overlap)
            ledger.notes.append(f"{overlap:,} test {unit} are also in train or dev. {done}")
        settings = {"of": first.command, "runs": names, "keep_overlap": first.keeps_overlap}
        return publish(
            ledger.result("compare", names[0], {"test": first.data["test"]}, settings), folder
        )


def _macro_f1_interval(before: Ints, after: Ints, seed: int) -> tuple[float, float]:
    resamples = Bootstrap(int(before[0].max()) + 1, seed)
    first, later = (resamples.macro_f1(own[2:], own[1], own[0]) for own in (before, after))
    return central(later - first)


def _scored(result: Result) -> list[Score]:
    """Not the lower ranks, nor scores whose denominator depends on the model."""
    top_rank = result.best("distance").variant if result.command == "structure" else None
    return [
        score
        for score in result.rows(condition=MODEL)
        if top_rank in (None, score.variant)
        if score.key in result.arrays
        and score.metric not in ("own loss", "accuracy on visible arcs")
    ]


def _are_alike(one: Score, other: Score) -> bool:
    return (one.target, one.metric) == (other.target, other.metric)


def _check(ledger: Ledger, first: Result, other: Result, first_name: str, name: str) -> None:
    both = f"{first_name} and {name}"
    if first.command != other.command:
        raise InputError(
            f"{both} come from different commands: {first.command} and {other.command}."
        )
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
        if own["digest"] != other.data[split]["digest"]
    ]
    if changed:
        ledger.notes.append(f"{both} also differ in: {', '.join(changed)}.")
    if first.settings.get("weights", 0) == other.settings.get("weights", 1):
        ledger.notes.append(f"{both} have identical weights.")
