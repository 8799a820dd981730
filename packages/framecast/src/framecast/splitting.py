"""Dividing examples by group, and recording by content which of them a model has seen."""

import base64
import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framecast import phrases
from framecast._common.errors import InputError, note, unknown
from framecast._common.progress import progress_bar
from framecast.codecs.footage import Excerpt
from framecast.example import Example
from framecast.identity import KEY_BYTES, Identities, hashed
from framecast.problems import Problems
from framecast.tasks.task import Task

_MOST_CARVED, _FEW_GROUPS = 500, 5


@dataclass(frozen=True)
class Named:
    example: Example
    key: bytes  # of its inputs
    group: bytes


Splits = dict[str, list[Named]]


def named(task: Task, examples: Sequence[Example], identities: Identities) -> list[Named]:
    """Without a group of its own, an example stands with those of the same first input."""
    problems, found = Problems(), []
    with progress_bar("Reading", len(examples)) as advance:
        for example in examples:
            with problems.at(example.place):
                values = [example.fields[codec.field] for codec in task.inputs]
                keys = [identities.of(value) for value in values]
                own = (
                    identities.of_video(values[0].video)
                    if isinstance(values[0], Excerpt)
                    else keys[0]
                )
                group = own if example.group is None else hashed("group", str(example.group))
                found.append(Named(example, hashed(*keys), group))
            advance(1)
    problems.raise_any()
    return found


def for_training(task: Task, items: Sequence[Named], seed: int) -> tuple[Splits, dict[str, str]]:
    """train, val and test, and the record that `for_evaluation` needs."""
    splits = _as_given(items)
    train, spent, by_group = splits.pop("train", []), list[Named](), True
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
            carved = _by_group(task, train, wanted, seed)
        else:
            carved = _by_time(train, wanted, task.answer.most_frames)
        train, spent = carved.pop("train"), carved.pop("spent")
        splits |= carved
    splits = {"train": train, "val": splits["val"], "test": splits["test"]}
    if not all(splits.values()):
        count = len({item.group for item in items})
        within = f", in groups that number {count:,}," if count < len(items) else ""
        raise InputError(
            f"{len(items):,} examples{within} are too few to hold any out, with some of each label "
            "left to train on. Give more, or give a train, a val and a test split."
        )
    seen = [*train, *splits["val"], *spent]
    groups = [item.group for item in [*train, *splits["val"]] if by_group]
    record = {"seen": [item.key for item in seen], "val": [item.key for item in splits["val"]]}
    return splits, {name: _packed(keys) for name, keys in (record | {"groups": groups}).items()}


def for_evaluation(
    items: Sequence[Named], split: str, record: Mapping[str, Any]
) -> tuple[list[Named], dict[str, Any]]:
    """The examples to score, and their overlap with training. An export's `record` is empty."""
    seen, val, groups = (_unpacked(record.get(name, "")) for name in ("seen", "val", "groups"))
    given = _as_given(items)
    if split == "val" and not record:
        raise InputError(
            "An export has no record of which examples validated it. Give its run, or another "
            "--split."
        )
    if split == "val":
        pool = kept = [item for item in items if item.key in val]
    elif split not in ("test", "all"):
        raise unknown("split", split, ("test", "val", "all"))
    elif "test" in given and split == "test":
        pool = given["test"]
        note(f"The data's own test split is scored: {len(pool):,} of {len(items):,} examples.")
        kept = [item for item in pool if item.key not in seen]
    else:
        if not record and split == "test":
            note("The model has no record of what trained it, so all of this data is scored.")
        pool = list(items)
        kept = [item for item in pool if item.key not in seen and item.group not in groups]
    if not kept:
        raise InputError(
            "All of this data trained the model. Give other data."
            if split != "val"
            else "None of this data validated the model. Give the data that trained it."
        )
    sharing = sum(item.group in groups for item in kept) if split != "val" else 0
    counts = {"left_out": len(pool) - len(kept), "sharing_a_group": sharing}
    return kept, counts | {"can_be_checked": _is_whole(record)}


def _is_whole(record: Mapping[str, Any]) -> bool:
    """Whether it names all that trained its model."""
    return bool(record and record.get("is_whole", True))


def check_record(record: Mapping[str, str]) -> None:
    """A record that was cut short would let training examples be scored."""
    for name in ("seen", "val", "groups"):
        keys = base64.b64decode(record[name], validate=True)
        if len(keys) % KEY_BYTES or not (keys or name == "groups"):
            raise ValueError(name)


