"""Splitting examples by group, and recording by a hash of its content which a model has seen."""

import base64
import bisect
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import PIL.Image
from pydantic import AfterValidator, BaseModel, Field

from framecast._common.errors import InputError, check_choice, note
from framecast._common.progress import with_progress
from framecast.codecs.text import tokenize
from framecast.codecs.video import Segment, ShardClip
from framecast.readers import BadRecords
from framecast.readers.files import list_folder, walk
from framecast.tasks import Example, Task

_HASH_BYTES = 8
_PIECE, _PIECES = 2**20, 16
_MOST_VAL_GROUPS, _FEW_GROUPS = 500, 5
# Where a smaller share of the texts lies within others, they do so by chance.
_LEAST_NESTED, _SAMPLED_TEXTS = 0.5, 300


@dataclass(frozen=True)
class HashedExample:
    example: Example
    key: bytes  # of its inputs
    group: bytes


Splits = dict[str, list[HashedExample]]


def _pack(hashes: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(set(hashes)))).decode()


def _unpack(text: str) -> set[bytes]:
    packed = base64.b64decode(text)
    return {packed[start : start + _HASH_BYTES] for start in range(0, len(packed), _HASH_BYTES)}


def _check_packed(text: str) -> str:
    if len(base64.b64decode(text, validate=True)) % _HASH_BYTES:
        raise ValueError("a record that was cut short would let training examples be scored")
    return text


class SplitRecord(BaseModel, extra="forbid", strict=True):
    """What a run keeps of its split: packed hashes of examples, and of groups."""

    seen: Annotated[str, Field(min_length=1), AfterValidator(_check_packed)]
    val: Annotated[str, Field(min_length=1), AfterValidator(_check_packed)]
    groups: Annotated[str, AfterValidator(_check_packed)]
    is_whole: bool = True  # it names all that trained the model

    def merged(self, others: Sequence[Self | None]) -> Self:
        """With all that the others saw. None stands for training that left no record."""
        known = [record for record in (self, *others) if record]
        seen = _pack(key for record in known for key in _unpack(record.seen))
        groups = _pack(key for record in known for key in _unpack(record.groups))
        is_whole = all(record and record.is_whole for record in (self, *others))
        return self.model_copy(update={"seen": seen, "groups": groups, "is_whole": is_whole})


def split_for_training(
    task: Task, items: Sequence[HashedExample], seed: int
) -> tuple[Splits, SplitRecord]:
    """train, val and test, and the record that `select_for_evaluation` needs."""
    splits = _as_given(items)
    train, unused, by_group = splits.pop("train", []), list[HashedExample](), True
    if not train:
        raise InputError(f"The data has no train split, only {' and '.join(splits)}.")
    held_out = {item.key for part in splits.values() for item in part}
    if overlap := sum(item.key in held_out for item in train):
        note(f"{overlap:,} training examples are also held out, and are left out of training.")
        train = [item for item in train if item.key not in held_out]
    tested = {item.group for item in splits.get("test", ())}
    if sharing := sum(item.group in tested for item in train):
        note(f"In the data's own split, {sharing:,} training examples share a group with the test.")
    if wanted := [name for name in ("val", "test") if name not in splits]:
        by_group = len({item.group for item in train}) >= _FEW_GROUPS or not any(map(_start, train))
        if by_group:
            made = _by_group(task, train, wanted, seed)
        else:
            made = _by_time(train, wanted, task.answer.most_frames)
        train, unused = made.pop("train"), made.pop("unused")
        splits |= made
    splits = {"train": train, "val": splits["val"], "test": splits["test"]}
    if not all(splits.values()):
        count = len({item.group for item in items})
        within = f", in groups that number {count:,}," if count < len(items) else ""
        raise InputError(
            f"{len(items):,} examples{within} are too few to hold any out and still train on every "
            "label. Give more, or give a train, a val and a test split."
        )
    return splits, SplitRecord(
        seen=_pack(item.key for item in [*train, *splits["val"], *unused]),
        val=_pack(item.key for item in splits["val"]),
        groups=_pack(item.group for item in [*train, *splits["val"]] if by_group),
    )


def select_for_evaluation(
    items: Sequence[HashedExample], split: str, record: SplitRecord | None
) -> tuple[list[HashedExample], dict[str, Any]]:
    """The examples to score, and their overlap with training. An export has no `record`."""
    check_choice("split", split, ("test", "val", "all"))
    seen, val, groups = (_unpack(getattr(record, name, "")) for name in ("seen", "val", "groups"))
    given = _as_given(items)
    if split == "val" and not record:
        raise InputError(
            "An export has no record of which examples validated it. Give its run, or --split test."
        )
    if split == "val":
        pool = kept = [item for item in items if item.key in val]
    elif "test" in given and split == "test":
        pool = given["test"]
        note(f"The data's own test split is scored: {len(pool):,} of {len(items):,} examples.")
        kept = [item for item in pool if item.key not in seen]
    else:
        if not record and split == "test":
            note("The model has no record of what trained it, so all of this data is scored.")
        pool = list(items)
        kept = [item for item in pool if item.key not in seen and item.group not in groups]
    if not kept and split == "val":
        raise InputError("None of this data validated the model. Give the data that trained it.")
    if not kept:
        raise InputError("All of this data trained the model. Give other data.")
    sharing = sum(item.group in groups for item in kept) if split != "val" else 0
    counts = {"left_out": len(pool) - len(kept), "sharing_a_group": sharing}
    return kept, counts | {"can_be_checked": bool(record and record.is_whole)}


