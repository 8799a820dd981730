"""Media in folders: a folder for each class, or names such as 7_jackson_32.wav."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from framecast.codecs.image import Image
from framecast.codecs.video import Video
from framecast.errors import InputError, note
from framecast.example import Example
from framecast.readers.options import Options
from framecast.readers.places import split_named, walk
from framecast.tasks.task import Task
from framecast.text_files import read_text

_SPOKEN = re.compile(r"(\d)_([^_]+)_(\d+)")
# The spoken digits' own test split is each speaker's first five recordings of a digit.
_TESTED_RECORDINGS = 5
_TEXT_SUFFIXES = frozenset({".txt"})


def media_examples(root: Path, task: Task, options: Options) -> Iterator[Example]:
    field, paths = task.inputs[0].field, _media(root, task)
    spoken = [_SPOKEN.fullmatch(path.stem) for path in paths]
    if task.columns == [field]:
        for path in paths:
            yield Example({field: path}, str(path), _split(path, root))
    elif paths and all(spoken) and field == "audio" and not _has_classes(paths, root, spoken):
        yield from _spoken_digits(paths, root, task, options)
    else:
        for path, label in _labelled(paths, root):
            yield Example(_fields(task, path, label), str(path), _split(path, root))


def _fields(task: Task, path: Path, label: str) -> dict[str, object]:
    codec = task.inputs[0]
    return {codec.field: path if codec.suffixes else read_text(path), task.answer.field: label}


def _media(root: Path, task: Task) -> list[Path]:
    codec, found, ignored = task.inputs[0], [], 0
    for folder, paths in walk(root):
        kept = [p for p in paths if p.suffix.lower() in (codec.suffixes or _TEXT_SUFFIXES)]
        frames = [p for p in paths if p.suffix.lower() in Image.suffixes]
        is_clip = isinstance(codec, Video) and not kept and len(frames) > 1
        found += [folder] if is_clip else kept
        ignored += len(paths) - len(frames if is_clip else kept)
    if ignored and found:
        note(f"{ignored:,} files in {root} are not {codec.field}, and are ignored.")
    return found


def _split(path: Path, root: Path) -> str | None:
    return next(filter(None, map(split_named, path.relative_to(root).parts[:-1])), None)


def _class_folders(path: Path, root: Path) -> list[str]:
    """Below the split's folder. Where the split lies within the class, those above it."""
    parts = list(path.relative_to(root).parts[:-1])
    cut = next((i for i, name in enumerate(parts) if split_named(name)), -1)
    return parts[cut + 1 :] or parts[: max(cut, 0)]


def _labelled(paths: Sequence[Path], root: Path) -> Iterator[tuple[Path, str]]:
    """A class is the first folder in which the files differ."""
    folders = {path: _class_folders(path, root) for path in paths}
    classed = [names for names in folders.values() if names]
    depth = 0
    while (
        classed and len({n[depth] for n in classed}) == 1 and all(n[depth + 1 :] for n in classed)
    ):
        depth += 1
    if paths and not classed:
        raise InputError(
            f"The files in {root} have no labels. Put them in a folder for each class, or give a "
            "CSV or JSONL file that lists them with their labels."
        )
    if loose := [path for path in paths if not folders[path]]:
        note(f"{len(loose):,} files lie in no class's folder, and are left out: {loose[0]}")
    return ((path, names[depth]) for path, names in folders.items() if names)


def _has_classes(paths: Sequence[Path], root: Path, spoken: Sequence[re.Match[str] | None]) -> bool:
    """Folders that are neither one for all nor one for each speaker, as AudioMNIST's are."""
    homes = [tuple(_class_folders(path, root)) for path in paths]
    pairs = {(home, match[2]) for home, match in zip(homes, spoken, strict=True) if match}
    return len(set(homes)) > 1 and len(pairs) > len(set(homes))


def _spoken_digits(
    paths: Sequence[Path], root: Path, task: Task, options: Options
) -> Iterator[Example]:
    by_speaker = (options.group_by or "").lower() == "speaker"
    names = [path.stem.split("_") for path in paths]
    has_own_split = not by_speaker and max(int(n[2]) for n in names) >= 2 * _TESTED_RECORDINGS
    for path, (digit, speaker, take) in zip(paths, names, strict=True):
        own = "test" if int(take) < _TESTED_RECORDINGS else "train"
        split = _split(path, root) or (own if has_own_split else None)
        yield Example(_fields(task, path, digit), str(path), split, speaker if by_speaker else None)
