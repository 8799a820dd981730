"""Data sets with a layout of their own: simdata, MNIST, LaSOT, OTB, CLEVRER, TGIF-QA, TinyVIRAT."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from framecast._common.errors import InputError, note
from framecast._common.stored import check_format
from framecast._common.tables import Row, Table
from framecast._common.text import read_bytes, read_text
from framecast.codecs import Array
from framecast.codecs.boxes import FIRST_FRAME, split_first_frame
from framecast.codecs.image import Image
from framecast.codecs.video import ShardClip, Video
from framecast.readers.files import list_folder, split_named, split_within, walk
from framecast.tasks import Example

_SIMDATA_MANIFEST = "dataset.json"
_BOX_FILE = re.compile(r"groundtruth.*\.txt", re.IGNORECASE)
_HIDDEN_FILES = ("out_of_view.txt", "full_occlusion.txt")
# OTB's sequences with fewer boxes than frames: by name and number of boxes, the frame of the first.
_OTB_FIRST_FRAMES = {
    ("david", 471): 300,
    ("diving", 215): 1,
    ("football1", 74): 1,
    ("freeman3", 460): 1,
    ("freeman4", 283): 1,
}
_TGIF_TABLE = re.compile(r"(?:train|test|total)_(frameqa|count|action|transition)_question\.")
_TGIF_TASKS = {name.lower(): name for name in ("FrameQA", "Count", "Action", "Transition")}


def is_simdata(folder: Path) -> bool:
    return (folder / _SIMDATA_MANIFEST).is_file() and any(folder.glob("*-00000.h5"))


def simdata_examples(folder: Path, columns: list[str], *, with_ood: bool) -> Iterator[Example]:
    place = folder / _SIMDATA_MANIFEST
    try:
        manifest = json.loads(read_text(place))
        check_format(manifest, place)
        for shard in manifest["shards"]:
            place = folder / Path(shard["file"]).name
            if (split := place.name.partition("-")[0]) != "ood" or with_ood:
                yield from _shard_examples(place, split, columns)
    except (OSError, LookupError, TypeError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{place} is missing or damaged ({error!r}). Run the same `simdata generate` again."
        ) from error


def _shard_examples(path: Path, split: str, columns: list[str]) -> Iterator[Example]:
    with h5py.File(path, "r", locking=False) as file:
        count, is_pixels = len(file["frames"]), file["frames"].dtype == np.uint8
        tracks = (file["boxes"][:], file["static"][:]) if "boxes" in columns else None
    if not is_pixels:
        raise InputError(f"{path} holds float fields, and framecast needs images.")
    scenes = _scene_labels(path, count) if {"labels", "question"} & {*columns} else [{}] * count
    for row, scene in enumerate(scenes):
        fields = {"video": ShardClip(path, row), **scene}
        place = f"{path}, clip {row}"
        if tracks is not None:
            boxes, is_static = (track[row] for track in tracks)
            for body in np.flatnonzero(np.isfinite(boxes[0, :, 0]) & ~is_static).tolist():
                yield Example(fields | {"boxes": boxes[:, body]}, f"{place}, body {body}", split)
        elif "question" in columns:
            yield from (Example(fields | asked, place, split) for asked in scene["questions"])
        else:
            yield Example(fields, place, split)


def _scene_labels(shard: Path, count: int) -> list[dict[str, Any]]:
    path = shard.with_suffix(".jsonl")
    if not path.exists():
        raise InputError(
            f"{path} is missing. Make the scenes with `simdata generate balls2d --labels`."
        )
    scenes = [row.record for row in Table(path, [])]
    if len(scenes) != count:
        raise InputError(f"{path} has {len(scenes)} lines for {count} clips. Generate it again.")
    return scenes


def is_idx_images(path: Path) -> bool:
    return "idx3" in path.name.lower() and path.is_file()


def idx_examples(images: Path, *, inputs_only: bool = False) -> Iterator[Example]:
    if inputs_only:
        for index, image in enumerate(_read_idx(images, 3)):
            yield Example({"image": image}, f"{images}, image {index}")
        return
    labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
    if not labels.exists():
        raise InputError(f"{images} has no labels beside it: {labels.name} is missing.")
    pixels, classes = _read_idx(images, 3), _read_idx(labels, 1)
    if len(pixels) != len(classes):
        raise InputError(f"{labels} has {len(classes):,} labels for {len(pixels):,} images.")
    for index, (image, label) in enumerate(zip(pixels, classes.tolist(), strict=True)):
        place = f"{images}, image {index}"
        yield Example({"image": image, "label": label}, place, split_within(images.name))


def _read_idx(path: Path, axes: int) -> Array:
    stored, offset = read_bytes(path), 4 * (1 + axes)
    try:
        magic, *shape = np.frombuffer(stored[:offset], ">u4").tolist()
        if magic != 0x800 + axes:
            raise ValueError("it does not start as one")
        return np.frombuffer(stored, np.uint8, offset=offset).reshape(shape)
    except ValueError as error:
        raise InputError(f"{path} is not a whole idx file ({error}).") from error


def tracking_examples(root: Path) -> Iterator[Example]:
    """Folders with frames or one video, and a file of boxes. LaSOT lists its test sequences."""
    tested = root / "testing_set.txt"
    held_out = set(read_text(tested).split()) if tested.exists() else None
    is_empty = True
    for folder, paths in walk(root):
        for found in (path for path in paths if _BOX_FILE.fullmatch(path.name)):
            first, text = split_first_frame(read_text(found))
            if not (lines := [line for line in text.split("\n") if line.strip()]):
                note(f"{found} has no boxes, and is left out.")  # as one of OTB's Human4
                continue
            for flags in (path for path in paths if path.name in _HIDDEN_FILES):
                hidden = [flag == "1" for flag in re.findall(r"\d+", read_text(flags))]
                if len(hidden) != len(lines):
                    raise InputError(f"{flags} has {len(hidden)} flags for {len(lines)} boxes.")
                lines = ["0,0,0,0" if hidden[n] else line for n, line in enumerate(lines)]
            split = next(filter(None, map(split_named, folder.relative_to(root).parts)), None)
            if held_out is not None:
                split = "test" if folder.name in held_out else "train"
            is_empty, video = False, _video_in(folder, paths)
            first = _otb_first_frame(folder, video, len(lines)) if first is None else first
            lines = lines if first is None else [f"{FIRST_FRAME}={first}", *lines]
            yield Example({"video": video, "boxes": "\n".join(lines)}, str(found), split)
    if is_empty:
        raise InputError(
            f"{root} holds no groundtruth.txt. Put one beside each video or img/ folder, with a "
            "line x,y,w,h for each frame, or give a table with the columns video and boxes."
        )


def _otb_first_frame(folder: Path, video: Path, boxes: int) -> str | None:
    first = _OTB_FIRST_FRAMES.get((folder.resolve().name.lower(), boxes))
    if first is None or not video.is_dir():
        return None
    if sum(path.suffix.lower() in Image.suffixes for path in list_folder(video)) <= boxes:
        return None  # a copy that was cut to its boxes
    note(f"{folder}: the boxes are of frames {first} to {first + boxes - 1}, as in OTB.")
    return str(first)


def _video_in(folder: Path, paths: list[Path]) -> Path:
    if (folder / "img").is_dir():
        return folder / "img"
    files = [path for path in paths if path.suffix.lower() in Video.suffixes]
    has_frames = sum(path.suffix.lower() in Image.suffixes - Video.suffixes for path in paths) > 1
    return files[0] if len(files) == 1 and not has_frames else folder


def flat_rows(rows: Iterable[Row], path: Path) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """With their places. Each of the questions on one of CLEVRER's scenes is a row."""
    skipped = 0
    for record, _, place in rows:
        fields = record if isinstance(record, dict) else {}
        if isinstance(fields.get("questions"), list):
            scene = {key: value for key, value in record.items() if key != "questions"}
            for count, asked in enumerate(record["questions"], 1):
                if isinstance(asked, dict) and "choices" in asked:
                    skipped += 1
                else:
                    row = scene | asked if isinstance(asked, dict) else asked
                    yield f"{place}, question {count}", row
        elif "path" in fields and isinstance(fields.get("label"), list):
            # TinyVIRAT writes one label in several cases.
            yield place, record | {"label": [str(label).lower() for label in record["label"]]}
        else:
            yield place, record
    if skipped:
        note(f"{path}: {skipped:,} multiple-choice questions are left out.")


