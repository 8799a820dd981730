"""Writing a copy of a data set without what an audit found."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from memguard.data.fingerprint import data_hash
from memguard.data.options import DataOptions
from memguard.data.sources import Records, RecordSource
from memguard.data.strings import map_strings, strings_in
from memguard.data.writing import check_apart, write_records
from memguard.detecting.marks import MASK
from memguard.detecting.patterns import stands_alone
from memguard.errors import InputError
from memguard.example import Source
from memguard.files import FORMAT_VERSION, write_text, writing
from memguard.output_folder import check_folder, claimed
from memguard.reports.stored_report import StoredReport

_SUMMARY = "cleaning.json"
_LABELS = {"pattern": "redacted", "marked": "redacted"}
Place = tuple[str | None, int]


def clean(
    report: str | os.PathLike[str],
    records: Records,
    out: str | os.PathLike[str],
    *,
    whole_groups: bool = False,
    keep_boilerplate: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the audited records to `out`/data, dropping and redacting as the report lists.

    A secret that came back is redacted wherever it stands, since every copy teaches it.

    Args:
        report: An audit's folder, or its report.json.
        records: The data that was audited. It is left as it is.
        out: A folder for the copy, and for the counts that are returned.
        whole_groups: Drop every record of anyone who has one listed.
        keep_boilerplate: Keep records whose leak is text that unlike records share.
        overwrite: Use `out` although it is not empty. An earlier copy moves aside.
    """
    stored, folder = StoredReport(report), Path(out)
    options = _reading_options(stored)
    source = RecordSource(records, options)
    check_apart(source, folder)
    check_folder(folder, overwrite=overwrite)
    if data_hash(source) != stored.data_hash:
        raise InputError(
            f"{source.name} is not the data that the report was made from, so other records "
            "would be dropped. Give that data unchanged, or audit again."
        )
    if whole_groups and stored.head["groups"] is None:
        raise InputError("--whole-groups needs a report that was made with --group-by.")

    dropped: set[Place] = set()
    places: dict[Place, list[tuple[str, list[int]]]] = {}
    for row in (row for row in stored.rows if row.action):
        secrets = [secret for secret in row.secrets if secret.added]
        places.setdefault((row.file, row.position), []).extend(
            (secret.kind, secret.place) for secret in secrets if secret.place
        )
        is_kept = keep_boilerplate and row.boilerplate and all(s.place for s in secrets)
        if row.action == "drop" and not is_kept:
            dropped.add((row.file, row.position))
    removed = {name for group in stored.head["groups"] or () for name in group["remove"]}
    redactor = _Redactor(source, places, masks=bool(stored.head["settings"]["secrets"]["field"]))
    counts: Counter[str] = Counter(records=0, dropped=0, redacted=0)

    def cleaned() -> Iterator[tuple[Source, Any]]:
        for place, record in source:
            counts["records"] += 1
            names = (str(place), str(replace(place, part=0)))
            if (place.file, place.position) in dropped or (whole_groups and removed & {*names}):
                counts["dropped"] += 1
                continue
            before = redactor.redactions
            # Elsewhere a short secret may be part of an innocent word.
            is_listed = (place.file, place.position) in places
            yield place, map_strings(record, partial(redactor.redacted, inside_words=is_listed))
            counts["redacted"] += redactor.redactions > before

    with claimed(folder, ("data", _SUMMARY), overwrite=overwrite) as work:
        write_records(cleaned(), source, options, work / "data")
        summary = {"format_version": FORMAT_VERSION, **counts, "redactions": redactor.redactions}
        coverage = stored.head["coverage"]
        summary["is_incomplete"] = coverage["is_sample"] or coverage["is_partial"]
        with writing(folder):
            (work / "data").rename(folder / "data")
        write_text(folder / _SUMMARY, json.dumps(summary, indent=1))
    return summary


def _reading_options(report: StoredReport) -> DataOptions:
    """Those that decide what a record is. A chat template does not, and its file may be gone."""
    settings = report.head["settings"]
    names_fields = {"format", "task"} & set(report.head["data"]["layouts"])
    return DataOptions(
        template=settings["template"] if names_fields else "auto",
        **{name: settings[name] for name in ("text_field", "text_unit", "split")},
    )


class _Redactor:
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
