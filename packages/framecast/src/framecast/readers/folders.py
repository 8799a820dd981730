"""Media in folders: a folder for each class, or spoken digits named as in 7_jackson_32.wav."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from framecast._common.errors import InputError, note
from framecast._common.text import read_text
from framecast.codecs.image import Image
from framecast.codecs.video import Video
from framecast.readers.files import split_named, split_within, walk
from framecast.readers.tables import ReadOptions
from framecast.tasks import Example, Task

_SPOKEN = re.compile(r"(\d)_([^_]+)_(\d+)")
# Free Spoken Digits' own test split is each speaker's first five recordings of a digit.
_FSDD, _TESTED_RECORDINGS = {"george", "jackson", "lucas", "nicolas", "theo", "yweweler"}, 5
# The first of the five folds for digits, by Becker et al.
_AUDIO_MNIST = {f"{n:02}": "train" for n in range(1, 61)}
_AUDIO_MNIST |= {f"{n:02}": "val" for n in (4, 11, 12, 15, 21, 27, 31, 41, 44, 47, 50, 59)}
_AUDIO_MNIST |= {f"{n:02}": "test" for n in (5, 13, 18, 22, 26, 32, 33, 42, 45, 51, 52, 60)}
_LEAST_SPEAKERS = 3  # one for each split
_LEAST_SPOKEN = 0.9  # of the files; the rest are strays


class _Location(NamedTuple):
    split: str | None
    folders: tuple[str, ...]  # below the split's; or above it, where it lies within the class


def folder_examples(root: Path, task: Task, options: ReadOptions) -> Iterator[Example]:
    codec, paths = task.inputs[0], _media_files(root, task)
    if options.inputs_only:
        for path in paths:
            yield Example({codec.field: path if codec.suffixes else read_text(path)}, str(path))
        return
    field, located = codec.field, _locate(paths, root)
    if task.columns == [field]:
        for path, where in located.items():
            yield Example({field: path}, str(path), where.split)
    elif field == "audio" and _are_spoken_digits(located):
        yield from _spoken_digits(located, task, options)
    else:
        for path, label in _labelled(located, root):
            yield Example(_fields(task, path, label), str(path), located[path].split)


def _fields(task: Task, path: Path, label: str) -> dict[str, object]:
    codec = task.inputs[0]
    return {codec.field: path if codec.suffixes else read_text(path), task.answer.field: label}


def _media_files(root: Path, task: Task) -> list[Path]:
    codec, found, ignored = task.inputs[0], [], []
    suffixes = codec.suffixes or frozenset({".txt"})
    for folder, paths in walk(root):
        kept = [p for p in paths if p.suffix.lower() in suffixes]
        frames = [p for p in paths if p.suffix.lower() in Image.suffixes]
        is_clip = isinstance(codec, Video) and not kept and len(frames) > 1
        found += [folder] if is_clip else kept
        used = Image.suffixes if is_clip else suffixes
        ignored += [p for p in paths if p.suffix.lower() not in used]
    if ignored and not found:
        raise InputError(
            f"{root} holds no examples of {task.name}: it has files such as {ignored[0]}, and "
            f"those that are read end in {', '.join(sorted(suffixes))}."
        )
    if ignored:
        note(f"{len(ignored):,} files are not {codec.field}, and are ignored: {ignored[0]}")
    return found


def _locate(paths: Sequence[Path], root: Path) -> dict[Path, _Location]:
    """A folder's siblings tell whether it is a split: beside bus/ and car/, train/ is a class."""
    parts = {path: path.relative_to(root).parts[:-1] for path in paths}
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for names in set(parts.values()):
        for depth, name in enumerate(names):
            children[names[:depth]].add(name)
    levels = {above for above in list(children) if _are_splits(above, children, root)}
    located = {}
    for path, names in parts.items():
        cut = max((d for d in range(len(names)) if names[:d] in levels), default=-1)
        split = split_within(names[cut]) if cut >= 0 else None
        if split or cut < 0:
            located[path] = _Location(split, names[cut + 1 :] or names[: max(cut, 0)])
    if outside := [path for path in paths if path not in located]:
        note(f"{len(outside):,} files outside the split folders are left out: {outside[0]}")
    return located


