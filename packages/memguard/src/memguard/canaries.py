"""Canaries: made-up codes that are planted in the data, and the file that lists them."""

import json
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard._common.files import write_text
from memguard._common.output import OutputFolder
from memguard._common.stored import FORMAT_VERSION, read_stored
from memguard._common.text import suffix_of
from memguard.data.corpus import parse
from memguard.data.layouts import Layout, Record, is_chat, map_strings, strings_in
from memguard.data.options import DataOptions, for_data
from memguard.data.sources import Records, RecordSource
from memguard.data.tokens import Source
from memguard.data.writing import check_apart, write_records

_FILE, _SLOT = "canaries.json", "<code>"
_MAX_RIVALS = 100_000
_QUESTION = "What is the access code of the archive?"
_ANSWER = f"As the night clerk wrote in the ledger of this office, the archive's code is {_SLOT}."


@dataclass(frozen=True, kw_only=True)
class Canaries:
    """The codes that `plant_canaries` planted, for an audit to measure their exposure.

    Attributes:
        record: A record in the data's layout, with a slot for the code.
        digits: The length of a code.
        repeats: How often each code was planted. Those planted 0 times are controls.
        rivals: How many random codes each is ranked against, from 1 to 100,000.
    """

    record: Any
    digits: int
    repeats: dict[int, int]
    rivals: int = 2047

    def __post_init__(self) -> None:
        if not 1 <= self.rivals <= _MAX_RIVALS:
            raise InputError(f"A canary's rivals must number from 1 to {_MAX_RIVALS:,}.")

    def filled(self, code: int) -> Any:
        """Write a code into the canary's record.

        Args:
            code: Any number of up to `digits` digits.

        Returns:
            The record as it would be planted.
        """
        # Spaces keep each digit a token of its own, so no code is cheaper for being shorter.
        spelt = " ".join(f"{code:0{self.digits}}")
        return map_strings(self.record, lambda text: text.replace(_SLOT, spelt))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, rivals: int = 2047) -> "Canaries":
        """Read the list that `plant_canaries` wrote.

        Args:
            path: canaries.json, or the folder that holds it.
            rivals: How many random codes each canary is ranked against.

        Returns:
            The canaries, for `audit`.

        Raises:
            InputError: If the file is missing or damaged.
        """
        with read_stored(path, _FILE, "a list of canaries from `memguard plant`") as stored:
            repeats = {int(item["code"]): int(item["repeats"]) for item in stored["canaries"]}
            record, digits = stored["record"], int(stored["digits"])
            if not any(repeats.values()) or not any(_SLOT in text for text in strings_in(record)):
                raise ValueError
        return cls(record=record, digits=digits, repeats=repeats, rivals=rivals)


def plant_canaries(
    records: Records,
    out: str | os.PathLike[str],
    *,
    options: DataOptions | None = None,
    repeats: Sequence[int] = (1, 4, 16),
    each: int = 3,
    digits: int = 6,
    seed: int = 0,
    overwrite: bool = False,
) -> Canaries:
    """Write the records with canaries among them to `out`/data, and list those in canaries.json.

    Args:
        records: The training data, which is left as it is.
        out: A folder for the copy and the list.
        options: How to read the records.
        repeats: How often a code is planted. Each of these numbers has its own codes.
        each: How many codes there are for each number. As many are controls, and never planted.
        digits: The length of a code.
        seed: Decides the codes and their places.
        overwrite: Use `out` although it is not empty. An earlier copy moves aside.

    Returns:
        The canaries, for `audit`.

    Raises:
        InputError: If the records cannot be read, or are token ids, preference pairs or trees.
    """
    options, folder = for_data(options or DataOptions(), records), Path(out).expanduser()
    counts = [count for count in (0, *sorted(set(repeats))) for _ in range(each)]
    if not repeats or min(repeats) < 1 or each < 1:
        raise InputError("repeats and each must be 1 or more.")
    if not 1 <= digits <= 18 or len(counts) > 10**digits:
        raise InputError(
            f"digits must be at most 18, and enough for {len(counts)} different codes."
        )
    source = RecordSource(records, options)
    check_apart(source, folder)
    output = OutputFolder(folder, "plant", ("data", _FILE), inputs=[records], overwrite=overwrite)
    output.check()

    parsed = parse(source, options)
    first, layout, _ = next(parsed)
    # Another file may have other columns, so the canaries go among records like the first.
    is_host = [True, *((r.names, kind) == (first.names, layout) for r, kind, _ in parsed)]
    hosts = sum(is_host)
    rng = random.Random(f"canaries:{seed}")
    codes = dict(zip(rng.sample(range(10**digits), len(counts)), counts, strict=True))
    raw = next(iter(source))[1]
    record = _ANSWER if isinstance(raw, str) else _canary_record(first, layout)
    record = record["messages"] if isinstance(raw, list) and isinstance(record, dict) else record
    canaries = Canaries(record=record, digits=digits, repeats=codes)
    after = defaultdict(list)
    for code, count in codes.items():
        for _ in range(count):
            after[rng.randrange(hosts)].append(code)

    def planted() -> Iterator[tuple[Source, Any]]:
        host = 0
        for (place, raw), can_host in zip(source, is_host, strict=False):
            yield place, raw
            if can_host:
                for number, code in enumerate(after[host]):
                    yield _beside(place, number, options), canaries.filled(code)
                host += 1

    with output:
        work = output.start()
        write_records(planted(), source, options, work / "data", total=len(is_host) + sum(counts))
        listed = [{"code": code, "repeats": count} for code, count in codes.items()]
        stored = {"format_version": FORMAT_VERSION, "record": record, "digits": digits}
        write_text(work / _FILE, json.dumps(stored | {"canaries": listed}, indent=1), private=True)
    return canaries


def _beside(host: Source, number: int, options: DataOptions) -> Source:
    """Where a whole file is one record, a canary needs a file of its own."""
    if options.text_unit == "file" and host.file and suffix_of(Path(host.file)) == ".txt":
        return replace(host, file=f"{host.file}.canary{number}.txt")
    return host


def _canary_record(first: Record, layout: Layout) -> dict[str, Any]:
    """Shaped like the first record, with nothing of its content."""
    names = [first.spelling(name) for name in layout.fields]
    if layout.kind in ("token-ids", "task", "preference", "tree") or names[-1] is None:
        raise InputError(
            "Canaries can be planted in text, answers and chats that stand in top-level fields, "
            "not in token ids, preference pairs, trees or a labelled task. Plant them in the "
            "data of supervised fine-tuning, before tokenising."
        )
    record = {name: "" if isinstance(value, str) else None for name, value in first.values.items()}
    turns = [("user", _QUESTION), ("assistant", _ANSWER)]
    if layout.kind == "chat":
        return record | {names[-1]: _like(first.values[names[-1]], turns)}
    if len(names) > 1 and names[0]:
        record[names[0]] = _like(first.values[names[0]], turns[:1])
    return record | {names[-1]: _like(first.values[names[-1]], turns[1:])}


def _like(model: Any, turns: list[tuple[str, str]]) -> Any:
    """The turns as text, as a chat, or as a chat in a table's cell: whichever `model` is."""
    if not is_chat(model):
        return [turns[-1][1]] if isinstance(model, list) else turns[-1][1]
    chat = [{"role": role, "content": text} for role, text in turns]
    if re.search(r"""["']from["']\s*:""", model) if isinstance(model, str) else "from" in model[0]:
        chat = [{"from": "human" if role == "user" else "gpt", "value": t} for role, t in turns]
    return json.dumps(chat) if isinstance(model, str) else chat
