"""What the reports share: tables for the terminal and the page, charts, and the page's frame."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from psvit._common.pages import render, svg

Metrics = Mapping[str, Any]
Table = list[list[str]]
_MOST_DECIMALS = 7


def page(job: str, metrics: Metrics, headline: str, passed: bool | None, **values: Any) -> str:
    """`passed` says whether the model beat its baselines, if the job has any."""
    values |= {"headline": headline, "passed": passed, "caveats": caveats(metrics)}
    return render(f"{job}.html", metrics=metrics, **values)


def text(metrics: Metrics, headline: str, tables: Iterable[Table]) -> Iterator[str]:
    yield f"{headline}."
    for table in tables:
        yield from ("", *aligned(table))
    yield from caveats(metrics)


def caveats(metrics: Metrics) -> Iterator[str]:
    if not metrics["overlap"]["can_be_checked"]:
        yield (
            "Overlap with the training data could not be checked, so these scores may be too good. "
            "The model, or one that it started from, keeps no record of that data, as with exports."
        )


def chart(axes: Axes) -> bytes:
    """As SVG, with a legend below it if anything in it has a label."""
    if axes.get_legend_handles_labels()[0]:
        axes.figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside lower center")
    return svg(axes.figure)


def cell(value: float | None, style: str = "z.2f") -> str:
    return "-" if value is None else format(value, style)


def column(values: Sequence[float | None], digits: int, sign: str = "") -> list[str]:
    """With `digits` of the largest, and as many decimals for the rest, so that points line up."""
    largest = max((abs(x) for x in values if x and math.isfinite(x)), default=1)
    decimals = max(0, digits - 1 - math.floor(math.log10(largest)))
    style = f".{decimals}f" if decimals <= _MOST_DECIMALS and largest < 1e6 else ".2e"
    return [cell(x, f"{sign}z{style}") for x in values]


def aligned(table: Table) -> Iterator[str]:
    width = max(22, *(len(row[0]) for row in table))
    for label, *cells in table:
        yield f"  {label:<{width}}" + "".join(f"{text:>12}" for text in cells)