def _are_splits(
    above: tuple[str, ...], children: Mapping[tuple[str, ...], set[str]], root: Path
) -> bool:
    names = sorted(children[above])
    named = [name for name in names if split_within(name)]
    splits = set(map(split_within, named))
    # Among many classes, two may be called bullet_train and test_tube.
    are_classes = 2 * len(named) < len(names) and not any((*above, n) in children for n in named)
    if len(splits) > 1 and not are_classes:
        return True
    # Unpacking an archive often gives test_set/test_set.
    if len(names) == 1 and splits:
        return bool(split_named(names[0])) or splits == set(map(split_within, above[-1:]))
    below = [children.get((*above, name), set()) for name in names]
    if splits and len(names) > 1 and len(below[0]) > 1 and all(x == below[0] for x in below):
        raise InputError(
            f"In {root.joinpath(*above)}, {' and '.join(names)} hold the same classes. "
            "Name such folders train, val and test."
        )
    return False


def _labelled(located: Mapping[Path, _Location], root: Path) -> Iterator[tuple[Path, str]]:
    """A class is the first folder in which the files differ."""
    paths, folders = list(located), {path: where.folders for path, where in located.items()}
    classed = [names for names in folders.values() if names]
    if paths and not classed:
        raise InputError(
            f"The files in {root} have no labels. Put them in a folder for each class, or give a "
            "CSV or JSONL file that lists them with their labels."
        )
    depth = 0
    while len({n[depth] for n in classed}) == 1 and all(n[depth + 1 :] for n in classed):
        depth += 1
    if loose := [path for path in paths if not folders[path]]:
        note(f"{len(loose):,} files are not in a class folder, and are left out: {loose[0]}")
    return ((path, names[depth]) for path, names in folders.items() if names)


def _are_spoken_digits(located: Mapping[Path, _Location]) -> bool:
    """So named, and in one folder or in one for each speaker, as AudioMNIST's are."""
    names = {path: match for path in located if (match := _SPOKEN.fullmatch(path.stem))}
    folders = {located[path].folders for path in names}
    speakers = {(located[path].folders, match[2]) for path, match in names.items()}
    digits = {(located[path].folders, match[1]) for path, match in names.items()}
    is_by_speaker = len(speakers) == len(folders) < len(digits)
    has_other_class = any(where.folders not in {*folders, ()} for where in set(located.values()))
    is_most = len(names) > _LEAST_SPOKEN * len(located) and not has_other_class
    return is_most and (len(folders) == 1 or is_by_speaker)


def _spoken_digits(
    located: Mapping[Path, _Location], task: Task, options: ReadOptions
) -> Iterator[Example]:
    paths = [path for path in located if _SPOKEN.fullmatch(path.stem)]
    if strays := [path for path in located if not _SPOKEN.fullmatch(path.stem)]:
        note(f"{len(strays):,} files are not named digit_speaker_n, and are left out: {strays[0]}")
    note("The files are named as spoken digits are, so each label is its name's first digit.")
    names = [path.stem.split("_") for path in paths]
    given = [located[path].split for path in paths]
    speakers = {n[1] for n, split in zip(names, given, strict=True) if split in (None, "train")}
    is_asked = (options.group_by or "").lower() == "speaker"
    if options.group_by and not (is_asked or options.may_lack_group):
        raise InputError(f"Spoken digits have no {options.group_by} to group by, only speaker.")
    can_split = len(speakers) >= _LEAST_SPEAKERS and not speakers <= _FSDD
    by_speaker = is_asked or (options.splits_speakers and can_split)
    is_audio_mnist = by_speaker and not is_asked and speakers == _AUDIO_MNIST.keys()
    by_take = not by_speaker and max(int(n[2]) for n in names) >= 2 * _TESTED_RECORDINGS
    if not any(given):
        note(_how_split(speakers, by_speaker, is_audio_mnist))
    for path, (digit, speaker, take), split in zip(paths, names, given, strict=True):
        if not any(given) and is_audio_mnist:
            split = _AUDIO_MNIST[speaker]
        elif not split and by_take:
            split = "test" if int(take) < _TESTED_RECORDINGS else "train"
        yield Example(_fields(task, path, digit), str(path), split, speaker if by_speaker else None)


def _how_split(speakers: set[str], by_speaker: bool, is_audio_mnist: bool) -> str:
    if by_speaker:
        how = ", as in AudioMNIST's first fold" if is_audio_mnist else ""
        return f"They are split by speaker{how}."
    if len(speakers) < _LEAST_SPEAKERS:
        why = f"since a split by speaker needs {_LEAST_SPEAKERS}."
    elif speakers <= _FSDD:
        why = "as in Free Spoken Digits' own split. To keep them apart, pass --group-by speaker."
    else:
        why = "as when this run began. A new run keeps them apart."
    return f"Speakers are on both sides of the split, {why}"
