"""How to read a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] = field(default_factory=dict)  # the task's name to the data's
    group_by: str | None = None
    media: Path | None = None  # where a table's files are, if not beside it
    remembered: Mapping[str, str] = field(default_factory=dict)  # columns to try first
    may_lack_group: bool = False  # as a later set may, or one of several
    splits_speakers: bool = True  # of spoken digits. A run of 0.1.0 keeps its split by recording


def options_of(
    columns: Mapping[str, str] | None, group_by: str | None, media: str | Path | None
) -> Options:
    return Options(columns or {}, group_by, None if media is None else Path(media).expanduser())
