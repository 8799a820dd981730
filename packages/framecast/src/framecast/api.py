"""The public functions that run a job and then write its files."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

import psvit
from framecast import evaluation, prediction
from framecast._common.errors import InputError, check_at_least
from framecast._common.output import OutputFile, check_outside_exports
from framecast._common.pages import render
from framecast.checkpoint import Checkpoint, as_facts
from framecast.dataset import load_data
from framecast.readers import Data, ReadOptions, data_name
from framecast.reports import answer_files, files
from framecast.settings import resolve_settings
from framecast.tasks import TaskLike, find_task, with_reader


def preview(
    task: TaskLike,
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
    """Read, split and check data as `train` would, and show what the model will see.

    Args:
        task: A built-in task's name, a `Task`, or a .py file that defines one.
        data: Anything that `train` takes.
        out: A folder for preview.json and a page.
        preset: `tiny` or `thesis`, as for `train`.
        reader: How words are read from frames: `templates` or `tesseract`.
        columns: The data's own name for any of the task's columns, as in `{"text": "review"}`.
        group_by: A column, or `speaker` for spoken digits. Each value stays in one split.
        media: The folder that a table's paths start from, if not the table's own.
        overwrite: Use an `out` that is not empty. Earlier results move aside.
        **settings: As for `train`. Only `seed` and the codecs' settings change a preview.

    Returns:
        The splits' sizes (`examples`), the `vocabulary`, what is cut (`changes`), the `ceiling`,
        and the strongest `baseline` with its validation score.

    Raises:
        InputError: For bad data or settings. One message names the bad records together.
    """
    found = find_task(task)
    chosen = resolve_settings(preset, [found], settings)
    found, seed = with_reader(chosen.applied_to(found), reader), chosen.recipe.seed
    with files.report_folder(out, "preview", data, media, overwrite=overwrite) as folder:
        loaded = load_data(found, data, ReadOptions(columns or {}, group_by, media), seed)
        results = evaluation.summarise(loaded)
        results["settings"] = {"seed": seed, "reader": reader, **chosen.codecs}
        if folder:
            files.write_preview(folder, results, loaded.splits["train"])
        return results


def evaluate(
    run: str | Path,
    data: Data,
    out: str | Path | None = None,
    *,
    task: TaskLike | None = None,
    split: str = "test",
    examples: int | None = None,
    reader: str = "templates",
    columns: Mapping[str, str] | None = None,
    media: str | Path | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score a model on held-out data, beside the strongest simple baseline.

    Whatever trained or validated the model is left out, even if its file was moved or renamed.
    An export has no record of that, and the metrics say so under `overlap`.

    Args:
        run: A run, an export or a name on the hub.
        data: Anything that `train` takes.
        out: A folder for metrics.json and a page.
        task: Which of the model's tasks. One of your own must be given, as a `Task` or its file.
        split: `test`, `val`, or `all` for every example that the model has not seen.
        examples: Score at most this many, spread evenly over the data.
        reader: How words are read from frames: `templates` or `tesseract`.
        columns: The data's own name for any of the task's columns. Training's are remembered.
        media: The folder that a table's paths start from, if not the table's own.
        device: `auto`, `cpu`, `cuda` and so on.
        overwrite: Use an `out` that is not empty. Earlier results move aside.

    Returns:
        Each score by name, the same under `baseline` and `ceiling`, and the rest of metrics.json.

    Raises:
        InputError: For a bad model or bad data, or if all of the data trained the model.
    """
    check_at_least(1, examples=1 if examples is None else examples)
    with files.report_folder(out, "evaluate", run, data, media, overwrite=overwrite) as folder:
        checkpoint, options = Checkpoint(run), ReadOptions(columns or {}, media=media)
        found = checkpoint.task(task or checkpoint.task_trained_on(data))
        found = with_reader(found, reader)
        clips, overlap, training = evaluation.held_out(
            checkpoint, found, data, options, split, examples
        )
        result = evaluation.score(psvit.load(run, device=device), clips, checkpoint, training)
        metrics = result.scores | {"overlap": overlap, "changes": dict(clips.changes)}
        metrics["training"] = checkpoint.training()
        metrics["settings"] = {"data": data_name(data), "split": split, "reader": reader}
        if folder:
            files.write_evaluation(folder, metrics, result)
        return metrics


