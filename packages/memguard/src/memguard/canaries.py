"""Canaries: made-up codes that are planted in the data, and the file that lists them."""

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memguard.data.strings import map_strings, strings_in
from memguard.errors import InputError
from memguard.files import FORMAT_VERSION, read_stored, write_text

FILE, SLOT = "canaries.json", "<code>"
_MAX_RIVALS = 100_000


@dataclass(frozen=True, kw_only=True)
class Canaries:
    """Made by `plant_canaries`.

    Attributes:
        record: A record in the data's layout, with a slot for the code.
        digits: The length of a code.
        repeats: How often each code was planted. Those planted 0 times are controls.
        rivals: How many other codes each is ranked against.
    """

    record: Any
    digits: int
    repeats: dict[int, int]
    rivals: int = 2047

    def __post_init__(self) -> None:
        if not 1 <= self.rivals <= _MAX_RIVALS:
            raise InputError(f"A canary's rivals must number from 1 to {_MAX_RIVALS:,}.")

    def filled(self, code: int) -> Any:
        """Spaces keep each digit a token of its own, so no code is cheaper for being shorter."""
        spelt = " ".join(f"{code:0{self.digits}}")
        return map_strings(self.record, lambda text: text.replace(SLOT, spelt))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, rivals: int = 2047) -> "Canaries":
        """`path` is canaries.json, or the folder that holds it."""
        with read_stored(path, FILE, "a list of canaries from `memguard plant`") as stored:
            repeats = {int(item["code"]): int(item["repeats"]) for item in stored["canaries"]}
            record, digits = stored["record"], int(stored["digits"])
            if not any(repeats.values()) or not any(SLOT in text for text in strings_in(record)):
                raise ValueError
        return cls(record=record, digits=digits, repeats=repeats, rivals=rivals)


def code_count(canaries: Canaries) -> int:
    return int(10**canaries.digits)


def rival_codes(canaries: Canaries, seed: int) -> list[int]:
    """One more than `rivals`, so that each canary can leave itself out."""
    count = min(canaries.rivals + 1, code_count(canaries))
    return random.Random(f"rivals:{seed}").sample(range(code_count(canaries)), count)


def save_canaries(canaries: Canaries, folder: Path) -> None:
    listed = [{"code": code, "repeats": count} for code, count in canaries.repeats.items()]
    stored = {"record": canaries.record, "digits": canaries.digits, "canaries": listed}
    text = json.dumps({"format_version": FORMAT_VERSION} | stored, indent=1)
    write_text(folder / FILE, text, private=True)
