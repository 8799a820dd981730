"""What the gate decided."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "fail", "inconclusive"]

EXIT_CODES: dict[Status, int] = {"pass": 0, "fail": 1, "inconclusive": 3}


@dataclass(frozen=True, kw_only=True)
class LimitCheck:
    """`upper` is the confidence bound, where only a sample was audited."""

    name: str
    limit: float
    value: float | None
    upper: float | None = None
    status: Status


@dataclass(frozen=True, kw_only=True)
class Gate:
    status: Status
    checks: list[LimitCheck]
    # In plain words: why it failed, why it could not pass, and what to weigh anyway.
    failures: list[str]
    doubts: list[str]
    cautions: list[str]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]