def predict(
    run: str | Path,
    *inputs: Any,
    data: Data = None,
    out: str | Path | None = None,
    task: TaskLike | None = None,
    min_confidence: float = 0.0,
    reader: str = "templates",
    columns: Mapping[str, str] | None = None,
    media: str | Path | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> prediction.Answers:
    """Answer for your own sentences, images, recordings or videos.

    Args:
        run: A run, an export or a name on the hub.
        *inputs: Texts, paths or arrays. A video is followed by its question, or by its first box.
        data: In place of `inputs`, anything that `train` takes. It needs no answers.
        out: A .json or .csv file for the answers, or a .gif for frames.
        task: Which of the model's tasks. One of your own must be given, as a `Task` or its file.
        min_confidence: Abstain where the confidence is below this, from 0 to 1.
        reader: How words are read from frames: `templates` or `tesseract`.
        columns: The data's own name for any of the task's columns. Training's are remembered.
        media: The folder that a table's paths start from, if not the table's own.
        device: `auto`, `cpu`, `cuda` and so on.
        overwrite: Move an earlier `out` aside.

    Returns:
        For each input: a label, a tuple of labels, boxes (T, 4) in the video's pixels, or colour
        frames (T, 3, 64, 64) of uint8. It is None where the model abstains, or its frames are
        unreadable. The list's `confidence` has the chance that each is right.

    Raises:
        InputError: For a bad model or input, before any is answered.
    """
    if bool(inputs) == (data is not None):
        raise InputError("Give a sentence, an image, a recording or a video, or else --data.")
    if data is None and (columns or media):
        raise InputError("--column and --media are for --data. Leave them out.")
    if not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence must be from 0 to 1, not {min_confidence}.")
    if out is not None:
        check_outside_exports(out)
        answer_files.check_outside(Path(out), data)
    read = [*(Path(run, f"{name}.json") for name in ("config", "run", "history")), *inputs, data]
    file = None if out is None else OutputFile(out, "predict", inputs=read, overwrite=overwrite)
    with file or nullcontext():
        checkpoint, options = Checkpoint(run), ReadOptions(columns or {}, media=media)
        if data is None:
            queries = prediction.parse_inputs(checkpoint, inputs, task, reader)
        else:
            queries = prediction.read_queries(checkpoint, data, task, reader, options)
        if file:
            answer_files.check_suffix(file.path, queries)
        answers = prediction.answer_queries(checkpoint, queries, min_confidence, device)
        if file:
            file.write(answer_files.contents(file.path, queries, answers))
        return answers


def attention(
    run: str | Path,
    *inputs: Any,
    out: str | Path | None = None,
    task: TaskLike | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Return attention maps: which patches and which frames the model attends to as it answers.

    Args:
        run: A run, an export or a name on the hub.
        *inputs: As for `predict`.
        out: A folder for attention.json and a page.
        task: Which of the model's tasks. One of your own must be given, as a `Task` or its file.
        device: `auto`, `cpu`, `cuda` and so on.
        overwrite: Use an `out` that is not empty. Earlier results move aside.

    Returns:
        For each input, by layer and averaged over heads and queries: `spatial`, the weight on each
        patch of each frame, and `temporal`, the weight on each frame as the answer begins.

    Raises:
        InputError: For a bad model or input.
    """
    with files.report_folder(out, "attention", run, *inputs, overwrite=overwrite) as folder:
        queries = prediction.parse_inputs(Checkpoint(run), inputs, task, "templates")
        prediction.checked(queries)
        model = psvit.load(run, device=device)
        maps = [prediction.attention_maps(model, query) for query in queries]
        if folder:
            files.write_attention(folder, maps, queries, model.config)
        return maps


def export(run: str | Path, out: str | Path, *, overwrite: bool = False) -> Path:
    """Write a model to share, with its tasks and labels but no hash or name of its training data.

    Args:
        run: A run, an export or a name on the hub.
        out: The folder to write.
        overwrite: Use an `out` that is not empty. Earlier results move aside.

    Returns:
        The folder.

    Raises:
        InputError: If `run` is not a framecast model, or `out` cannot be used.
    """
    checkpoint = Checkpoint(run)
    card = render("model_card.jinja", checkpoint=checkpoint)
    return psvit.export(
        run, out, facts=as_facts(checkpoint.shareable()), card=card, overwrite=overwrite
    )
