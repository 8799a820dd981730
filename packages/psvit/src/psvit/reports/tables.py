"""The headline figures, as rows that the terminal and the page share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

LABELS = {
    "model": "Model",
    "copy_last": "Copy last frame",
    "constant_velocity": "Constant velocity",
    "tracker_floor": "Tracker floor",
    "blank": "Blank frame",
}
Table = list[list[str]]
_MOST_DECIMALS = 7


def cell(value: float | None, style: str = "z.2f") -> str:
    return "-" if value is None else format(value, style)


def column(values: Sequence[float | None], digits: int, sign: str = "") -> list[str]:
    """With `digits` of the largest, and as many decimals for the rest, so that points line up."""
    largest = max((abs(x) for x in values if x and math.isfinite(x)), default=1)
    decimals = max(0, digits - 1 - math.floor(math.log10(largest)))
    style = f".{decimals}f" if decimals <= _MOST_DECIMALS and largest < 1e6 else ".2e"
    return [cell(x, f"{sign}z{style}") for x in values]


def aligned(table: Table) -> Iterator[str]:
    width = max(22, *(len(row[0]) for row in table))
    for label, *cells in table:
        yield f"  {label:<{width}}" + "".join(f"{text:>12}" for text in cells)


def divergence_table(scores: Mapping[str, Any]) -> Table:
    steps = sorted({min(step, scores["steps"]) for step in (1, 10, 20, 50, scores["steps"])})
    rows = [
        [LABELS[name], *(f"{curve[step - 1]:.2f}" for step in steps)]
        for name, curve in scores["divergence"].items()
        if name != "blank"
    ]
    return [["Median divergence, px", *(f"step {step}" for step in steps)], *rows]


def image_table(scores: Mapping[str, Any]) -> Table:
    group = "openstl" if "openstl" in scores else "first_five"
    title = "OpenSTL protocol" if group == "openstl" else f"First {min(5, scores['steps'])} steps"
    guessers = {"model": scores, **scores["baselines"]}
    names = list(scores[group])
    columns = [column([found[group][name] for found in guessers.values()], 4) for name in names]
    rows = zip(map(LABELS.__getitem__, guessers), *columns, strict=True)
    return [[title, *(name.upper() for name in names)], *map(list, rows)]


def tables(scores: Mapping[str, Any]) -> list[Table]:
    return [*([divergence_table(scores)] if "divergence" in scores else []), image_table(scores)]


def remarks(scores: Mapping[str, Any]) -> Iterator[str]:
    if "divergence" in scores:
        horizon = scores["horizon"]
        yield f"{scores['lost']:.1%} of objects are lost by step {scores['steps']}."
        if scores["tracker_lost"]:
            yield f"The tracker loses {scores['tracker_lost']:.1%} in the true frames."
        yield (
            f"The median passes 4 px at step {horizon}."
            if horizon
            else "The median stays within 4 px."
        )
    else:
        yield "The data has no true positions, so divergence is left out."
    if scores.get("fvd") is not None:
        yield f"FVD: {scores['fvd']:.1f}."


def caveats(metrics: Mapping[str, Any]) -> Iterator[str]:
    if not metrics["overlap"]["can_be_checked"]:
        yield (
            "Overlap with the training data could not be checked, so these scores may flatter. "
            "The model, or one that it started from, came without a record of that data, as every "
            "export does."
        )


def splits(metrics: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    if "ood" in metrics:
        return {"In range": metrics, "Out of range": metrics["ood"]}
    split = metrics["settings"]["split"]
    return {"All clips" if split == "all" else f"The {split} split": metrics}


def as_text(metrics: Mapping[str, Any]) -> Iterator[str]:
    for title, scores in splits(metrics).items():
        yield f"{title}: {scores['clips']:,} rollouts after {scores['context']} frames of context"
        for table in tables(scores):
            yield from (*aligned(table), "")
        yield "  " + " ".join(remarks(scores))
    yield from caveats(metrics)
