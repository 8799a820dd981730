"""A data set's check, with its JSON and its page."""

import io
from dataclasses import asdict
from pathlib import Path

from simdata import files
from simdata.reports.pages import write_page, write_results
from simdata.storage.checking import CheckReport, Histogram, examine

_SPLIT_COLOURS = {"train": "#2471a3", "val": "#1e8449", "test": "#7f8c8d", "ood": "#d68910"}


def check(
    folder: str | Path, out: str | Path | None = None, *, overwrite: bool = False
) -> CheckReport:
    """Read every array against its checksum. `out` gets check.json and index.html."""
    if out is None:
        return examine(Path(folder))
    out = Path(out)
    if not overwrite and files.contents(out):
        raise files.not_empty(out)
    report = examine(Path(folder))
    files.claim(out, ("check.json", "index.html"), overwrite=overwrite)
    write_results(out / "check.json", {"ok": report.ok, **asdict(report)})
    charts = {name: _chart(name, histogram) for name, histogram in report.histograms.items()}
    write_page(out / "index.html", "check.html", report=report, charts=charts)
    return report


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
    if histogram.edges[0] % 1 == 0.5:  # a bin for each whole number
        axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set_ylim(0, 1.25 * max(below))
    axes.legend(ncols=4, frameon=False, fontsize=9, loc="upper center", columnspacing=1)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()
