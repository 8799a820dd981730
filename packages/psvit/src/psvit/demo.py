"""Train on a bouncing ball, and show the rollouts."""

from pathlib import Path
from typing import Any

from psvit._common.output import OutputFolder
from psvit.data.bouncing import bouncing_ball
from psvit.evaluation import evaluate
from psvit.prediction import predict
from psvit.study import METRICS, PAGE
from psvit.training.video import train

_RUN, _FILM = "run", "rollout.gif"


def run_demo(
    out: Path, *, minutes: float, seed: int, device: str, overwrite: bool
) -> dict[str, Any]:
    with OutputFolder(out, "demo", (_RUN, _FILM, METRICS, PAGE), overwrite=overwrite) as folder:
        work = folder.work if folder.is_resumed else folder.start()
        data, run = bouncing_ball(), folder.path / _RUN
        train(data, run, minutes=minutes, seed=seed, device=device)
        predict(run, data, work / _FILM, start=0, device=device, overwrite=True)
        return evaluate(run, data, work, device=device, overwrite=True)
