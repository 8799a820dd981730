"""One study over several checkpoints, with one's features on disk at a time."""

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
from probes._common.text import read_text
from probes.features.network import Network
from probes.features.options import Extraction
from probes.features.sources import kind_of
from probes.reports.publishing import SWEEP_FILES, publish_sweep, slug
from probes.results import Result, load_result, write_json
from probes.studies.unfinished import is_same_job

log = logging.getLogger("probes")
_STUDIES = ("ancestors", "classify", "structure", "heads")
_STEP = re.compile(r"(?:step|checkpoint|ckpt|epoch|iter)s?[-_=]?([0-9]+)", re.IGNORECASE)


def sweep(
    study: Callable[..., Result],
    models: Sequence[PathLike],
    *,
    out: PathLike,
    overwrite: bool = False,
    **arguments: Any,
) -> list[Result]:
    """Run `study(model, **arguments)` for each model. Run it again to resume.

    `out` gets a folder for each, one long scores.csv, and a figure of step against layer. If every
    name holds a step of its own, as in step1000 or checkpoint-500, they run in that order.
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
    dtype, device = arguments.get("dtype", "auto"), arguments.get("device", "auto")
    Extraction.of({"dtype": dtype})
    networks = {name: Network(name, dtype, device) for name in names if kind_of(name) == "network"}
    job |= {f"the config or tokenizer of {n}": own.setup_digest for n, own in networks.items()}
    may_resume = (folder / "runs").exists() and not overwrite
    is_resumed = may_resume and is_same_job(record, job, overwrite=False)
    inputs = [*names, *(arguments.get(name) for name in ("train", "dev", "test", "vectors"))]
    may_use = overwrite or is_resumed
    with OutputFolder(folder, "sweep", SWEEP_FILES, inputs=inputs, overwrite=may_use) as output:
        if not is_resumed:
            output.move_aside()
        write_json(record, {"job": job})
        key = hashlib.sha256(str(folder.resolve()).encode()).hexdigest()[:12]
        scratch = Extraction(cache=arguments.get("cache")).cache_folder / f"sweep-{key}"
        arguments |= {} if study.__name__ == "heads" else {"cache": scratch}
        results: list[Result] = []
        notes = []
        places = [f"runs/{n}-{slug(Path(name).name)}" for n, name in enumerate(names, 1)]
        for number, name in enumerate(names, 1):
            place = folder / places[number - 1]
            result = _finished(place, networks.pop(name, None), bool(arguments.get("keep_overlap")))
            if result is None:
                log.info("Model %d of %d: %s", number, len(names), name)
                result = study(name, out=place, overwrite=True, **arguments)
            shutil.rmtree(scratch, ignore_errors=True)
            weights = result.settings.get("weights")
            if twins := [
                own.model for own in results if weights and own.settings.get("weights") == weights
            ]:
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
        if name in ("train", "dev", "test"):
            value = hashlib.sha256(read_text(Path(value)).encode()).hexdigest()[:16]
        elif name == "vectors" and value is not None and Path(value).is_file():
            with Path(value).open("rb") as file:
                value = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        # Each finished run is asked about overlap, since the records of 0.1.0 do not say.
        if name not in ("cache", "device", "out", "overwrite", "keep_overlap"):
            job[name] = str(list(value) if isinstance(value, tuple | range) else value)
    return job


def _finished(place: Path, network: Network | None, keep_overlap: bool) -> Result | None:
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
    return result if network and result.settings["weights"] == network.weights_digest() else None
