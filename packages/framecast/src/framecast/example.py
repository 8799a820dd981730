"""One record of a data set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Example:
    fields: Mapping[str, Any]  # by the names of the task's columns
    place: str = ""  # the file and record, for messages
    split: str | None = None  # train, val or test, where the data says
    group: str | None = None  # examples of one group fall on one side of a split