def by_source_video(examples: list[Example]) -> Iterator[Example]:
    """TinyVIRAT's clips of one camera recording share a folder, named for its date."""
    for example in examples:
        folder = str(example.fields.get("video", "")).rpartition("/")[0]
        is_virat = folder.startswith(("VIRAT_", "2018-")) and example.group is None
        yield replace(example, group=folder) if is_virat else example


def one_tgif_task(tables: list[tuple[Path, str | None]]) -> list[tuple[Path, str | None]]:
    """TGIF-QA keeps its four tasks in one folder. Two answer with the number of a choice."""
    matches = {path: _TGIF_TABLE.match(path.name.lower()) for path, _ in tables}
    tasks = {path: _TGIF_TASKS[match[1]] for path, match in matches.items() if match}
    if not tasks:
        return tables
    chosen, *others = (name for name in _TGIF_TASKS.values() if name in tasks.values())
    if chosen not in ("FrameQA", "Count"):
        raise InputError(
            f"{next(iter(tasks))} holds multiple-choice questions, which framecast does not "
            "answer. Of TGIF-QA, give the FrameQA or the Count tables."
        )
    if others:
        way = " For Count, give a folder with its tables alone." * ("Count" in others)
        note(f"Of TGIF-QA's tasks, {chosen} is read. Left out: {', '.join(others)}.{way}")
    return [(path, split) for path, split in tables if tasks.get(path, chosen) == chosen]
