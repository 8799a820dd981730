"""The headline figures, as rows that the terminal and the page share."""

from collections.abc import Iterator, Mapping
from typing import Any

LABELS = {
    "model": "Model",
    "copy_last": "Copy last frame",
    "constant_velocity": "Constant velocity",
    "tracker_floor": "Tracker floor",
    "blank": "Blank frame",
}
Table = list[list[str]]


def cell(value: float | None, style: str = "z.2f") -> str:
    return "-" if value is None else format(value, style)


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
    rows = [
        [LABELS[g], *(f"{found[group][n]:.4g}" for n in names)] for g, found in guessers.items()
    ]
    return [[title, *(name.upper() for name in names)], *rows]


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


def splits(metrics: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    if "ood" in metrics:
        return {"In range": metrics, "Out of range": metrics["ood"]}
    return {
        f"The {metrics['settings']['split']} split".replace("The all split", "All clips"): metrics
    }


def as_text(metrics: Mapping[str, Any]) -> Iterator[str]:
    for title, scores in splits(metrics).items():
        yield f"{title}: {scores['clips']:,} rollouts after {scores['context']} frames of context"
        for table in tables(scores):
            yield from (*aligned(table), "")
        yield "  " + " ".join(remarks(scores))
