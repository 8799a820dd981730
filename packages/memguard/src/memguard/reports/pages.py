"""What every page shares: its way with figures, and with charts."""

from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes

from memguard._common import pages
from memguard.auditing.report import amount, label, percent
from memguard.reports.findings import places

TONES = {"pass": "good", "fail": "bad", "inconclusive": "unsure"}


def render(template: str, **values: Any) -> str:
    filters: list[Callable[..., str]] = [amount, percent, label, places, _score, _setting]
    return pages.render(template, {f.__name__.lstrip("_"): f for f in filters}, **values)


def data_url(axes: Axes) -> str:
    return pages.data_url(pages.svg(axes.figure))


def _score(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def _setting(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
