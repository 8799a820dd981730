"""What counts as a secret, beside the built-in kinds."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from memguard._common.errors import InputError

_WITHHELD = "(withheld: it may spell out private text)"


@dataclass(frozen=True, kw_only=True, repr=False)
class Secrets:
    """Contact details, card and ID numbers, keys and dates of birth are always looked for.

    Attributes:
        patterns: Regular expressions. The secret is the group named `secret`, else the match.
        field: The field in which each record lists its secrets, as texts or character spans.
        names: A token-classification model that finds people's names, or "presidio".
        allowed: Regular expressions for whole matches that are public, and so no secrets.
    """

    patterns: tuple[str, ...] = ()
    field: str | None = None
    names: str | None = None
    allowed: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("patterns", "allowed"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
            for number, pattern in enumerate(getattr(self, name), 1):
                try:
                    re.compile(pattern)
                except (re.error, OverflowError, RecursionError):
                    raise InputError(
                        f"Secrets, {name} no. {number}: not a valid regular expression. "
                        "Escape brackets and signs with a backslash."
                    ) from None


def printable(secrets: Secrets, matched: Collection[str]) -> dict[str, Any]:
    """For the report. `matched` holds the texts that were found, allowed ones too."""
    found = "\n".join(matched).casefold()

    def shown(pattern: str) -> str:
        is_general = re.search(r"\\[dwS]|\[.+-.+\]|\.[*+]", pattern)
        words = re.findall(r"[^\W_]{2,}", re.sub(r"\\\w|\{[\d,]*\}|\?P<\w+>", " ", pattern))
        spells_one = any(word.casefold() in found for word in words)
        return pattern if is_general and not spells_one else _WITHHELD

    return {
        "patterns": list(map(shown, secrets.patterns)),
        "field": secrets.field,
        "names": secrets.names,
        "allowed": list(map(shown, secrets.allowed)),
    }
