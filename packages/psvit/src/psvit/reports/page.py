"""What the pages share: templates, charts, and sections that the terminal prints too."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from psvit.reports.tables import Table, aligned, caveats

BLUE, GREY, ORANGE, GREEN, RED = "#2471a3", "#7f8c8d", "#d68910", "#1e8449", "#c0392b"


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
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("psvit.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number="{:,}".format, data_url=_data_url, caveats=caveats)
    return templates.get_template(template).render(**values)


def as_text(metrics: Mapping[str, Any], headline: str, tables: Iterable[Table]) -> Iterator[str]:
    yield f"{headline}."
    for table in tables:
        yield from ("", *aligned(table))
    yield from caveats(metrics)


def new_chart(title: str, **labels: Any) -> Axes:
    """Its text is never read as a formula, since a parameter's name is the user's."""
    axes: Axes = Figure(figsize=(4.8, 3.3), layout="constrained").add_subplot(**labels)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def svg(axes: Axes) -> bytes:
    figure, image = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside lower center")
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()


def _data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
