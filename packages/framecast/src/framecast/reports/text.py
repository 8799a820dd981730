"""Results in words, for the terminal and the pages."""

from collections.abc import Iterator, Mapping
from typing import Any

from framecast._common.errors import printable

_NAMES = {
    "accuracy": "Accuracy, %",
    "macro_f1": "Macro F1, %",
    "iou": "IoU",
    "psnr": "PSNR, dB",
    "ssim": "SSIM",
    "colourfulness": "Colourfulness",
    "cdc": "CDC",
}


def figure(value: float) -> str:
    return f"{value:.1f}" if abs(value) > 1 else f"{value:.3f}" if value else "0"


def with_unit(name: str, value: float) -> str:
    unit = _NAMES.get(name, "").partition(", ")[2]
    return f"{figure(value)}{unit if unit == '%' else f' {unit}'}".strip()


def scored(name: str, value: float) -> str:
    return f"{_NAMES.get(name, name).partition(', ')[0]} {with_unit(name, value)}"


def examples(count: int) -> str:
    return f"{count:,} example{'s' * (count != 1)}"


def score_rows(metrics: Mapping[str, Any]) -> list[list[str]]:
    scorers = metrics, metrics["baseline"], metrics["ceiling"]
    rows = [[_NAMES.get(n, n), *(figure(s[n]) for s in scorers)] for n in metrics["ceiling"]]
    return [["", "Model", "Baseline", "Ceiling"], *rows]


def verdict(metrics: Mapping[str, Any]) -> str:
    if metrics["verdict"] != "unsure":
        return f"The model is {metrics['verdict']} than {metrics['baseline']['name']}."
    if missing := metrics["missing_baseline"]:
        return (
            f"The model was not compared with {missing}, which its files do not hold. Give "
            "`evaluate` the finished run, or data that has the training examples too."
        )
    return f"The model does not beat {metrics['baseline']['name']} by more than chance."


def selection_rows(metrics: Mapping[str, Any]) -> list[list[str]]:
    """About five points of the curve."""
    curve = metrics["confidence"]["curve"]
    rows = [
        [f"{x['min_confidence']:g}", f"{100 * x['answered']:.0f}", f"{x['accuracy']:.1f}"]
        for x in curve[:: 1 + (len(curve) - 1) // 5]
    ]
    return [["--min-confidence", "Answered, %", "Right, %"], *rows]


def remarks(metrics: Mapping[str, Any]) -> Iterator[str]:
    overlap, training, main = metrics["overlap"], metrics["training"], metrics["main"]
    for other in metrics["baselines"]:
        if other != metrics["baseline"]:
            yield f"A weaker baseline, {other['name']}, scores {with_unit(main, other[main])}."
    if metrics["confidence"]:
        yield f"The confidences' expected calibration error is {metrics['confidence']['ece']:.3f}."
    yield f"Unreadable answers: {metrics['unreadable']:.1%} of {examples(metrics['examples'])}."
    for kind, count in metrics["changes"].items():
        yield f"With {kind}: {examples(count)}."
    if overlap["left_out"]:
        yield f"Left out, as seen in training or validation: {examples(overlap['left_out'])}."
    if overlap["sharing_a_group"]:
        yield f"From a video or a group seen in training: {examples(overlap['sharing_a_group'])}."
    if training["steps"]:
        yield (
            f"{training['parameters']:,} parameters, trained for {training['steps']:,} steps in "
            f"{training['minutes']:.1f} minutes."
        )


def caveats(metrics: Mapping[str, Any]) -> Iterator[str]:
    if not metrics["overlap"]["can_be_checked"]:
        yield (
            "Overlap with the training data could not be checked, so these scores may be too high. "
            "The model, or one that it started from, came without a record of its examples, as "
            "every export does."
        )


def evaluation_lines(metrics: Mapping[str, Any]) -> Iterator[str]:
    yield f"{metrics['task']} on {metrics['settings']['data']}"
    for name, *cells in score_rows(metrics):
        yield f"{name:<16}" + "".join(f"{cell:>13}" for cell in cells)
    yield verdict(metrics)
    yield from remarks(metrics)
    yield from caveats(metrics)


def preview_lines(results: Mapping[str, Any]) -> Iterator[str]:
    sizes, frames, words = results["examples"], results["frames"], results["vocabulary"]
    yield "Examples: " + ", ".join(f"{count:,} {name}" for name, count in sizes.items()) + "."
    yield f"Frames in the longest clip: {frames['input']} given, and {frames['answer']} to draw."
    if words:
        yield f"{len(words):,} answers: {', '.join(words[:20])}{', ...' if words[20:] else '.'}"
    for kind, counts in results["changes"].items():
        shares = [f"{n:,} {name} ({n / sizes[name]:.0%})" for name, n in counts.items()]
        yield f"With {kind}: {', '.join(shares)}."
    if not results["changes"]:
        yield "Nothing is truncated."
    scores = (scored(name, value) for name, value in results["ceiling"].items())
    yield f"Ceiling (the test score for drawing perfectly): {'; '.join(scores)}."
    (_, name), (main, value) = results["baseline"].items()
    yield f"To beat: {name}, with {scored(main, value)} on validation."


def training_lines(run: Any, baselines: Mapping[str, tuple[str, float]]) -> Iterator[str]:
    """`baselines` has the name and the validation score of each task's plain classifier."""
    budget = f"{run.steps:,} steps in {run.minutes:.1f} minutes"
    yield f"Trained {run.parameters:,} parameters for {budget}."
    yield f"{run.folder} keeps step {run.best_step:,}, the best on validation:"
    best = next(row for row in run.history if row["step"] == run.best_step)
    for key, value in best.items():
        task, _, name = key.rpartition("/")
        if task:
            rival, score = baselines.get(task, ("", 0))
            against = f", against {with_unit(name, score)} for {rival}" * bool(rival)
            yield f"  {task}: {scored(name, value)}{against}"


def answer_lines(answers: Any, least: float, *, is_table: bool) -> Iterator[str]:
    """A table's answers come with their confidence and their record."""
    import numpy as np  # --help does without it

    for answer, chance, record in zip(answers, answers.confidence, answers.records, strict=True):
        if isinstance(answer, np.ndarray) and answer.ndim == 4:
            lines = [f"{len(answer)} frames. --out FILE.gif saves them."]
        elif isinstance(answer, np.ndarray):
            lines = [",".join(f"{x:.1f}" for x in row) for row in np.atleast_2d(answer)]
        elif isinstance(answer, tuple):
            lines = [", ".join(map(str, answer)) or "(no label)"]
        elif answer is None:
            lines = ["(abstained)" if least else "(unreadable)"]
        else:
            lines = [str(answer)]
        more = ["" if chance is None else f"{chance:.2f}", printable(record)] * is_table
        yield from ("\t".join([line, *more]) for line in lines)
