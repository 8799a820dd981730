"""The finished batches of an audit, kept on disk so that it can resume."""

import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memguard._common.files import OWNER_ONLY, writing
from memguard.auditing.scanning import Scan


class Journal:
    """A checksummed line for each batch."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.batches = 0
        self.seconds = 0.0
        with writing(path.parent):
            path.touch(OWNER_ONLY)
            whole = 0
            for size, batch in self._batches():
                whole += size
                self._count(batch["seconds"])
            os.truncate(path, whole)

    def append(self, scans: list[Scan], seconds: float) -> None:
        body = json.dumps({"seconds": seconds, "scans": [s.to_json() for s in scans]}).encode()
        with writing(self._path.parent), self._path.open("ab") as file:
            file.write(b"%08x %s\n" % (zlib.crc32(body), body))
        self._count(seconds)

    def __iter__(self) -> Iterator[Scan]:
        for _, batch in self._batches():
            yield from map(Scan.from_json, batch["scans"])

    def _count(self, seconds: float) -> None:
        self.batches += 1
        self.seconds += seconds

    def _batches(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each whole batch with its size in bytes, up to the first that a crash left torn."""
        with self._path.open("rb") as file:
            for line in file:
                body = line[9:-1]
                if line[:8] != b"%08x" % zlib.crc32(body) or not line.endswith(b"\n"):
                    return
                yield len(line), json.loads(body)


class Memory:
    """Stands in for the journal where there is no folder."""

    def __init__(self) -> None:
        self._scans: list[Scan] = []
        self.batches = 0
        self.seconds = 0.0

    def append(self, scans: list[Scan], seconds: float) -> None:
        self._scans += scans
        self.batches += 1
        self.seconds += seconds

    def __iter__(self) -> Iterator[Scan]:
        return iter(self._scans)
