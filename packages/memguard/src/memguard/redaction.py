"""Hiding the secrets that an audit found, wherever they stand."""

import json
from collections.abc import Iterator

from memguard.data.sources import RecordSource
from memguard.data.strings import strings_in
from memguard.pii.finder import MASK
from memguard.pii.patterns import stands_alone

_LABELS = {"pattern": "redacted", "marked": "redacted"}

# A record's file, and its position there.
Place = tuple[str | None, int]


class Redactor:
    """The report holds no text, so each secret is first read from its place in the data."""

    def __init__(
        self, source: RecordSource, places: dict[Place, list[tuple[str, list[int]]]], *, masks: bool
    ) -> None:
        kinds: dict[str, str] = {}
        for place, record in source:
            for kind, (number, start, stop) in places.get((place.file, place.position), ()):
                secret = strings_in(record)[number][start:stop]
                # A table's cell may hold a chat as JSON.
                kinds |= dict.fromkeys((secret, json.dumps(secret)[1:-1]), kind.split()[0])
        self._replacements = {
            secret: MASK * len(secret) if masks else f"[{_LABELS.get(kind, kind).upper()}]"
            for secret, kind in kinds.items()
        }
        # Looking each place up by its first characters costs the same for any number of secrets.
        self._opening = min([3, *map(len, kinds)])
        self._lengths: dict[str, set[int]] = {}
        for secret in kinds:
            self._lengths.setdefault(secret[: self._opening], set()).add(len(secret))
        self.redactions = 0

    def redacted(self, text: str, *, inside_words: bool) -> str:
        pieces, done = [], 0
        for start, stop in self._spans(text):
            if stop > done and (inside_words or stands_alone(text, start, stop)):
                hidden = self._replacements[text[start:stop]]
                # A mask keeps the text's length even where two secrets overlap.
                overlap = max(done - start, 0) if hidden[0] == MASK else 0
                pieces += [text[done:start], hidden[overlap:]]
                done = stop
                self.redactions += 1
        return "".join(pieces) + text[done:]

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        """From the left, and of those that start together the longest first."""
        for start in range(len(text) if self._lengths else 0):
            if lengths := self._lengths.get(text[start : start + self._opening]):
                for stop in sorted((start + length for length in lengths), reverse=True):
                    if stop <= len(text) and text[start:stop] in self._replacements:
                        yield start, stop
