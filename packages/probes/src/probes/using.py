"""The commands that use a saved probe: `apply` and `steer`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from probes._common.files import PathLike, writing
from probes._common.output import OutputFolder, optional_folder
from probes.features.options import Dtype
from probes.readers.records import Data, name_of
from probes.reports.applied import APPLY_FILES, publish_applied
from probes.reports.publishing import publish
from probes.results import RESULT_FILES, Result, ResultBuilder
from probes.saved.scoring import Scorer, own_model
from probes.saved.steering import class_towards, direction_of
from probes.saved.storage import read_probe
from probes.studies import applying, steering
from probes.studies.applying import Applied
from probes.studies.judges import ReplyJudge, Scoring, model_judge, word_judge


def apply(
    probe: PathLike,
    data: Data,
    *,
    out: PathLike,
    text_column: str | None = None,
    model: Any = None,
    dtype: Dtype = "auto",
    skip_long: bool = False,
    device: str = "auto",
    overwrite: bool = False,
) -> Applied:
    """Score every row of a table with a saved probe, and draw the tokens of the extreme ones.

    Args:
        probe: The `out` folder of `classify`.
        data: A table, a DataFrame, a Dataset or a list. It needs no labels.
        out: A folder for predictions.csv, the page and JSON.
        text_column: The column of text or chats, if it has neither the name that it had in
            training nor a usual one. `"a,b"` names a pair.
        model: Where the probed model is now, if it has moved, or that model in memory.
        dtype: What the model runs in. `auto` is bfloat16 where the hardware supports it.
        skip_long: Leave rows that are too long for the model unscored, instead of refusing them.
        device: `auto` takes a GPU if there is one.
        overwrite: Move earlier results in `out` aside.

    Raises:
        InputError: A row or `out` cannot be used, or the model is not the probe's own.
    """
    inputs = probe, data, model
    with OutputFolder(out, "apply", APPLY_FILES, inputs=inputs, overwrite=overwrite) as folder:
        stored, path = read_probe(probe), name_of(data, "data")
        settings = stored.settings
        scorer = Scorer(stored, own_model(settings, model, dtype, device), skip_long=skip_long)
        data = list(data) if isinstance(data, Iterator) else data  # it is read twice
        rows = partial(scorer.read, data, text_column, "data")
        with writing(folder.path):
            found, shown = applying.apply(scorer, rows, path, folder.start)
        publish_applied(found, shown, settings, path, folder.work)
        return found


def steer(
    probe: PathLike,
    *,
    out: PathLike | None = None,
    prompts: Data | None = None,
    towards: str | None = None,
    strengths: Sequence[float] = (-4, -2, -1, 1, 2, 4),
    random_directions: int = 3,
    new_tokens: int = 32,
    judge: PathLike | Scoring | None = None,
    judge_class: str | None = None,
    data: Data | None = None,
    model: Any = None,
    dtype: Dtype = "auto",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Result:
    """Add and remove a probe's direction during generation, and measure what the replies do.

    Args:
        probe: The `out` folder of `classify`.
        out: A folder for the page, CSV and JSON.
        prompts: Texts or chats to reply to. By default, 16 open questions.
        towards: The class to steer towards, by default the positive one.
        strengths: Multiples of the direction. 1 is the difference between the classes' means.
        random_directions: How many of the same length are tried, as controls.
        new_tokens: The longest reply.
        judge: A Hugging Face text classifier, or a function from a list of replies to a number for
            each. By default, TF-IDF that is fitted to the labelled data.
        judge_class: That classifier's name for the class, if it has another.
        data: The labelled data, if it has moved or was in memory.
        model: Where the probed model is now, if it has moved, or that model in memory.
        dtype: What the model runs in. `auto` is bfloat16 where the hardware supports it.
        seed: Decides the random directions.
        device: `auto` takes a GPU if there is one.
        overwrite: Move earlier results in `out` aside.

    Returns:
        The metrics `judged` and `own loss` for `model` and each `random N`. A score's variant is
        its strength, or `removed`.

    Raises:
        InputError: The model is not the probe's own or cannot generate, or there is no judge.
    """
    run, inputs = ResultBuilder("steer", seed), (probe, prompts, judge, data, model)
    with optional_folder(out, "steer", RESULT_FILES, inputs=inputs, overwrite=overwrite) as folder:
        stored = read_probe(probe)
        settings = stored.settings
        direction_of(stored, towards)
        towards = settings.classes[class_towards(stored, towards)] if settings.classes else None
        plan = steering.Plan(towards, strengths, random_directions, new_tokens)
        scorer = Scorer(stored, own_model(settings, model, dtype, device, with_head=True))
        encoded = steering.encode_prompts(run, scorer, prompts, plan)
        if judge is None:
            chosen = word_judge(run, probe, data, settings, towards)
        elif callable(judge):
            chosen = ReplyJudge(getattr(judge, "__name__", "a function"), judge)
        else:
            chosen = model_judge(os.fspath(judge), judge_class or towards, device)
        return publish(steering.steer(run, scorer, encoded, chosen, plan), folder)
