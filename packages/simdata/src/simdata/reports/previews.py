"""A look at a few clips, of a system or of a data set."""

from pathlib import Path
from typing import Any, Literal

from simdata._common.errors import InputError, check_at_least, unknown
from simdata._common.output import OutputFile, OutputFolder
from simdata._common.pages import render
from simdata._common.stored import stamped, to_json
from simdata.clip import Clip
from simdata.reports import pictures
from simdata.simulator import Simulator
from simdata.storage.dataset import ClipDataset

_ENCODERS = {"gif": pictures.gif, "mp4": pictures.mp4}
_MOST_CLIPS = 16
_RESULTS = ("preview.gif", "preview.mp4", "contact-sheet.png", "preview.json", "index.html")


def preview(
    source: Simulator | str | Path,
    out: str | Path,
    *,
    clips: int = 4,
    split: str = "train",
    video: Literal["gif", "mp4"] = "gif",
    overwrite: bool = False,
) -> list[Path]:
    """Show a split's first clips. `source` is a simulator, a system or a data set's folder.

    `out` is a folder, or a .gif or .mp4 file, beside which the contact sheet goes as a .png.
    """
    out = Path(out).expanduser()
    kind = out.suffix.lower()[1:] if out.suffix.lower()[1:] in _ENCODERS else None
    if video not in _ENCODERS:
        raise unknown("video format", video, _ENCODERS)
    check_at_least(1, clips=clips)
    if clips > _MOST_CLIPS:
        raise InputError(f"A preview shows {_MOST_CLIPS} clips at most.")
    inputs = [source] if not isinstance(source, Simulator) and is_data_set(source) else []
    if kind:
        sheet_path = out.with_suffix(".png")
        with OutputFile(
            out, "preview", beside=[sheet_path.name], inputs=inputs, overwrite=overwrite
        ) as file:
            shown, _ = _first_clips(source, split, clips)
            file.write(_ENCODERS[kind](shown), pictures.contact_sheet(shown))
        return [out, sheet_path]
    with OutputFolder(out, "preview", _RESULTS, inputs=inputs, overwrite=overwrite) as folder:
        shown, facts = _first_clips(source, split, clips)
        film, sheet = _ENCODERS[video](shown), pictures.contact_sheet(shown)
        gif = film if video == "gif" else pictures.gif(shown)
        page = render("preview.html", facts=facts, split=split, clips=shown, gif=gif, sheet=sheet)
        listed = [{"parameters": dict(clip.parameters), "labels": clip.labels} for clip in shown]
        results: dict[str, bytes | str] = {
            f"preview.{video}": film,
            "contact-sheet.png": sheet,
            "index.html": page,
        }
        stored = stamped({"dataset": facts, "split": split, "clips": listed})
        folder.write({**results, "preview.json": to_json(stored)})
    return [out / name for name in results]


def _first_clips(
    source: Simulator | str | Path, split: str, clips: int
) -> tuple[list[Clip], dict[str, Any]]:
    """With what is known of their source."""
    if not isinstance(source, Simulator) and is_data_set(source):
        dataset = ClipDataset(source, split)
        shown = [dataset.clip(index) for index in range(min(clips, dataset.clips))]
        return shown, {key: value for key, value in dataset.info.items() if key != "shards"}
    simulator = source if isinstance(source, Simulator) else Simulator(str(source))
    return [simulator.clip(index, split) for index in range(clips)], simulator.description()


def is_data_set(source: str | Path) -> bool:
    """A bare name is a system, unless a data set of that name lies here."""
    path = Path(source)
    if path.suffix == ".py" or ".py:" in path.name:
        return False
    return (path / "dataset.json").exists() or path.name != str(source)
