"""A data set's check, with its JSON and its page."""

from dataclasses import asdict
from pathlib import Path

from simdata._common.output import OutputFolder
from simdata._common.pages import AMBER, BLUE, GREEN, GREY, new_chart, render, svg
from simdata._common.stored import stamped, to_json
from simdata.storage.checking import CheckReport, Histogram, examine

_SPLIT_COLOURS = {"train": BLUE, "val": GREEN, "test": GREY, "ood": AMBER}
_RESULTS = ("index.html", "check.json")


def check(
    folder: str | Path, out: str | Path | None = None, *, overwrite: bool = False
) -> CheckReport:
    """Read every array against its checksum. `out` gets check.json and index.html."""
    folder = Path(folder).expanduser()
    if out is None:
        return examine(folder)
    with OutputFolder(out, "check", _RESULTS, inputs=[folder], overwrite=overwrite) as output:
        report = examine(folder)
        charts = {name: _chart(name, histogram) for name, histogram in report.histograms.items()}
        page = render("check.html", report=report, charts=charts)
        facts = to_json(stamped({"ok": report.ok, **asdict(report)}))
        output.write({"index.html": page, "check.json": facts})
    return report


def _chart(name: str, histogram: Histogram) -> bytes:
    axes = new_chart(name, (4, 2.6), ylabel="clips")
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
    return svg(axes.figure)
