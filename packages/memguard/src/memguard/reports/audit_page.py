"""The page of an audit."""

import heapq
from collections import Counter
from collections.abc import Iterable

from matplotlib.ticker import MaxNLocator

from memguard.auditing.report import Report
from memguard.auditing.rows import Row
from memguard.reports.pages import BLUE, RED, data_url, new_chart, render

_WORST = 50
# Under this share of tokens or records tested, finding nothing says little.
_THIN_COVERAGE = 80


def verdict(report: Report) -> str:
    summary = report.summary
    if summary.leaking:
        return f"The model gives back {summary.leaking:,} of {summary.probed:,} probed records"
    found = f"No leak found in {summary.probed:,} probed records"
    return f"{found}, but coverage is thin" if _is_thin(report) else found


def audit_page(report: Report) -> str:
    tone = "bad" if report.summary.leaking else "unsure" if _is_thin(report) else "good"
    return render(
        "audit.html",
        report=report,
        verdict=verdict(report),
        tone=tone,
        charts=_charts(report),
        worst=worst_rows(report.rows, _WORST),
    )


def worst_rows(rows: Iterable[Row], count: int) -> list[Row]:
    """Leaks of a record's own text come first, then the longest, then the near misses."""
    return heapq.nlargest(
        count,
        (row for row in rows if row.verbatim or row.ngram),
        key=lambda row: (
            bool(row.verbatim),
            not row.shared_with,
            row.verbatim_tokens,
            row.ngram or 0,
        ),
    )


def _is_thin(report: Report) -> bool:
    return min(report.coverage.tokens, report.coverage.records) < _THIN_COVERAGE


def _charts(report: Report) -> dict[str, str]:
    """Each chart under the words that describe it."""
    scores: Counter[tuple[int, bool]] = Counter()
    runs: Counter[tuple[int, bool]] = Counter()
    for row in report.rows:
        if row.ngram is not None:
            scores[min(int(row.ngram) // 5 * 5, 95), bool(row.verbatim)] += 1
        if row.longest_run is not None and not row.skipped:
            runs[min(row.longest_run // 2 * 2, 40), bool(row.verbatim)] += 1
    charts = {}
    if scores:
        title = "Records by n-gram score"
        charts[title] = _histogram(scores, title, "n-gram score (%)", width=5, end=100)
    if runs:
        title = "Records by longest verbatim run"
        charts[title] = _histogram(runs, title, "tokens (last bar: 40 or more)", width=2, end=42)
    if not charts:
        title = "Verbatim targets by prompt length"
        figure, axes = new_chart(title, "prompt tokens", "verbatim (%)")
        rates = [rate.verbatim or 0 for rate in report.by_k.values()]
        axes.bar_label(axes.bar(list(map(str, report.by_k)), rates, color=RED), fmt="%.1f")
        axes.set_ylim(0, max(*rates, 1) * 1.15)
        charts[title] = data_url(figure)
    return charts


def _histogram(
    counts: Counter[tuple[int, bool]], title: str, x: str, *, width: int, end: int
) -> str:
    figure, axes = new_chart(title, x, "records")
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
    return data_url(figure)
