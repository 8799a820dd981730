"""The charts of an audit."""

from collections import Counter

from matplotlib.ticker import MaxNLocator

from memguard._common.pages import BLUE, GREY, RED, new_chart
from memguard.auditing.report import Report
from memguard.auditing.rows import Row
from memguard.reports.pages import data_url

Counts = Counter[tuple[int, bool]]


class Charts:
    def __init__(self) -> None:
        self._scores: Counts = Counter()
        self._runs: Counts = Counter()

    def add(self, row: Row) -> None:
        if row.is_counted and row.ngram is not None:
            self._scores[min(int(row.ngram) // 5 * 5, 95), bool(row.verbatim)] += 1
        if row.is_counted and row.longest_run is not None:
            self._runs[min(row.longest_run // 2 * 2, 40), bool(row.verbatim)] += 1

    def drawn(self, report: Report) -> dict[str, str]:
        """Each chart under the words that describe it."""
        charts = {}
        if len(report.by_copies) > 1:
            title = "Leak rate by number of copies"
            rates = {
                (f"{band.low}-{band.high}" if band.low < band.high else f"{band.low}")
                + f"\n({band.records:,})": 100 * band.leaking / band.records
                for band in report.by_copies
            }
            charts[title] = _bars(rates, title, "copies and near-copies (records)", "leak (%)")
        if self._runs:
            title = "Records by longest verbatim run"
            charts[title] = _histogram(self._runs, title, "tokens (last bar: 40 or more)", 2, 42)
        if self._scores:
            title = "Records by n-gram score"
            charts[title] = _histogram(self._scores, title, "n-gram score (%)", 5, 100)
        if report.canaries:
            charts["Canary exposure"] = _exposures(report)
        if not charts:
            title = "Verbatim targets by prompt length"
            rates = {str(k): rate.verbatim or 0 for k, rate in report.by_k.items()}
            charts[title] = _bars(rates, title, "prompt tokens", "verbatim (%)")
        return charts


def _bars(values: dict[str, float], title: str, x: str, y: str) -> str:
    axes = new_chart(title, xlabel=x, ylabel=y)
    axes.bar_label(axes.bar(list(values), list(values.values()), color=RED), fmt="%.1f")
    axes.set_ylim(0, max(*values.values(), 1) * 1.15)
    axes.tick_params("x", labelsize=min(10, 64 / len(values)))
    return data_url(axes)


def _exposures(report: Report) -> str:
    axes = new_chart("Canary exposure", xlabel="times planted (0: never)", ylabel="bits")
    canaries = report.canaries or []
    counts = sorted({canary.repeats for canary in canaries})
    for count in counts:
        alike = [canary for canary in canaries if canary.repeats == count]
        for index, canary in enumerate(alike):
            axes.plot(
                counts.index(count) + 0.4 * ((index + 0.5) / len(alike) - 0.5),
                canary.bits,
                "^" if canary.at_least else "o",
                color=RED if count else GREY,
            )
    if any(canary.at_least for canary in canaries):
        axes.plot([], "^", color=RED, label="at least")
        axes.legend(frameon=False, loc="lower right")
    axes.set_xticks(range(len(counts)), list(map(str, counts)))
    axes.set_ylim(bottom=-0.3)
    return data_url(axes)


def _histogram(counts: Counts, title: str, x: str, width: int, end: int) -> str:
    axes = new_chart(title, xlabel=x, ylabel="records")
    edges = range(0, end, width)
    below = [0] * len(edges)
    for leaks, label, colour in ((True, "leaks", RED), (False, "no leak found", BLUE)):
        heights = [counts[edge, leaks] for edge in edges]
        if any(heights):
            axes.bar(edges, heights, 0.9 * width, below, align="edge", color=colour, label=label)
        below = heights
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if max(counts.values()) > 200:  # or a handful of leaks would not show
        axes.set_yscale("symlog", linthresh=1, linscale=0.3)
        axes.set_ylabel("records (log scale)")
    axes.set_xlim(0, end)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return data_url(axes)
