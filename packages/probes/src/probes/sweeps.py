"""`sweep`: one study over several checkpoints, with one's features on disk at a time."""

import hashlib
import inspect
import logging
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from probes._common.errors import InputError
from probes._common.files import PathLike
from probes._common.output import LOCK, OutputFolder
from probes._common.text import read_bytes, read_text, suffix_of
from probes.features.activations import kind_of
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.readers.records import Columns, is_file, records_in_memory
from probes.reports.publishing import SWEEP_FILES, publish_sweep, slug
from probes.results import Result, is_same_job, load_result, write_json

log = logging.getLogger("probes")
_STUDIES = ("ancestors", "classify", "structure", "heads")
_DATA = ("train", "dev", "test", "data", "labels")
_LATER = ("data", "labels", "group_by", "chat", "positive")  # than the records of 0.1.0
_FEATURE_OPTIONS = {"dtype", "device", "cache"}
_STEP = re.compile(r"(?:step|checkpoint|ckpt|epoch|iter)s?[-_=]?([0-9]+)", re.IGNORECASE)


def sweep(
    study: Callable[..., Result],
    models: Sequence[PathLike],
    *,
    out: PathLike,
    overwrite: bool = False,
    **arguments: Any,
) -> list[Result]:
    """Run one study on several models or checkpoints. Call it again to resume.

    Args:
        study: `ancestors`, `classify`, `structure` or `heads`.
        models: If each name holds its own step, as in `checkpoint-500`, they run in that order.
        out: Gets a folder for each model, one long scores.csv, and a page of step against layer.
        overwrite: Move earlier results aside, and start again.
        **arguments: The study's other arguments, by name.

    Returns:
        Each model's result, in the order in which they ran.

    Raises:
        InputError: As the study does, or if `out` holds a sweep with other settings.
    """
    if study.__name__ not in _STUDIES:
        raise InputError(f"A sweep runs one of {', '.join(_STUDIES)}.")
    names = [] if isinstance(models, str) else [os.fspath(model) for model in models]
    if not names or len(set(names)) < len(names):
        raise InputError("A sweep takes a list of models, each named once.")
    steps = _steps(names)
    if steps:
        names.sort(key=steps.__getitem__)  # a shell lists step-1000 before step-200
    folder = Path(out).expanduser()
    record = folder / ".sweep.json"
    job = {"study": study.__name__, "models": names} | _by_content(study, arguments)
    options = FeatureSettings.of({k: arguments[k] for k in arguments.keys() & _FEATURE_OPTIONS})
    transformers = (name for name in names if kind_of(name) == "transformer")
    loaded = {name: TextModel(name, options.dtype, options.device) for name in transformers}
    job |= {f"the config or tokenizer of {n}": own.setup_digest for n, own in loaded.items()}
    may_resume = (folder / "runs").exists() and not overwrite
    is_resumed = may_resume and is_same_job(record, job, overwrite=False)
    inputs = [*names, *(arguments.get(name) for name in (*_DATA, "vectors"))]
    may_use = overwrite or is_resumed
    with OutputFolder(folder, "sweep", SWEEP_FILES, inputs=inputs, overwrite=may_use) as output:
        if not is_resumed:
            output.move_aside()
        write_json(record, {"job": job})
        key = hashlib.sha256(str(folder.resolve()).encode()).hexdigest()[:12]
        scratch = options.cache_folder / f"sweep-{key}"
        arguments |= {} if study.__name__ == "heads" else {"cache": scratch}
        results: list[Result] = []
        notes = []
        places = [f"runs/{n}-{slug(Path(name).name)}" for n, name in enumerate(names, 1)]
        for number, name in enumerate(names, 1):
            place = folder / places[number - 1]
            result = _finished(place, loaded.pop(name, None), bool(arguments.get("keep_overlap")))
            if result is None:
                log.info("Model %d of %d: %s", number, len(names), name)
                result = study(name, out=place, overwrite=True, **arguments)
            shutil.rmtree(scratch, ignore_errors=True)
            weights = result.settings.get("weights")
            twins = [own.model for own in results if own.settings.get("weights") == weights]
            if weights and twins:
                notes.append(f"{name} has the same weights as {twins[0]}.")
                log.warning("%s", notes[-1])
            results.append(result)
        publish_sweep(results, [steps.get(name) for name in names], places, notes, folder)
        return results


def _steps(names: Sequence[str]) -> dict[str, int]:
    found = {name: _STEP.search(Path(name).name) for name in names}
    steps = {name: int(match[1]) for name, match in found.items() if match}
    return steps if len(set(steps.values())) == len(names) else {}


def _by_content(study: Callable[..., Result], arguments: dict[str, Any]) -> dict[str, Any]:
    """What decides the scores, with each data file as a digest of its text."""
    parameters = inspect.signature(study).parameters.values()
    defaults = {own.name: own.default for own in parameters if own.default is not own.empty}
    job = {}
    for name, value in (defaults | arguments).items():
        if name in _LATER and (value is None or value is False):
            continue
        if name in _DATA and value is not None:
            value = _digest(value)
        elif name == "vectors" and value is not None and Path(value).is_file():
            with Path(value).open("rb") as file:
                value = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        # Each finished run is asked about overlap, since the records of 0.1.0 do not say.
        if name not in ("cache", "device", "out", "overwrite", "keep_overlap"):
            job[name] = str(list(value) if isinstance(value, tuple | range) else value)
    return job


def _digest(data: Any) -> str:
    if not is_file(data):
        content = repr(list(records_in_memory(data, Columns(has_labels=False), "data")))
    elif suffix_of(Path(data)) in (".parquet", ".xlsx"):
        content = read_bytes(Path(data)).hex()
    else:
        content = read_text(Path(data))
    return hashlib.sha256(content.encode(errors="replace")).hexdigest()[:16]


def _finished(place: Path, model: TextModel | None, keep_overlap: bool) -> Result | None:
    """An earlier result stands only if the name still means the same weights."""
    # A run that was killed leaves its lock's file.
    if not (place / "index.html").exists() or (place / LOCK).exists():
        return None
    result = load_result(place)
    if result.keeps_overlap != keep_overlap:
        raise InputError(
            f"{place} was run {'without' if keep_overlap else 'with'} --keep-overlap. Give the "
            "same to resume the sweep, choose another --out, or pass --overwrite to start again."
        )
    return result if model and result.settings["weights"] == model.weights_digest else None
