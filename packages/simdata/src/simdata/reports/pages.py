"""Self-contained HTML pages."""

import base64
import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

from simdata import files
from simdata.storage.checking import CheckReport, Histogram
from simdata.version import __version__

_SPLIT_COLOURS = {"train": "#2471a3", "val": "#1e8449", "test": "#7f8c8d", "ood": "#d68910"}
CHECK_FILES = ("check.json", "check.html")


def write_page(path: Path, template: str, **values: Any) -> None:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("simdata.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(number="{:,}".format, data_url=_data_url)
    page = pages.get_template(template).render(values)
    files.write_bytes(path, page.encode(errors="backslashreplace"))


def write_results(path: Path, results: dict[str, Any]) -> None:
    header = {"format_version": files.FORMAT_VERSION, "versions": {"simdata": __version__}}
    files.write_json(path, header | results)


def save_check(report: CheckReport, out: str | Path, *, overwrite: bool = False) -> Path:
    """Write check.json and check.html, and return the page's path."""
    folder = Path(out)
    files.claim(folder, CHECK_FILES, overwrite=overwrite)
    write_results(folder / "check.json", {"ok": report.ok, **asdict(report)})
    charts = {name: _chart(name, histogram) for name, histogram in report.histograms.items()}
    write_page(folder / "check.html", "check.html", report=report, charts=charts)
    return folder / "check.html"


def _data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _chart(name: str, histogram: Histogram) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4, 2.6), layout="constrained")
    axes = figure.add_subplot(ylabel="clips")
    axes.set_title(name, loc="left", fontsize=11, fontweight="bold", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    below = [0] * (len(histogram.edges) - 1)
    for split, counts in histogram.counts.items():
        above = [base + count for base, count in zip(below, counts, strict=True)]
        colour = _SPLIT_COLOURS[split]
        axes.stairs(above, histogram.edges, baseline=below, fill=True, color=colour, label=split)
        below = above
    axes.set_ylim(0, 1.25 * max(below))
    axes.legend(ncols=4, frameon=False, fontsize=9, loc="upper center", columnspacing=1)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()
