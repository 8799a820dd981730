"""Train on a bouncing ball, and show the rollouts."""

from pathlib import Path
from typing import Any

from psvit import files
from psvit.data.bouncing import bouncing_ball
from psvit.evaluation import evaluate
from psvit.prediction import predict
from psvit.study import METRICS, PAGE
from psvit.training.video import train

_RUN, _FILM = "run", "rollout.gif"


def run_demo(
    out: Path, *, minutes: float, seed: int, device: str, overwrite: bool
) -> dict[str, Any]:
    is_unfinished = (out / _RUN).is_dir() and not (out / PAGE).exists()
    if overwrite or not is_unfinished:
        files.claim(out, (_RUN, _FILM, METRICS, PAGE), overwrite=overwrite)
    data = bouncing_ball()
    train(data, out / _RUN, minutes=minutes, seed=seed, device=device)
    predict(out / _RUN, data, out / _FILM, start=0, device=device, overwrite=True)
    return evaluate(out / _RUN, data, out, device=device, overwrite=True)
