"""Pages that need no other file: the template engine, the colours, and charts as SVG."""

import base64
import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import PACKAGE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RED, AMBER, BLUE, GREEN, GREY = "#c0392b", "#d68910", "#2471a3", "#1e8449", "#7f8c8d"
_HERE = Path(__file__).parent


def render(template: str, filters: Mapping[str, Callable[..., Any]] = {}, /, **values: Any) -> str:
    """Fill in one of the package's `reports/templates`, which may extend the shared base.html."""
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_HERE.parent / "reports/templates", _HERE / "templates"]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(filters, number="{:,}".format, data_url=data_url, markdown=markdown)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return pages.get_template(template).render(values)


def data_url(image: bytes, kind: str = "svg+xml") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def markdown(value: object) -> str:
    """On one line, and with nothing that a model card would take for markup."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))


def new_chart(title: str, size: tuple[float, float] = (4.8, 3.3), **labels: Any) -> "Axes":
    """Without pyplot, whose global state belongs to the user's program."""
    from matplotlib.figure import Figure

    axes: Axes = Figure(figsize=size, layout="constrained").add_subplot(**labels)
    # A title may hold a name of the user's, which is no formula.
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def svg(figure: Any) -> bytes:
    """The same bytes for the same chart."""
    import matplotlib

    image = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": PACKAGE}):
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()