def training_part(
    items: Sequence[HashedExample], scored: Sequence[HashedExample], record: SplitRecord | None
) -> list[Example]:
    """Those that trained the model, or without a record, the data's own training split."""
    if record is None:
        kept = [item for item in items if item.example.split == "train"]
    else:
        trained, groups = _unpack(record.seen) - _unpack(record.val), _unpack(record.groups)
        kept = [item for item in items if item.key in trained and item.group in groups]
    keys = {item.key for item in scored}
    return [item.example for item in kept if item.key not in keys]


def _as_given(items: Sequence[HashedExample]) -> Splits:
    """One split alone is ignored. Without a test split, the validation split is kept for that."""
    splits: Splits = defaultdict(list)
    for item in items:
        splits[item.example.split or "train"].append(item)
    if len(splits) == 1:
        return {"train": list(items)}
    if "test" not in splits:
        splits["test"] = splits.pop("val")
    return dict(splits)


def _by_group(
    task: Task, items: Sequence[HashedExample], wanted: Sequence[str], seed: int
) -> Splits:
    groups, is_whole = _groups(task, items)
    order = sorted(set(filter(None, groups)), key=lambda group: short_hash(str(seed), group))
    count = max(1, round(len(order) / 10))
    count = count if "test" in wanted else min(count, _MOST_VAL_GROUPS)
    # The last group in the order that holds a label stays, so that none is unseen.
    rank, keeper = {group: place for place, group in enumerate(order)}, dict[str, int]()
    for item, group in zip(items, groups, strict=True):
        for label in task.answer.classes(item.example.fields[task.answer.field]):
            keeper[label] = max(keeper.get(label, 0), rank[group] if group else len(order))
    kept = {*keeper.values(), len(order) - 1}
    free = [group for place, group in enumerate(order) if place not in kept]
    split_of = {group: name for i, name in enumerate(wanted) for group in free[i * count :][:count]}
    splits: Splits = {name: [] for name in ("train", "unused", *wanted)}
    placed = [split_of.get(group or b"", "train") for group in groups]
    first_split: dict[bytes, str] = {}  # an input may stand in several groups
    for name in ("train", *wanted):
        for item, its_split, whole in zip(items, placed, is_whole, strict=True):
            if its_split == name:
                is_alone = first_split.setdefault(item.key, name) == name
                splits[name if name == "train" or (whole and is_alone) else "unused"].append(item)
    if unused := len(splits["unused"]):
        note(f"{unused:,} phrases or copies within held-out groups are neither trained nor scored.")
    return splits


def _groups(task: Task, items: Sequence[HashedExample]) -> tuple[list[bytes | None], list[bool]]:
    """Each item's group, or None if it must train; and whether it may be scored."""
    texts = [item.example.fields[task.inputs[0].field] for item in items]
    is_text = len(task.inputs) == 1 and all(isinstance(text, str) for text in texts)
    is_ungrouped_text = is_text and items and items[0].example.group is None
    sentences = sentence_of_each(texts) if is_ungrouped_text else None
    if sentences is None:
        return [item.group for item in items], [True] * len(items)
    groups = [None if index is None else items[index].group for index in sentences]
    return groups, [group == item.group for group, item in zip(groups, items, strict=True)]


