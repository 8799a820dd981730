"""`export`: a run's best model as a folder that can be moved or put on a hub."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from psvit import files, storage
from psvit.model.network import PSViT

_CARD = "README.md"
_COPIED = (storage.WEIGHTS, storage.RUN, storage.HISTORY, storage.CONFIG)


def export(run: str | Path, out: str | Path, *, overwrite: bool = False) -> Path:
    folder, out = storage.model_folder(run), Path(out)
    card = _card(storage.load(folder), storage.read_run(folder))
    stored = {name: (folder / name).read_bytes() for name in _COPIED if (folder / name).exists()}
    results = {_CARD: card.encode(errors="backslashreplace"), **stored}
    files.publish(out, results, overwrite=overwrite)
    return out


def _card(model: PSViT, run: Mapping[str, Any]) -> str:
    config, progress = model.config, run.get("progress", {})
    count = sum(weight.numel() for weight in model.parameters())
    values = "pixels from 0 to 1" if config.output == "sigmoid" else "float fields"
    shape = ", ".join(map(str, (config.context, config.channels, *config.size)))
    facts = {"Trained on": run.get("data"), "Frames a second": run.get("inputs", {}).get("fps")}
    if progress:
        facts["Budget"] = f"{progress['step']:,} steps, {progress['seconds'] / 60:.1f} minutes"
        best = (row for row in progress["history"] if row["step"] == progress["best_step"])
        scores = {name: f"{x:.4g}" for name, x in next(best, {}).items()}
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

{_table(facts | run.get("recipe", {}))}

## Model

{_table(dataclasses.asdict(config))}
"""


def _table(values: Mapping[str, object]) -> str:
    rows = [f"| {_text(name)} | {_text(x)} |" for name, x in values.items() if x is not None]
    return "\n".join(["| Setting | Value |", "|---|---|", *rows])


def _text(value: object) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))
