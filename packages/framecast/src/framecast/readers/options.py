"""How to read a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] = field(default_factory=dict)  # the task's name to the data's
    group_by: str | None = None
    media: Path | None = None  # where a table's files are, if not beside it
    # These then apply only where the data has such columns: in a later set, or in one of several.
    is_lenient: bool = False
