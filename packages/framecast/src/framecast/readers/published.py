"""The layouts of the thesis's data sets: CLEVRER, TGIF-QA, TinyVIRAT, LaSOT, OTB and MNIST."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from framecast._common.errors import InputError, note
from framecast._common.tables import Row
from framecast._common.text import read_bytes, read_text
from framecast.codecs.box_lists import FIRST_FRAME, first_frame_apart
from framecast.codecs.image import Image
from framecast.codecs.video import Video
from framecast.example import Example
from framecast.readers.places import listed, split_named, split_within, walk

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
_TGIF_TASKS = {
    "frameqa": "FrameQA",
    "count": "Count",
    "action": "Action",
    "transition": "Transition",
}


def flat_rows(rows: Iterable[Row], path: Path) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """With their places. Each of the questions on one of CLEVRER's scenes is a row."""
    skipped = 0
    for record, _, place in rows:
        if isinstance(record, dict) and isinstance(record.get("questions"), list):
            scene = {key: value for key, value in record.items() if key != "questions"}
            for count, asked in enumerate(record["questions"], 1):
                if isinstance(asked, dict) and "choices" in asked:
                    skipped += 1
                else:
                    yield (
                        f"{place}, question {count}",
                        scene | asked if isinstance(asked, dict) else asked,
                    )
        elif (
            isinstance(record, dict) and "path" in record and isinstance(record.get("label"), list)
        ):
            # TinyVIRAT writes one label in several cases.
            yield place, record | {"label": [str(label).lower() for label in record["label"]]}
        else:
            yield place, record
    if skipped:
        note(f"{path}: {skipped:,} multiple-choice questions are left out, as in the thesis.")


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


def tracked_sequences(root: Path) -> Iterator[Example]:
    """Folders with frames or one video, and a file of boxes. LaSOT lists its test sequences."""
    tested = root / "testing_set.txt"
    held_out = set(read_text(tested).split()) if tested.exists() else None
    is_empty = True
    for folder, paths in walk(root):
        for found in (path for path in paths if _BOX_FILE.fullmatch(path.name)):
            first, text = first_frame_apart(read_text(found))
            if not (lines := [line for line in text.split("\n") if line.strip()]):
                note(f"{found} has no boxes, and is left out.")  # as one of OTB's Human4
                continue
            for flags in (path for path in paths if path.name in _HIDDEN_FILES):
                hidden = [flag == "1" for flag in re.findall(r"\d+", read_text(flags))]
                if len(hidden) != len(lines):
                    raise InputError(f"{flags} has {len(hidden)} flags for {len(lines)} boxes.")
                lines = [
                    "0,0,0,0" if gone else line for line, gone in zip(lines, hidden, strict=True)
                ]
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
    if sum(path.suffix.lower() in Image.suffixes for path in listed(video)) <= boxes:
        return None  # a copy that was cut to its boxes
    note(f"{folder}: the boxes are of frames {first} to {first + boxes - 1}, as in OTB.")
    return str(first)


def _video_in(folder: Path, paths: list[Path]) -> Path:
    if (folder / "img").is_dir():
        return folder / "img"
    files = [path for path in paths if path.suffix.lower() in Video.suffixes]
    has_frames = sum(path.suffix.lower() in Image.suffixes - Video.suffixes for path in paths) > 1
    return files[0] if len(files) == 1 and not has_frames else folder


def is_idx_images(path: Path) -> bool:
    return "idx3" in path.name.lower() and path.is_file()


def idx_examples(images: Path) -> Iterator[Example]:
    labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
    if not labels.exists():
        raise InputError(f"{images} has no labels beside it: {labels.name} is missing.")
    pixels, classes = _idx(images, 3), _idx(labels, 1)
    if len(pixels) != len(classes):
        raise InputError(f"{labels} has {len(classes):,} labels for {len(pixels):,} images.")
    for index, (image, label) in enumerate(zip(pixels, classes.tolist(), strict=True)):
        place = f"{images}, image {index}"
        yield Example({"image": image, "label": label}, place, split_within(images.name))


def _idx(path: Path, axes: int) -> np.ndarray[Any, Any]:
    stored, offset = read_bytes(path), 4 * (1 + axes)
    try:
        magic, *shape = np.frombuffer(stored[:offset], ">u4").tolist()
        if magic != 0x800 + axes:
            raise ValueError("it does not start as one")
        return np.frombuffer(stored, np.uint8, offset=offset).reshape(shape)
    except ValueError as error:
        raise InputError(f"{path} is not a whole idx file ({error}).") from error
