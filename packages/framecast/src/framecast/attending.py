"""`attention`: where in each frame, and at which frames, the model looks as it answers."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import psvit
from framecast import runs
from framecast.answering import generated
from framecast.codecs.base import Array
from framecast.prediction import Question, questions
from framecast.reports import figures
from framecast.reports.pages import described, page, report_folder, write_report

_RESULTS = "attention.json"


def attention(
    run: str | Path,
    *inputs: Any,
    out: str | Path | None = None,
    task: runs.TaskName | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """For each input, as `predict` takes them, by layer and averaged over heads and queries:

    `spatial`, the weight that each patch of each frame receives, and `temporal`, the weight on
    each frame as the first answer frame is drawn. `out` gets attention.json and a page.
    """
    with report_folder(out, "attention", _RESULTS, run, *inputs, overwrite=overwrite) as folder:
        asked = questions(runs.Trained.read(run), inputs, task, "templates")
        model = psvit.load(run, device=device)
        results = [_looked(model, question) for question in asked]
        if folder:
            shown = [
                {
                    "result": result,
                    "frames": figures.frame_pictures(prompt),
                    "overlays": {
                        k: figures.overlays(prompt, x) for k, x in result["spatial"].items()
                    },
                    "chart": figures.temporal_chart(prompt, result["temporal"]),
                }
                for result, prompt in zip(results, map(Question.prompt, asked), strict=True)
            ]
            html = page("attention.html", shown=shown, config=model.config)
            write_report(folder, _RESULTS, {"inputs": results}, html)
        return results


@torch.no_grad()
def _looked(model: psvit.PSViT, question: Question) -> dict[str, Any]:
    task, prompt = question.task, question.prompt()[None]
    weights = model.trace(torch.from_numpy(prompt).to(model.mean.device) / 255).attention
    spatial, temporal = {}, {}
    for name, found in weights.items():
        layer, _, span = name.rpartition(".")
        by_patch, by_frame = _marginals(found[0].float().cpu(), span)
        if by_patch is not None:
            patches = by_patch.shape[1] - model.config.registers
            side = math.isqrt(patches)
            spatial[layer] = by_patch[:, :patches].reshape(-1, side, side).tolist()
        if by_frame is not None:
            temporal[layer] = by_frame.tolist()
    answer = task.answer.decode(generated(model, task.answer, prompt)[0])
    return {
        "task": task.name,
        "input": ": ".join(
            filter(None, (x.describe(question.fields[x.field]) for x in task.inputs))
        ),
        "answer": described(task.answer, answer),
        "spatial": spatial,
        "temporal": temporal,
    }


def _marginals(weights: Tensor, span: str) -> tuple[Array | None, Array | None]:
    """(frames, tokens) and (frames,), from whichever of psvit's three kinds of attention."""
    if span == "space":
        return weights.mean(dim=(1, 2)).numpy(), None
    if weights.ndim == 4:
        return None, weights[:, :, -1].mean(dim=(0, 1)).numpy()
    last = np.asarray(weights[:, -1].mean(dim=(0, 1)))
    by_frame = last.sum(axis=1)
    return last / np.maximum(by_frame[:, None], 1e-12) if span == "joint" else None, by_frame
