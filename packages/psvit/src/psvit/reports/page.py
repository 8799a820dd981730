"""What the pages share: legends, and sections that the terminal prints too."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes

from psvit._common.pages import render, svg
from psvit.reports.tables import Table, aligned, caveats


@dataclass(frozen=True)
class Strip:
    """A picture of cells, with a label over each column."""

    caption: str
    columns: Sequence[str]
    png: bytes


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    tables: Sequence[Table] = ()
    charts: Mapping[str, bytes] = field(default_factory=dict)  # SVG, by description
    folds: Mapping[str, Sequence[Strip]] = field(default_factory=dict)  # the first starts open


def rendered(template: str, **values: Any) -> str:
    return render(template, {"caveats": caveats}, **values)


def as_text(metrics: Mapping[str, Any], headline: str, tables: Iterable[Table]) -> Iterator[str]:
    yield f"{headline}."
    for table in tables:
        yield from ("", *aligned(table))
    yield from caveats(metrics)


def with_legend(axes: Axes) -> bytes:
    """The chart as SVG, with a legend below it if anything in it has a label."""
    if axes.get_legend_handles_labels()[0]:
        axes.figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside lower center")
    return svg(axes.figure)
