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
from memguard.data.strings import map_strings
from memguard.data.writing import check_apart, write_records
from memguard.errors import InputError
from memguard.example import Source
from memguard.files import FORMAT_VERSION, write_text
from memguard.output_folder import check_folder, claimed
from memguard.redaction import Place, Redactor
from memguard.reports.stored_report import AnyReport, StoredReport

_SUMMARY = "cleaning.json"


def clean(
    report: AnyReport,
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
    stored, folder = StoredReport(report), Path(out).expanduser()
    options = _reading_options(stored)
    source = RecordSource(records, options)
    check_apart(source, folder)
    check_folder(folder, overwrite=overwrite)
    if data_hash(source) != stored.data_hash:
        raise InputError(
            f"{source.name} is not the data that the report was made from, so other records "
            "would be dropped. Give that data unchanged, its files under the same names, or audit "
            "again."
        )
    if whole_groups and stored.head["groups"] is None:
        raise InputError("--whole-groups needs a report that was made with --group-by.")

    dropped: set[Place] = set()
    places: dict[Place, list[tuple[str, list[int]]]] = {}
    # A lone file is known by its bytes, so it may have been renamed since the audit.
    renamed: dict[str | None, str] = {}
    for row in (row for row in stored.rows if row.action):
        if len(source.files) == 1:
            (renamed[row.file],) = source.files
        place = (renamed.get(row.file, row.file), row.position)
        secrets = [secret for secret in row.secrets if secret.added]
        places.setdefault(place, []).extend(
            (secret.kind, secret.place) for secret in secrets if secret.place
        )
        is_kept = keep_boilerplate and row.boilerplate and all(s.place for s in secrets)
        if row.action == "drop" and not is_kept:
            dropped.add(place)
    listed = (name for group in stored.head["groups"] or () for name in group["remove"])
    removed = {name.replace(", packed part ", ", part ") for name in listed}  # older reports
    redactor = Redactor(source, places, masks=bool(stored.head["settings"]["secrets"]["field"]))
    counts: Counter[str] = Counter(records=0, dropped=0, redacted=0)

    def cleaned() -> Iterator[tuple[Source, Any]]:
        for place, record in source:
            counts["records"] += 1
            audited = replace(place, file=next(iter(renamed), place.file))
            names = (str(audited), str(replace(audited, part=0)))
            if (place.file, place.position) in dropped or (whole_groups and removed & {*names}):
                counts["dropped"] += 1
                continue
            before = redactor.redactions
            # Elsewhere a short secret may be part of an innocent word.
            is_listed = (place.file, place.position) in places
            yield place, map_strings(record, partial(redactor.redacted, inside_words=is_listed))
            counts["redacted"] += redactor.redactions > before

    with claimed(folder, "clean", ("data", _SUMMARY), overwrite=overwrite) as work:
        kept = stored.head["data"]["records"] - len(dropped)
        write_records(cleaned(), source, options, work / "data", total=kept)
        summary = {"format_version": FORMAT_VERSION, **counts, "redactions": redactor.redactions}
        coverage = stored.head["coverage"]
        summary["is_incomplete"] = coverage["is_sample"] or coverage["is_partial"]
        write_text(work / _SUMMARY, json.dumps(summary, indent=1))
    return summary


def _reading_options(report: StoredReport) -> DataOptions:
    """Those that decide what a record is. A chat template does not, and its file may be gone."""
    settings = report.head["settings"]
    names_fields = {"format", "task"} & set(report.head["data"]["layouts"])
    return DataOptions(
        template=settings["template"] if names_fields else "auto",
        ignore=settings.get("ignore", ()),
        **{name: settings[name] for name in ("text_field", "text_unit", "split")},
    )
