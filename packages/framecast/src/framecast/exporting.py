"""`export`: a folder that can be moved or put on a hub, with its tasks and vocabularies."""

import re
from pathlib import Path

import psvit
from framecast import runs


def export(run: str | Path, out: str | Path, *, overwrite: bool = False) -> Path:
    """Write the model with its tasks, and no hash or name of its training data."""
    trained = runs.Trained.read(run)
    facts = {runs.KEY: trained.shareable()}
    return psvit.export(run, out, facts=facts, card=_card(trained), overwrite=overwrite)


def _card(trained: runs.Trained) -> str:
    budget, rows = trained.budget(), []
    for name, facts in trained.tasks.items():
        words = facts["codecs"][-1].get("vocabulary", [])
        answers = ", ".join(words[:30]) + (f" and {len(words) - 30:,} more" if words[30:] else "")
        cells = name, f"{facts['examples']['train']:,}", answers or "frames"
        rows.append(f"| {' | '.join(map(_text, cells))} |")
    table = "\n".join(rows)
    return f"""---
library_name: framecast
---

# A PSViT that answers in pixels

A causal transformer of {budget["parameters"]:,} parameters. It is shown its input as frames of
64x64, and draws its answer in the frames that follow. It knows only these tasks and answers.

| Task | Training examples | Answers |
|---|---|---|
{table}

```python
import framecast

answers = framecast.predict("this folder, or its name on the hub", "a sentence, or a file")
```

`framecast evaluate` gives test scores with baselines. run.json holds the settings and the
vocabularies. It has no record of the training examples, so a test cannot leave those out.
"""


def _text(value: object) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))