def sentence_of_each(texts: Sequence[str]) -> list[int | None] | None:
    """For sets that list phrases as rows, as SST-2 does: each one's sentence, if it has but one."""
    rows = [" ".join(["", *tokenize(text), ""]) for text in texts]
    joined, sample = "\n".join(set(rows)), rows[:: 1 + len(rows) // _SAMPLED_TEXTS]
    if sum(joined.count(row) > 1 for row in sample) < _LEAST_NESTED * len(sample):
        return None
    sentences_with: dict[str, list[int]] = defaultdict(list)
    found: list[int | None] = [None] * len(rows)
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        row, words = rows[index], set(rows[index].split())
        rarest = min((sentences_with[word] for word in words), key=len, default=[])
        holders = (other for other in rarest if row in rows[other])
        found[index] = next(holders, index)
        if found[index] == index:
            for word in words:
                sentences_with[word].append(index)
        elif next(holders, None) is not None:
            found[index] = None
    return found


def _start(item: HashedExample) -> int:
    values = item.example.fields.values()
    return max((value.start for value in values if isinstance(value, Segment)), default=0)


def _by_time(items: Sequence[HashedExample], wanted: Sequence[str], length: int) -> Splits:
    """By segments of `length` frames. One that straddles a cut is unused."""
    by_video = defaultdict(list)
    for item in items:
        by_video[item.group].append(item)
    splits: Splits = {name: [] for name in ("train", "unused", *wanted)}
    for segments in by_video.values():
        starts: list[int] = []
        for start in sorted(map(_start, segments)):
            starts += [start] if not starts or start >= starts[-1] + length else []
        block = max(1, round(0.15 * len(starts)))
        cuts = starts[-block * len(wanted) :: block] if len(starts) > len(wanted) else []
        for item in segments:
            first, last = (bisect.bisect(cuts, _start(item) + step) for step in (0, length - 1))
            splits[("train", *wanted)[first] if first == last else "unused"].append(item)
    note(f"With so few videos, the end of each is held out for {' and '.join(wanted)}.")
    return splits


def hash_examples(task: Task, examples: Sequence[Example], hasher: "Hasher") -> list[HashedExample]:
    """Without a group of its own, an example stands with those of the same first input."""
    bad, found = BadRecords(), []
    for example in with_progress("Reading", examples):
        with bad.at(example.place):
            first, *rest = (example.fields[codec.field] for codec in task.inputs)
            keys = [hasher.of(value) for value in (first, *rest)]
            own = hasher.of_video(first.video) if isinstance(first, Segment) else keys[0]
            group = own if example.group is None else short_hash("group", str(example.group))
            found.append(HashedExample(example, short_hash(*keys), group))
    bad.raise_any()
    return found


def short_hash(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
        digest.update(b"\0")
    return digest.digest()[:_HASH_BYTES]


class Hasher:
    """Hashes values by what they hold, so that a moved or renamed copy is the same example."""

    def __init__(self) -> None:
        self._known: dict[Path | ShardClip, bytes] = {}
        self._videos: dict[int, tuple[Any, bytes]] = {}  # by id, and held so that it stays theirs

    def of(self, value: Any) -> bytes:
        if isinstance(value, str):
            return short_hash(" ".join(tokenize(value)))
        if isinstance(value, Path | ShardClip):
            if value not in self._known:
                try:
                    self._known[value] = self._stored(value)
                except OSError as error:
                    place = error.filename or value
                    raise InputError(f"{place}: cannot read it ({error.strerror}).") from error
            return self._known[value]
        if isinstance(value, Segment):
            boxes = value.boxes[value.start :].tobytes()
            return short_hash(self.of_video(value.video), str(value.start), boxes)
        if isinstance(value, bytes | memoryview):
            return short_hash(value)
        if isinstance(value, tuple | list):
            return short_hash(*map(self.of, value))
        if isinstance(value, Mapping):  # its repr would leave out the middle of a long array
            return self.of(sorted(value.items(), key=lambda item: str(item[0])))
        if isinstance(value, PIL.Image.Image) or hasattr(value, "__array__"):
            array = np.asarray(value)
            is_plain = array.dtype.kind in "uif" and array.flags.c_contiguous  # so needs no copy
            return short_hash(str(array.shape), array.data if is_plain else array.tobytes())
        return short_hash(repr(value))

    def of_video(self, video: Any) -> bytes:
        """Once for all the segments that it is cut into."""
        if id(video) not in self._videos:
            self._videos[id(video)] = video, self.of(video)
        return self._videos[id(video)][1]

    def _stored(self, place: Path | ShardClip) -> bytes:
        """A large file is sampled at 16 places, and a folder at 16 frames."""
        if isinstance(place, ShardClip):
            clip = Segment(place)
            return short_hash(*(frame.tobytes() for frame in clip.read_whole([0, clip.length - 1])))
        if place.is_dir():
            frames = list_folder(place)
            sample = frames[:: 1 + len(frames) // _PIECES]
            return short_hash(str(len(frames)), *map(self._stored, sample))
        with place.open("rb") as file:
            size, pieces = place.stat().st_size, []
            for offset in range(0, size, max(_PIECE, size // _PIECES)):
                file.seek(offset)
                pieces.append(file.read(_PIECE))
        return short_hash(b"".join(pieces))


class FullHasher(Hasher):
    """Of every byte, for a resume. `Hasher` samples large media, and ignores a text's spacing."""

    def of(self, value: Any) -> bytes:
        return short_hash(value) if isinstance(value, str) else super().of(value)

    def _stored(self, place: Path | ShardClip) -> bytes:
        if isinstance(place, ShardClip):
            return short_hash(self.of(place.path), str(place.row))
        if place.is_dir():
            return short_hash(*(self._stored(path) for _, paths in walk(place) for path in paths))
        with place.open("rb") as file:
            return short_hash(hashlib.file_digest(file, "sha256").digest())
