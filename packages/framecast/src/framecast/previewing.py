"""`preview`: what the model will see, what is cut, and the most that it could score."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framecast import answering, runs
from framecast._common.errors import note
from framecast.clips import Clips
from framecast.preparing import prepared, spread
from framecast.presets import settings_for
from framecast.readers.finding import Data
from framecast.readers.options import options_of
from framecast.reports.pages import page, report_folder, strip_of, write_report
from framecast.tasks.catalogue import find_task
from framecast.tasks.task import configured

_SHOWN, _MOST_READ = 12, 1000
_RESULTS = "preview.json"


def preview(
    task: runs.TaskName,
    data: Data,
    out: str | Path | None = None,
    *,
    preset: str = "tiny",
    reader: str = "templates",
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    media: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Reads, splits and checks the data as `train` would. `out` gets preview.json and a page."""
    found = find_task(task)
    chosen = settings_for(preset, [found], settings, is_new=True)
    found = runs.with_reader(configured(found, chosen.codecs), reader)
    with report_folder(out, "preview", _RESULTS, data, media, overwrite=overwrite) as folder:
        ready = prepared(found, data, options_of(columns, group_by, media), chosen.recipe.seed)
        clips, answer = ready.clips["train"], ready.task.answer
        _note_misread_labels(clips)
        tested = ready.clips["test"]
        judged = [
            o.judged for o in answering.ceiling(tested, spread(range(len(tested)), _MOST_READ))
        ]
        results = {
            "task": found.name,
            "data": ready.facts["data"],
            "examples": ready.facts["examples"],
            "frames": dict(
                zip(("input", "answer"), clips.lengths.max(axis=0).tolist(), strict=True)
            ),
            "vocabulary": list(getattr(answer, "vocabulary", ())),
            "changes": ready.changes(),
            "ceiling": found.metrics.summary(judged),
            "settings": {"seed": chosen.recipe.seed, "reader": reader, **chosen.codecs},
        }
        if folder:
            strips = [strip_of(clips, index) for index in spread(range(len(clips)), _SHOWN)]
            html = page("preview.html", results=results, strips=strips)
            write_report(folder, _RESULTS, results, html)
        return results


def _note_misread_labels(clips: Clips) -> None:
    """One example of each, since the test split may lack a rare label."""
    answer = clips.task.answer
    with_label = {
        label: index
        for index, example in enumerate(clips.examples)
        for label in answer.classes(example.fields[answer.field])
    }
    read = answering.ceiling(clips, sorted(set(with_label.values())))
    if wrong := [answer.describe(one.truth) for one in read if one.answer != one.truth]:
        note(f"Misread even from the true frames: {'; '.join(wrong)[:300]}.")
