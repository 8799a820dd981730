"""`predict`'s answers, printed or saved."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framecast._common.errors import InputError
from framecast._common.output import OutputFile
from framecast._common.stored import FORMAT_VERSION, to_json
from framecast.reports.figures import gif


def target(out: Path, model: str, inputs: Sequence[Any], *, overwrite: bool) -> OutputFile:
    if out.suffix.lower() not in (".json", ".gif"):
        raise InputError(f"{out} must end in .json, or in .gif for frames.")
    own = [Path(model, name) for name in ("config.json", "run.json", "history.json")]
    return OutputFile(out, "predict", inputs=[*own, *inputs], overwrite=overwrite)


def lines(answers: Sequence[Any]) -> Iterator[str]:
    for answer in answers:
        if _is_film(answer):
            yield f"{len(answer)} frames. --out FILE.gif saves them."
        elif isinstance(answer, np.ndarray):
            yield from (",".join(f"{x:.1f}" for x in row) for row in np.atleast_2d(answer))
        elif isinstance(answer, tuple):
            yield ", ".join(map(str, answer)) or "(no label)"
        else:
            yield "(unreadable)" if answer is None else str(answer)


def save(answers: Sequence[Any], out: OutputFile) -> None:
    is_gif = out.path.suffix.lower() == ".gif"
    if any(_is_film(answer) != is_gif for answer in answers):
        raise InputError(
            f"{out.path} cannot hold these answers: frames go to .gif, and others to .json."
        )
    plain = [_as_lists(answer) for answer in answers]
    stored = {"format_version": FORMAT_VERSION, "answers": plain}
    out.write(gif(np.concatenate(answers)) if is_gif else to_json(stored, indent=None).encode())


def _is_film(answer: Any) -> bool:
    return isinstance(answer, np.ndarray) and answer.ndim == 4


def _as_lists(answer: Any) -> Any:
    """JSON has no NaN, so an absent box is null."""
    if not isinstance(answer, np.ndarray) or _is_film(answer):
        return answer
    return [row.tolist() if np.isfinite(row).all() else None for row in answer]
