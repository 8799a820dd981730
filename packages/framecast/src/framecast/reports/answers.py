"""`predict`'s answers, printed or saved."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framecast import files
from framecast._common.errors import InputError
from framecast.reports.figures import gif


def check_target(out: Path, *, overwrite: bool) -> None:
    if out.suffix.lower() not in (".json", ".gif"):
        raise InputError(f"{out} must end in .json, or in .gif for frames.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.")
    files.check_folder(out.parent, overwrite=True)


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


def save(answers: Sequence[Any], out: Path) -> None:
    is_gif = out.suffix.lower() == ".gif"
    if any(_is_film(answer) != is_gif for answer in answers):
        raise InputError(
            f"{out} cannot hold these answers: frames go to .gif, and others to .json."
        )
    plain = [_as_lists(answer) for answer in answers]
    stored = {"format_version": files.FORMAT_VERSION, "answers": plain}
    files.write_bytes(out, gif(np.concatenate(answers)) if is_gif else files.as_json(stored))


def _is_film(answer: Any) -> bool:
    return isinstance(answer, np.ndarray) and answer.ndim == 4


def _as_lists(answer: Any) -> Any:
    """JSON has no NaN, so an absent box is null."""
    if not isinstance(answer, np.ndarray) or _is_film(answer):
        return answer
    return [row.tolist() if np.isfinite(row).all() else None for row in answer]
