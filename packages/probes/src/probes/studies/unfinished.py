"""The record by which a stopped job knows that it is being run again."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probes._common.errors import InputError
from probes._common.stored import read_json, to_json


def is_same_job(record: Path, job: Mapping[str, Any], *, overwrite: bool) -> bool:
    """False if there is nothing to resume. Another job's record is refused, with what differs."""
    if not record.exists():
        return False
    stored, given = read_json(record, "job")["job"], json.loads(to_json(job))
    changed = sorted(name for name in stored | given if stored.get(name) != given.get(name))
    if changed and not overwrite:
        raise InputError(
            f"{record.parent} holds a run that differs in: {', '.join(changed)}. Give the same to "
            "resume it, choose another --out, or pass --overwrite to start again."
        )
    return not changed