def with_earlier(record: Mapping[str, Any], earlier: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """An earlier record is empty for a model that came without one."""
    records = record, *earlier
    joined = {
        name: _packed(key for one in records for key in _unpacked(one.get(name, "")))
        for name in ("seen", "groups")
    }
    return {**record, **joined, "is_whole": all(map(_is_whole, records))}


def _as_given(items: Sequence[Named]) -> Splits:
    """A lone split is no split. Without a test split, the validation split is kept for that."""
    splits: Splits = defaultdict(list)
    for item in items:
        splits[item.example.split or "train"].append(item)
    if len(splits) == 1:
        return {"train": list(items)}
    if "test" not in splits:
        splits["test"] = splits.pop("val")
    return dict(splits)


def _by_group(task: Task, items: Sequence[Named], wanted: Sequence[str], seed: int) -> Splits:
    groups, is_whole = _groups(task, items)
    order = sorted(set(filter(None, groups)), key=lambda group: hashed(str(seed), group))
    count = max(1, round(len(order) / 10))
    count = count if "test" in wanted else min(count, _MOST_CARVED)
    # The last group in the order that holds a label stays, so that none is unseen.
    rank, keeper = {group: place for place, group in enumerate(order)}, dict[str, int]()
    for item, group in zip(items, groups, strict=True):
        for label in task.answer.classes(item.example.fields[task.answer.field]):
            keeper[label] = max(keeper.get(label, 0), rank[group] if group else len(order))
    kept = {*keeper.values(), len(order) - 1}
    free = [group for place, group in enumerate(order) if place not in kept]
    homes = {group: name for i, name in enumerate(wanted) for group in free[i * count :][:count]}
    splits: Splits = {name: [] for name in ("train", "spent", *wanted)}
    placed = [homes.get(group or b"", "train") for group in groups]
    first_home: dict[bytes, str] = {}  # an input may stand in several groups
    for name in ("train", *wanted):
        for item, home, whole in zip(items, placed, is_whole, strict=True):
            if home == name:
                is_alone = first_home.setdefault(item.key, name) == name
                splits[name if name == "train" or (whole and is_alone) else "spent"].append(item)
    if spent := len(splits["spent"]):
        note(f"{spent:,} phrases or copies within held-out groups are neither trained nor scored.")
    return splits


def _groups(task: Task, items: Sequence[Named]) -> tuple[list[bytes | None], list[bool]]:
    """Each item's group, or None if it must train; and whether it is fit to be scored."""
    texts = [item.example.fields[task.inputs[0].field] for item in items]
    is_text = len(task.inputs) == 1 and all(isinstance(text, str) for text in texts)
    is_ungrouped_text = is_text and items and items[0].example.group is None
    owners = phrases.owners(texts) if is_ungrouped_text else None
    if owners is None:
        return [item.group for item in items], [True] * len(items)
    groups = [None if owner == phrases.SHARED else items[owner].group for owner in owners]
    return groups, [group == item.group for group, item in zip(groups, items, strict=True)]


def _start(item: Named) -> int:
    values = item.example.fields.values()
    return max((value.start for value in values if isinstance(value, Excerpt)), default=0)


def _by_time(items: Sequence[Named], wanted: Sequence[str], length: int) -> Splits:
    """By runs of `length` frames. Those that straddle a cut, as another object's may, are spent."""
    by_video = defaultdict(list)
    for item in items:
        by_video[item.group].append(item)
    splits: Splits = {name: [] for name in ("train", "spent", *wanted)}
    for runs in by_video.values():
        starts: list[int] = []
        for start in sorted(map(_start, runs)):
            starts += [start] if not starts or start >= starts[-1] + length else []
        block = max(1, round(0.15 * len(starts)))
        cuts = starts[-block * len(wanted) :: block] if len(starts) > len(wanted) else []
        for item in runs:
            first, last = (bisect.bisect(cuts, _start(item) + step) for step in (0, length - 1))
            splits[("train", *wanted)[first] if first == last else "spent"].append(item)
    note(f"With so few videos, the end of each is held out for {' and '.join(wanted)}.")
    return splits


def _packed(keys: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(set(keys)))).decode()


def _unpacked(text: str) -> set[bytes]:
    keys = base64.b64decode(text)
    return {keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)}
