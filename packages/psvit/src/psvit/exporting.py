"""`export`: a run's best model as a folder that can be moved or put on a hub.

Nothing is copied. Each file is written from a list of what may be shared, because a run holds
hashes and names from which anyone who has a clip can tell whether it trained the model.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from psvit import checkpoint
from psvit._common.errors import InputError, note
from psvit._common.output import OutputFolder, is_export
from psvit._common.pages import markdown
from psvit.checkpoint import CONFIG, HISTORY, METRICS, RUN, WEIGHTS, stamped_json
from psvit.model import PSViT

_CARD = "README.md"
_RESULTS = (_CARD, WEIGHTS, RUN, HISTORY, CONFIG)
_SHARED = ("preset", "model", "recipe", "steps", "parameters")
_SHARED_INPUTS = ("fps", "axes")
_OWN = {*_SHARED, "format_version", "versions", "inputs", "data", "split", "progress", "is_export"}


def export(
    run: str | Path,
    out: str | Path,
    *,
    facts: Mapping[str, Any] | None = None,
    card: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a run's best model with no hash or name of its training data, and return the folder.

    Args:
        run: A run's folder, an export or a hub name.
        out: The folder to write.
        facts: JSON values to share. Those that `fit` stored may hold anything, and stay behind.
        card: The text of README.md, in place of the usual model card.
        overwrite: Move an export that is in `out` aside.

    Raises:
        InputError: If `out` is not empty, or holds a run or a report, which tell of the data.
    """
    folder = checkpoint.model_folder(run)
    model, stored = checkpoint.load(folder), checkpoint.read_run(folder)
    if left := sorted(stored.keys() - _OWN - set(facts or ())):
        note(f"These facts of the run are not exported: {', '.join(left)}.")
    if model.sprites:
        note("A model with sprites holds a picture of its training clips' background.")
    progress = _rounded(stored["progress"]) if "progress" in stored else {}
    results: dict[str, str | bytes] = {
        _CARD: card or _card(model, stored, progress),
        WEIGHTS: safetensors.torch.save(checkpoint.read_tensors(folder / WEIGHTS)[0]),
    }
    if "inputs" in stored:
        shared = {name: stored[name] for name in _SHARED if name in stored}
        inputs = {name: x for name, x in stored["inputs"].items() if name in _SHARED_INPUTS}
        shared |= {"inputs": inputs, "is_export": True}
        results[RUN] = stamped_json({**(facts or {}), **shared})
    if progress:
        results[HISTORY] = stamped_json(progress)
    results[CONFIG] = stamped_json({"model": dataclasses.asdict(model.config)})
    with OutputFolder(out, "export", _RESULTS, inputs=[folder], overwrite=overwrite) as output:
        _check_holds_nothing_of_the_data(output.path)
        output.write(results)
    return output.path


def _check_holds_nothing_of_the_data(out: Path) -> None:
    """What is in the folder, even what `overwrite` moves aside, would be uploaded with it."""
    for path in out.rglob(RUN):
        if not is_export(path.parent):
            raise InputError(
                f"{path} is of a run or of an export by version 0.1.0, and holds hashes of "
                f"training data that would be shared with {out}. Choose a new folder for --out."
            )
    for path in out.rglob(METRICS):
        if b'"format_version"' in path.read_bytes():
            raise InputError(
                f"{path.parent} holds a report, which names and shows your data, and would be "
                f"shared with {out}. Move the report out, or choose a new folder for --out."
            )


def _rounded(progress: Mapping[str, Any]) -> dict[str, Any]:
    """A score with all of its digits is a fingerprint of the validation clips."""
    rows = [
        {name: float(f"{x:.3g}") if isinstance(x, float) else x for name, x in row.items()}
        for row in progress["history"]
    ]
    return {name: progress[name] for name in ("step", "seconds", "best_step")} | {"history": rows}


def _card(model: PSViT, run: Mapping[str, Any], progress: Mapping[str, Any]) -> str:
    config = model.config
    count = sum(weight.numel() for weight in model.parameters())
    values = "pixels from 0 to 1" if config.output == "sigmoid" else "float fields"
    shape = ", ".join(map(str, (config.context, config.channels, *config.size)))
    facts = {"Frames a second": run.get("inputs", {}).get("fps")}
    if progress:
        facts["Budget"] = f"{progress['step']:,} steps, {progress['seconds'] / 60:.1f} minutes"
        best = (row for row in progress["history"] if row["step"] == progress["best_step"])
        scores = {name: f"{x:g}" for name, x in next(best, {}).items()}
        scores["step"] = f"{progress['best_step']:,}"
        facts |= {f"At the best validation: {name}": text for name, text in scores.items()}
    return f"""---
library_name: psvit
tags: [video-prediction]
---

# PSViT for {config.size[0]}x{config.size[1]} frames

A causal transformer of {count:,} parameters that predicts the next frame of a video. It takes
{values}. It knows only what its training clips show, and its errors grow along a rollout.

```python
import psvit

model = psvit.load("this folder, or its name on the hub")
new_frames = model.rollout(context, 50)  # context is (B, {shape})
```

## Training

The validation score is the mean divergence of a rollout where the data has true positions, and
otherwise its MSE, or its VRMSE for fields. `psvit evaluate` gives test scores with baselines.
This folder has no record of the training clips, so it cannot leave those out of a test.

{_table(facts | run.get("recipe", {}))}

## Model

{_table(dataclasses.asdict(config))}
"""


def _table(values: Mapping[str, object]) -> str:
    rows = [f"| {markdown(k)} | {markdown(x)} |" for k, x in values.items() if x is not None]
    return "\n".join(["| Setting | Value |", "|---|---|", *rows])
