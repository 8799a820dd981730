"""What every page shares: the template engine, the colours and the way charts are embedded."""

import base64
import io
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memguard.reports.figures import amount, label, percent, places, score, setting

RED, AMBER, BLUE, GREEN, GREY = "#c0392b", "#d68910", "#2471a3", "#1e8449", "#7f8c8d"


def render(template: str, **values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("memguard.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(percent=percent, score=score, number="{:,}".format, label=label)
    pages.filters.update(places=places, setting=setting)
    pages.globals["amount"] = amount
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return pages.get_template(template).render(values)


def new_chart(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    """Without pyplot, whose global state belongs to the user's program."""
    figure = Figure(figsize=(4.8, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def data_url(figure: Figure) -> str:
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "memguard"}):
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
