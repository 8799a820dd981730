"""A hash that ties a report to its data."""

import hashlib
import json
from pathlib import Path

from memguard.data.layouts import plain
from memguard.data.sources import RecordSource


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_hash(source: RecordSource) -> str | None:
    """What `sha256sum` prints for one file. Never one for each of several: each may be a record.

    None for a single record, whose hash would let a reader confirm a guess at it.
    """

    def as_json(record: object) -> bytes:
        return json.dumps(record, default=lambda value: repr(plain(value))).encode()

    records = (as_json(record) for _, record in source.whole())
    first = next(records, b"")
    if all(record == first for record in records):
        return None
    if len(source.files) == 1 and not source.descriptions:
        return file_hash(*source.files.values())
    digest = hashlib.sha256()
    for place, record in source.whole():
        # A report names records by their file, so it fits no data that is divided otherwise.
        digest.update(as_json([place.file, record]) + b"\n")
    return digest.hexdigest()
