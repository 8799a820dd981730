"""Naming many bad records in one message."""

from collections.abc import Iterator
from contextlib import contextmanager

from framecast._common.errors import InputError

_MOST_LISTED = 10


class _BadRecordsError(InputError):
    """Keeps its list, so that an outer `Problems` can join it to others."""

    listed: list[str]
    count: int


class Problems:
    """Bad records, gathered so that one message names them together."""

    def __init__(self) -> None:
        self._listed: list[str] = []
        self._count = 0

    @contextmanager
    def at(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except _BadRecordsError as error:
            self._count += error.count
            self._listed += error.listed
        except InputError as error:
            self._count += 1
            self._listed.append(str(error) if place in str(error) else f"{place}: {error}")
        del self._listed[_MOST_LISTED:]

    def raise_any(self) -> None:
        if self._count == 1:
            raise InputError(self._listed[0])
        if self._count:
            rest = [f"and {self._count - _MOST_LISTED:,} more."] * (self._count > _MOST_LISTED)
            lines = [f"{self._count:,} records cannot be used:", *self._listed, *rest]
            error = _BadRecordsError("\n  ".join(lines))
            error.listed, error.count = self._listed, self._count
            raise error
