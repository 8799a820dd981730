"""What every page shares: its way with figures, and with charts."""

from typing import Any

from matplotlib.axes import Axes

from memguard._common import pages
from memguard.reports.figures import amount, label, percent, places, score, setting

_FILTERS = {f.__name__: f for f in (amount, percent, score, label, places, setting)}


def render(template: str, **values: Any) -> str:
    return pages.render(template, _FILTERS, **values)


def data_url(axes: Axes) -> str:
    return pages.data_url(pages.svg(axes.figure))
