"""Splitting data that comes without splits, and remembering the split by content."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from psvit._common.errors import InputError, note, unknown
from psvit._common.progress import progress_bar, with_progress
from psvit.data.clips import UNSPLIT, Clip, Data, reading
from psvit.data.overlap import Marks, can_be_marked
from psvit.data.packing import narrowed

# With fewer clips than this, each is cut into blocks of time.
_FEW_CLIPS = 5
_MOST_VAL_CLIPS = 256  # of those taken from a train split
_PIECE, _PIECES, _BLOCK = 2**20, 64, 32


class Hashes:
    """Names clips by what they hold. A large file is sampled at 64 places."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, ...], str] = {}
        self._clips: dict[object, str] = {}

    def of_files(self, clip: Clip) -> str:
        if clip.digest:
            return clip.digest
        if clip.files not in self._known:
            digest = sha256()
            for path in clip.files:
                with reading(path), path.open("rb") as file:
                    size = path.stat().st_size
                    digest.update(str(size).encode())
                    for offset in range(0, size, max(_PIECE, size // _PIECES)):
                        file.seek(offset)
                        digest.update(file.read(_PIECE))
            self._known[clip.files] = digest.hexdigest()[:16]
        return self._known[clip.files]

    def of_clip(self, clip: Clip) -> str:
        """A clip within an array goes by three of its frames, whichever file it is in."""
        if clip.is_decoded:
            return self.of_files(clip)
        if clip.blocks not in self._clips:  # a part of a clip shares them with the whole
            times = (0, clip.length // 2, clip.length - 1)
            frames = (narrowed(x).tobytes() for t in times for x in clip.blocks(t, t + 1))
            self._clips[clip.blocks] = sha256(b"".join(frames)).hexdigest()[:16]
        return self._clips[clip.blocks]

    def of_data(self, data: Data) -> str:
        parts = data.splits.items()
        listed = [(name, self.of_files(clip), clip.row) for name, part in parts for clip in part]
        return sha256(repr(listed).encode()).hexdigest()


def hash_of_large_files(data: Data) -> str | None:
    """Of all that `Hashes.of_data` only samples or cannot see, if there is any."""
    paths = dict.fromkeys(path for clip in data.clips() for path in clip.files)
    large = [path for path in paths if path.stat().st_size // _PIECES > _PIECE]
    large += dict.fromkeys(path for c in data.clips() if c.actions for path in c.actions.files)
    linked, digest = [clip for clip in data.clips() if clip.is_linked], sha256()
    if not (large or linked):
        return None
    with progress_bar("Hashing", len(large) + len(linked)) as advance:
        for path in large:
            with reading(path), path.open("rb") as file:
                digest.update(file_digest(file, "sha256").digest())
            advance(1)
        for clip in linked:
            digest.update(clip.constants().tobytes() if clip.constants else b"")
            digest.update(clip.actions.read(0, clip.length).tobytes() if clip.actions else b"")
            for start in range(0, clip.length, _BLOCK):
                for block in clip.blocks(start, min(start + _BLOCK, clip.length)):
                    digest.update(narrowed(block).tobytes())
            advance(1)
    return digest.hexdigest()


def long_enough(clips: Sequence[Clip], least: int, label: str) -> list[Clip]:
    kept = [clip for clip in clips if clip.length >= least]
    if not kept:
        longest = max(clips, key=lambda clip: clip.length)
        raise InputError(
            f"The {label} are shorter than the context: {least} frames are needed, and the "
            f"longest, {longest.name}, has {longest.length}. Lower --context, or raise --fps."
        )
    if len(kept) < len(clips):
        note(f"{len(clips) - len(kept):,} {label} of under {least} frames are left out.")
    return kept


def for_training(data: Data, least: int, hashes: Hashes) -> dict[str, list[Clip]]:
    """Splits with a train and a val, whose clips have at least `least` frames."""
    splits = dict(data.splits)
    if UNSPLIT in splits:
        clips = long_enough(splits.pop(UNSPLIT), least, "clips")
        splits = _divided(clips, ("val", "test"), least, hashes)
    elif "train" not in splits:
        raise InputError(f"The data has no train split, only {', '.join(splits)}.")
    elif "val" not in splits:
        splits |= _divided(long_enough(splits["train"], least, "clips"), ("val",), least, hashes)
    return splits | {s: long_enough(splits[s], least, f"{s} clips") for s in ("train", "val")}


def record(
    splits: Mapping[str, Sequence[Clip]],
    hashes: Hashes,
    earlier: Mapping[str, Any] | None,
    fields: Sequence[str] = (),
) -> dict[str, Any]:
    """What `for_evaluation` needs to keep away from the frames that trained a model.

    `earlier` is the record of the model that it started from, if any. An export's is empty.
    """
    trained = {hashes.of_clip(clip) for name in ("train", "val") for clip in splits[name]}
    before, marks = Marks.stored_in(earlier or {}), Marks.of(splits["train"], fields)
    # The end of a clip is no test if the model that this one started from has seen it.
    ends = [clip for clip in splits.get("test", ()) if hashes.of_clip(clip) in trained]
    ends = [part for c in ends for part in _untrained(c, earlier or {}, before, hashes, fields)]
    _check_apart(splits["train"], [*splits["val"], *ends], marks, hashes, fields)
    held_out = {
        name: {hashes.of_clip(clip): _seconds(clip) for clip in clips}
        for name, clips in (("val", splits["val"]), ("test", ends))
    }
    trained.update((earlier or {}).get("trained", ()))
    return {
        "trained": sorted(trained),
        "held_out": held_out,
        "is_whole": earlier is None or is_whole(earlier),
        "knows_parts": earlier is None or earlier.get("knows_parts", False),
        **(before | marks | Marks.of(splits["val"], fields)).stored(),
    }


def _seconds(clip: Clip) -> list[float]:
    """Where it starts and stops, in a unit that any --fps can use."""
    return [t / (clip.fps or 1) for t in (clip.start, clip.start + clip.length)]


def _within(clip: Clip, seconds: Sequence[float]) -> list[Clip]:
    start, stop = (round(end * (clip.fps or 1)) for end in seconds)
    start, stop = max(start, clip.start), min(stop, clip.start + clip.length)
    return [replace(clip, start=start, length=stop - start)] * (start < stop)


def _untrained(
    clip: Clip, recorded: Mapping[str, Any], marks: Marks, hashes: Hashes, fields: Sequence[str]
) -> list[Clip]:
    if span := recorded.get("held_out", {}).get("test", {}).get(key := hashes.of_clip(clip)):
        return _within(clip, span)
    return [] if key in recorded.get("trained", ()) else marks.unseen(clip, fields)


def _check_apart(
    train: Sequence[Clip], held: Sequence[Clip], marks: Marks, hashes: Hashes, fields: Sequence[str]
) -> None:
    """`train` itself speaks of whole copies."""
    copies = {(hashes.of_clip(clip), clip.start) for clip in train}
    others = (clip for clip in held if (hashes.of_clip(clip), clip.start) not in copies)
    if count := sum(_frames(marks.unseen(clip, fields)) < clip.length for clip in others):
        note(
            f"{count:,} held-out clips share frames with training clips, so scores will be too "
            "good. Give clips that do not overlap."
        )


def _frames(clips: Iterable[Clip]) -> int:
    return sum(clip.length for clip in clips)


def is_whole(recorded: Mapping[str, Any]) -> bool:
    """Whether a record names all that trained its model."""
    return bool(recorded and recorded.get("is_whole", True))


def for_evaluation(
    data: Data, split: str, recorded: Mapping[str, Any], fields: Sequence[str] = ()
) -> list[Clip]:
    if split == UNSPLIT:
        return data.clips()
    if split in data.splits and split != "test":
        return data.splits[split]
    pool = data.splits.get(split) or (data.clips() if split == "val" else data.splits.get(UNSPLIT))
    if split not in ("val", "test") or not pool:
        carved = ("val", "test") if UNSPLIT in data.splits else ()
        raise unknown("split", split, dict.fromkeys([*carved, *data.splits, UNSPLIT]))
    if not recorded and split == "val":
        raise InputError("The model has no record of which clips validated it. Give its run.")
    if not recorded and split not in data.splits:
        note("The model has no record of what trained it, so all of this data is scored.")
    hashes, trained = Hashes(), set(recorded.get("trained", ()))
    held_out, clips = recorded.get("held_out", {}).get(split, {}), []
    # Beside the run's own val clips, those that it has not seen are its test clips.
    is_own_val = split == "val" and any(hashes.of_clip(clip) in held_out for clip in pool)
    takes_unseen = not is_own_val and data.splits.keys() & {UNSPLIT, split}
    marks = Marks.stored_in(recorded)
    for clip in with_progress("Hashing", pool):
        if span := held_out.get(hashes.of_clip(clip)):
            clips += _within(clip, span)
        elif takes_unseen and hashes.of_clip(clip) not in trained:
            clips += marks.unseen(clip, fields)
    is_new = trained.isdisjoint(map(hashes.of_clip, pool)) and any(map(can_be_marked, pool))
    if is_new and is_whole(recorded) and not recorded.get("knows_parts"):
        note(
            "This run knows its training clips only whole. If this data was cut from them, or has "
            "grown from them, the scores are too good."
        )
    if not clips:
        raise InputError("All of this data trained the model. Give other data, or --split all.")
    if _frames(clips) < _frames(pool):
        note(f"Some of this data trained the model: only what was held out for {split} is scored.")
    return clips


def _divided(
    clips: Sequence[Clip], held_out: Sequence[str], least: int, hashes: Hashes
) -> dict[str, list[Clip]]:
    """By content, so that copies of a clip fall on one side and names and seeds change nothing."""
    keys = sorted(set(map(hashes.of_clip, clips)), key=lambda x: sha256(x.encode()).digest())
    if len(keys) < _FEW_CLIPS:
        return _by_time(clips, held_out, least)
    count = max(1, round(len(keys) / 10))
    count = count if "test" in held_out else min(count, _MOST_VAL_CLIPS)
    homes = {key: name for i, name in enumerate(held_out) for key in keys[i * count :][:count]}
    splits: dict[str, list[Clip]] = {name: [] for name in ("train", *held_out)}
    for clip in clips:
        splits[homes.get(hashes.of_clip(clip), "train")].append(clip)
    note("Split by clip: " + ", ".join(f"{len(v):,} {name}" for name, v in splits.items()) + ".")
    return splits


def _by_time(clips: Iterable[Clip], held_out: Sequence[str], least: int) -> dict[str, list[Clip]]:
    splits: dict[str, list[Clip]] = {name: [] for name in ("train", *held_out)}
    for clip in clips:
        block = max(least, round(0.15 * clip.length))
        kept = clip.length - len(held_out) * block
        splits["train"].append(clip if kept < least else replace(clip, length=kept))
        for i, name in enumerate(held_out if kept >= least else ()):
            splits[name].append(replace(clip, start=kept + i * block, length=block))
    if not splits["val"]:
        raise InputError(
            f"There is too little data to hold any out: give {_FEW_CLIPS} clips, or one of "
            f"{least * len(splits)} frames. A lower --context needs fewer."
        )
    note(f"With so few clips, the end of each is held out for {' and '.join(held_out)}.")
    return splits
