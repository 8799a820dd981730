"""Splitting data that comes without splits, and remembering the split by content."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from psvit._common.errors import InputError, note, unknown
from psvit._common.progress import progress_bar
from psvit.data.clips import UNSPLIT, Clip, Data, reading

# With fewer clips than this, each is cut into blocks of time.
_FEW_CLIPS = 5
_MOST_CARVED = 256
_PIECE, _PIECES = 2**20, 64
_BLOCK = 32  # frames


class Digests:
    """Names clips by what they hold. A large file is sampled at 64 places."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, ...], str] = {}
        self._clips: dict[object, str] = {}

    def of_files(self, clip: Clip) -> str:
        if clip.digest:
            return clip.digest
        if clip.files not in self._known:
            digest = hashlib.sha256()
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
            frames = (block.tobytes() for t in times for block in clip.blocks(t, t + 1))
            self._clips[clip.blocks] = hashlib.sha256(b"".join(frames)).hexdigest()[:16]
        return self._clips[clip.blocks]

    def of_data(self, data: Data) -> str:
        listed = [
            (name, self.of_files(c), c.row) for name, part in data.splits.items() for c in part
        ]
        return hashlib.sha256(repr(listed).encode()).hexdigest()


def unsampled_digest(data: Data) -> str | None:
    """Of all that `Digests.of_data` only samples or cannot see, if there is any."""
    paths = dict.fromkeys(path for clip in data.clips() for path in clip.files)
    large = [path for path in paths if path.stat().st_size // _PIECES > _PIECE]
    linked, digest = [clip for clip in data.clips() if clip.is_linked], hashlib.sha256()
    if not (large or linked):
        return None
    with progress_bar("Hashing", len(large) + len(linked)) as advance:
        for path in large:
            with reading(path), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            advance(1)
        for clip in linked:
            for start in range(0, clip.length, _BLOCK):
                for block in clip.blocks(start, min(start + _BLOCK, clip.length)):
                    digest.update(block.tobytes())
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


def for_training(data: Data, least: int, digests: Digests) -> dict[str, list[Clip]]:
    """Splits with a train and a val, whose clips have at least `least` frames."""
    splits = dict(data.splits)
    if UNSPLIT in splits:
        clips = long_enough(splits.pop(UNSPLIT), least, "clips")
        splits = _divided(clips, ("val", "test"), least, digests)
    elif "train" not in splits:
        raise InputError(f"The data has no train split, only {', '.join(splits)}.")
    elif "val" not in splits:
        splits |= _divided(long_enough(splits["train"], least, "clips"), ("val",), least, digests)
    return splits | {s: long_enough(splits[s], least, f"{s} clips") for s in ("train", "val")}


def record(
    splits: Mapping[str, Sequence[Clip]], digests: Digests, earlier: Mapping[str, Any] | None
) -> dict[str, Any]:
    """What `for_evaluation` needs to keep away from the frames that trained a model.

    `earlier` is the record of the model that it started from, if any. An export's is empty.
    """
    trained = {digests.of_clip(clip) for name in ("train", "val") for clip in splits[name]}
    held_out = {
        name: {
            digests.of_clip(clip): [
                _seconds(clip, clip.start),
                _seconds(clip, clip.start + clip.length),
            ]
            for clip in splits.get(name, ())
            if digests.of_clip(clip) in trained
        }
        for name in ("val", "test")
    }
    return {
        "trained": sorted(trained.union((earlier or {}).get("trained", ()))),
        "held_out": held_out,
        "is_whole": earlier is None or is_whole(earlier),
    }


def is_whole(recorded: Mapping[str, Any]) -> bool:
    """Whether a record names all that trained its model."""
    return bool(recorded and recorded.get("is_whole", True))


def for_evaluation(data: Data, split: str, recorded: Mapping[str, Any]) -> list[Clip]:
    if split == UNSPLIT:
        return data.clips()
    if split in data.splits and split != "test":
        return data.splits[split]
    pool = data.splits.get(split) or (data.clips() if split == "val" else data.splits.get(UNSPLIT))
    if split not in ("val", "test") or not pool:
        carved = ("val", "test") if UNSPLIT in data.splits else ()
        raise unknown("split", split, dict.fromkeys([*carved, *data.splits, UNSPLIT]))
    if not recorded and split == "val":
        raise InputError(
            "The model has no record of which clips validated it. Give its run, or another --split."
        )
    if not recorded and split not in data.splits:
        note("The model has no record of what trained it, so all of this data is scored.")
    digests, trained = Digests(), set(recorded.get("trained", ()))
    held_out, clips = recorded.get("held_out", {}).get(split, {}), []
    # Beside the run's own val clips, those that it has not seen are its test clips.
    is_own_val = split == "val" and any(digests.of_clip(clip) in held_out for clip in pool)
    takes_unseen = not is_own_val and data.splits.keys() & {UNSPLIT, split}
    for clip in pool:
        if span := held_out.get(digests.of_clip(clip)):
            start, stop = (min(round(end * (clip.fps or 1)), clip.length) for end in span)
            clips.append(replace(clip, start=start, length=stop - start))
        elif takes_unseen and digests.of_clip(clip) not in trained:
            clips.append(clip)
    if not clips:
        raise InputError("All of this data trained the model. Give other data, or --split all.")
    if sum(clip.length for clip in clips) < sum(clip.length for clip in pool):
        note(f"Some of this data trained the model: only what was held out for {split} is scored.")
    return clips


def _seconds(clip: Clip, frame: int) -> float:
    return frame / (clip.fps or 1)


def _divided(
    clips: Sequence[Clip], held_out: Sequence[str], least: int, digests: Digests
) -> dict[str, list[Clip]]:
    """By content, so that copies of a clip fall on one side and names and seeds change nothing."""
    keys = sorted({digests.of_clip(clip) for clip in clips}, key=_shuffled)
    if len(keys) < _FEW_CLIPS:
        return _by_time(clips, held_out, least)
    count = max(1, round(len(keys) / 10))
    count = count if "test" in held_out else min(count, _MOST_CARVED)
    homes = {key: name for i, name in enumerate(held_out) for key in keys[i * count :][:count]}
    splits: dict[str, list[Clip]] = {name: [] for name in ("train", *held_out)}
    for clip in clips:
        splits[homes.get(digests.of_clip(clip), "train")].append(clip)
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


def _shuffled(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
