"""The data behind the page's table of all records."""

import json
from typing import Any

from memguard.auditing.rows import Row
from memguard.reports.findings import findings_of, severity, tags_of

# The rest of the page stays under 1 MB, so the whole stays under 5.
_MAX_BYTES = 3_800_000
_MAX_ROWS = 120_000


class RecordTable:
    """Repeated words are stored once, and a row holds their numbers."""

    def __init__(self, group_names: dict[int, str | None]) -> None:
        self._group_names = group_names
        self._rows: list[tuple[tuple[float, ...], list[Any]]] = []
        self.records = 0

    def add(self, row: Row) -> None:
        self.records += 1
        unit = "line" if row.line is not None else "index"
        group = "" if row.group is None else self._group_names.get(row.group) or row.group
        cells = [
            f"{row.file}, {unit}" if row.file else unit,
            "; ".join(findings_of(row)) or (f"skipped: {row.skipped}" if row.skipped else ""),
            row.action or "",
            "; ".join(tags_of(row)),
            row.position if row.line is None else row.line,
            group,
            row.verbatim_tokens,
            row.longest_run,
            None if row.chance is None else round(100 * row.chance),
            None if row.ngram is None else round(row.ngram),
        ]
        self._rows.append((severity(row), cells))
        if len(self._rows) > 2 * _MAX_ROWS:
            self._keep_worst()

    def _keep_worst(self) -> None:
        self._rows.sort(key=lambda item: item[0], reverse=True)
        del self._rows[_MAX_ROWS:]

    def data(self) -> dict[str, Any]:
        """The worst rows, as many as fit."""
        self._keep_worst()
        words: dict[str, int] = {}
        rows, size = [], 0
        for _, cells in self._rows:
            size += sum(_size(word) for word in set(cells[:4]) if word not in words)
            row = [words.setdefault(word, len(words)) for word in cells[:4]] + cells[4:]
            size += _size(row)
            if size > _MAX_BYTES:
                break
            rows.append(row)
        return {"words": list(words), "rows": rows}


def _size(value: Any) -> int:
    """As the page holds it, where each of four signs becomes an escape of six characters."""
    text = json.dumps(value, separators=(",", ":"))
    return len(text) + 1 + 5 * sum(map(text.count, "<>&'"))
