"""A look at a few clips, of a system or of a data set."""

from pathlib import Path
from typing import Literal

from simdata import files
from simdata._common.errors import InputError, check_at_least, unknown
from simdata.reports import pictures
from simdata.reports.pages import write_page, write_results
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
    out = Path(out)
    kind = out.suffix.lower()[1:] if out.suffix.lower()[1:] in _ENCODERS else None
    if video not in _ENCODERS:
        raise unknown("video format", video, _ENCODERS)
    check_at_least(1, clips=clips)
    if clips > _MOST_CLIPS:
        raise InputError(f"A preview shows {_MOST_CLIPS} clips at most.")
    if not isinstance(source, Simulator) and is_data_set(source):
        dataset = ClipDataset(source, split)
        shown = [dataset.clip(index) for index in range(min(clips, dataset.clips))]
        facts = {key: value for key, value in dataset.info.items() if key != "shards"}
    else:
        simulator = source if isinstance(source, Simulator) else Simulator(str(source))
        shown, facts = [simulator.clip(i, split) for i in range(clips)], simulator.description()

    if kind:
        paths = [out, out.with_suffix(".png")]
        if taken := next((path for path in paths if path.exists() and not overwrite), None):
            raise InputError(f"{taken} exists. Choose another --out, or pass --overwrite.")
        files.claim(out.parent, [path.name for path in paths], overwrite=True)
    else:
        paths = [out / f"preview.{video}", out / "contact-sheet.png", out / "index.html"]
        files.claim(out, _RESULTS, overwrite=overwrite)
    film, sheet = _ENCODERS[kind or video](shown), pictures.contact_sheet(shown)
    files.write_bytes(paths[0], film)
    files.write_bytes(paths[1], sheet)
    if not kind:
        listed = [{"parameters": dict(clip.parameters), "labels": clip.labels} for clip in shown]
        write_results(out / "preview.json", {"dataset": facts, "split": split, "clips": listed})
        film = film if video == "gif" else pictures.gif(shown)
        page = {"facts": facts, "split": split, "clips": shown, "gif": film, "sheet": sheet}
        write_page(paths[2], "preview.html", **page)
    return paths


def is_data_set(source: str | Path) -> bool:
    """A bare name is a system, unless a data set of that name lies here."""
    path = Path(source)
    if path.suffix == ".py" or ".py:" in path.name:
        return False
    return (path / "dataset.json").exists() or path.name != str(source)
