"""Self-contained HTML pages."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from framecast._common.output import OutputFolder, optional_folder
from framecast._common.pages import render
from framecast._common.stored import stamped, to_json
from framecast.answering import Outcome
from framecast.clips import Clips
from framecast.codecs.base import AnswerCodec, Floats
from framecast.codecs.footage import Excerpt
from framecast.reports import words
from framecast.reports.figures import frame_pictures

PAGE = "index.html"
_LONGEST_CAPTION = 300


@dataclass(frozen=True)
class Strip:
    place: str
    caption: str
    rows: dict[str, tuple[list[bytes], str]]  # by title: frames, and what they say
    is_short: bool


def page(template: str, **values: Any) -> str:
    return render(template, words=words, **values)


def report_folder(
    out: str | Path | None, command: str, name: str, *inputs: object, overwrite: bool
) -> AbstractContextManager[OutputFolder | None]:
    return optional_folder(out, command, (PAGE, name), inputs=inputs, overwrite=overwrite)


def write_report(folder: OutputFolder, name: str, results: Mapping[str, Any], html: str) -> None:
    folder.write({PAGE: html, name: to_json(stamped(results, "psvit", "torch"))})


def described(codec: AnswerCodec, answer: Any) -> str:
    if answer is None:
        return "unreadable"
    return "" if isinstance(answer, np.ndarray) else codec.describe(answer)


def strip_of(
    clips: Clips, index: int, predicted: Floats | None = None, outcome: Outcome | None = None
) -> Strip:
    task, example, answer = clips.task, clips.examples[index], clips.answer(index)
    truth = described(task.answer, clips.truth(index))
    rows = {
        "Input": (frame_pictures(clips.prompt(index)), ""),
        "Truth": (frame_pictures(answer), truth),
    }
    if predicted is not None and outcome is not None:
        said = described(task.answer, outcome.answer)
        if not task.metrics.is_right_or_wrong:
            said = f"{said} {words.scored(task.metrics.main, outcome.judged.merit)}"
        # What follows an answer's end is never read.
        is_set = isinstance(outcome.answer, tuple)
        shown = predicted[: max(1, 2 * len(outcome.answer))] if is_set else predicted
        rows["Model"] = frame_pictures(shown), said
    texts = (example.fields[codec.field] for codec in task.inputs)
    caption = " ".join(text for text in texts if isinstance(text, str))[-_LONGEST_CAPTION:]
    # The last folder may be the class; those above it are the user's own affair.
    place = "/".join(Path(example.place).parts[-2:])
    value = example.fields[task.answer.field]
    place += f", from frame {value.start}" if isinstance(value, Excerpt) and value.start else ""
    return Strip(place, caption, rows, len(answer) == 1)
