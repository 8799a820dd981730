"""What a monitor must remember across a resume: plain JSON, with nothing of the records in it."""

import secrets
from dataclasses import asdict, dataclass, field
from typing import Any

from memguard._common.stored import FORMAT_VERSION, check_format
from memguard.monitor.rules import Check, Level, Reading
from memguard.monitor.schedule import Schedule


@dataclass
class State:
    settings: dict[str, Any]
    schedule: Schedule
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    # Of the watched records, under `key`.
    digest: str = ""
    at_start: list[Reading] = field(default_factory=list)
    history: list[Check] = field(default_factory=list)
    # The step of the weights to go back to.
    fallback: int | None = None
    stopped_at: int | None = None

    @property
    def run(self) -> str:
        return self.key[:8]

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        stored["at_start"] = [
            [reading.ngram, int(reading.level), reading.own_ngram, int(reading.own_level)]
            for reading in self.at_start
        ]
        return {"format_version": FORMAT_VERSION} | stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "State":
        check_format(stored, "The monitor's saved state")
        values = {name: value for name, value in stored.items() if name != "format_version"}
        values["schedule"] = Schedule(**stored["schedule"])
        values["history"] = [Check(**check) for check in stored["history"]]
        values["at_start"] = [
            Reading(ngram, Level(level), own_ngram, Level(own_level))
            for ngram, level, own_ngram, own_level in stored["at_start"]
        ]
        return cls(**values)
