"""Loops under a progress bar."""

import sys

import pytest
from rich.progress import Progress

from simdata._common.progress import with_progress


@pytest.mark.parametrize(
    ("items", "options", "expected"),
    [
        (["ab", "c"], {}, [(1, 2), (1, 2)]),
        (iter(["ab", "c"]), {"total": 3, "size": len}, [(2, 3), (1, 3)]),
    ],
)
def test_a_bar_advances_by_each_item_up_to_its_total(monkeypatch, items, options, expected):
    steps = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(
        Progress, "advance", lambda bar, _, n: steps.append((n, bar.tasks[0].total))
    )
    assert list(with_progress("Reading", items, **options)) == ["ab", "c"]
    assert steps == expected
