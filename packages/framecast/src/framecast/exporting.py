"""`export`: a folder that can be moved or put on a hub, with its tasks and vocabularies."""

import re
from pathlib import Path

import psvit
from framecast import files, runs


def export(run: str | Path, out: str | Path, *, overwrite: bool = False) -> Path:
    trained = runs.Trained.read(run)
    folder = psvit.export(run, out, overwrite=overwrite)
    files.write_bytes(folder / "README.md", _card(trained).encode(errors="backslashreplace"))
    return folder


def _card(trained: runs.Trained) -> str:
    budget, rows = trained.budget(), []
    for name, facts in trained.tasks.items():
        words = facts["codecs"][-1].get("vocabulary", [])
        answers = ", ".join(words[:30]) + (f" and {len(words) - 30:,} more" if words[30:] else "")
        cells = name, facts["data"], f"{facts['examples']['train']:,}", answers or "frames"
        rows.append(f"| {' | '.join(map(_text, cells))} |")
    table = "\n".join(rows)
    return f"""---
library_name: framecast
---

# A PSViT that answers in pixels

A causal transformer of {budget["parameters"]:,} parameters. It is shown its input as frames of
64x64, and draws its answer in the frames that follow. It knows only these tasks and answers.

| Task | Trained on | Examples | Answers |
|---|---|---|---|
{table}

```python
import framecast

answers = framecast.predict("this folder, or its name on the hub", "a sentence, or a file")
```

`framecast evaluate` gives test scores with baselines. run.json holds the settings, the
vocabularies and a hash of each training example, so that evaluation can leave those out. Anyone
who has an example can tell from it whether that example trained the model.
"""


def _text(value: object) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))
