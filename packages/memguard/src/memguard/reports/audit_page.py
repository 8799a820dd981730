"""The files of an audit: report.html with its charts and table, and all that lies beside it."""

import base64
import csv
import hashlib
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from matplotlib.ticker import MaxNLocator

from memguard._common.columns import spreadsheet_text
from memguard._common.files import replacing, write_text
from memguard._common.pages import AMBER, BLUE, GREY, RED, new_chart
from memguard.auditing.origin import OUTSIDE
from memguard.auditing.report import Report, report_json
from memguard.auditing.rows import Row, SecretResult
from memguard.reports.ci import junit_xml, summary_markdown
from memguard.reports.findings import finding, findings_of, tags_of, worst_rows
from memguard.reports.pages import TONES, data_url, render
from memguard.reports.record_table import RecordTable
from memguard.reports.roc_chart import attack_names, roc_chart
from memguard.reports.sheet import sheet_of

_WORST, _SECRETS, _GROUPS = 20, 100, 100

# Records by their bar in a chart, and by what comes back of them.
_Bars = Counter[tuple[int, str]]
_COLOURS = {"own text": RED, "shared or known text": AMBER, "no leak found": BLUE}


def save_report(report: Report, folder: Path) -> None:
    private = report.about.settings.show_text or report.about.settings.show_ids
    write_text(folder / "report.html", audit_page(report), private=private)
    _save_actions(report, folder / "actions.csv", private=private)
    write_text(folder / "summary.md", summary_markdown(report))
    write_text(folder / "junit.xml", junit_xml(report))
    with (
        replacing(folder / "report.json", private=private) as temporary,
        temporary.open("w", newline="") as file,
    ):
        file.writelines(report_json(report))


def audit_page(report: Report) -> str:
    copies, runs, scores = _Bars(), _Bars(), _Bars()
    table = RecordTable({group.number: group.name for group in report.groups or ()})
    secrets: dict[int, tuple[SecretResult, Row]] = {}
    occurrences: Counter[int] = Counter()

    def collected() -> Iterator[Row]:
        """One reading of the rows serves every part of the page."""
        for row in report.rows:
            given = "shared or known text" if row.verbatim else "no leak found"
            given = "own text" if "verbatim" in row.own else given
            copies[2 ** (row.cluster_size - 1).bit_length(), given] += row.is_counted
            if row.is_counted and row.ngram is not None:
                scores[min(int(row.ngram) // 5 * 5, 95), given] += 1
            if row.is_counted and row.longest_run is not None:
                runs[min(row.longest_run // 2 * 2, 40), given] += 1
            table.add(row)
            occurrences.update({secret.number for secret in row.secrets})
            for secret in (secret for secret in row.secrets if secret.extracted):
                if secret.number not in secrets or secret.added > secrets[secret.number][0].added:
                    secrets[secret.number] = secret, row
            yield row

    worst = worst_rows(collected(), _WORST)
    script = (resources.files("memguard.reports") / "templates" / "records.js").read_text("utf-8")
    return render(
        "audit.html",
        report=report,
        headline=report.gate.headline,
        finding=finding(report),
        sheet=sheet_of(report),
        outside=OUTSIDE,
        tone=TONES[report.gate.status],
        charts=_charts(report, copies, runs, scores),
        attack_names=attack_names,
        roc_chart=roc_chart,
        secrets=sorted(secrets.values(), key=lambda item: not item[0].added)[:_SECRETS],
        occurrences=occurrences,
        groups=(report.groups or [])[:_GROUPS],
        worst=[(row, findings_of(row), tags_of(row)) for row in worst],
        table=table.as_json(),
        table_records=table.records,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _charts(report: Report, copies: _Bars, runs: _Bars, scores: _Bars) -> dict[str, str]:
    """Each chart under the words that describe it."""
    charts = {}
    if len(report.by_copies) > 1:
        title = "Own text given back, by number of copies"
        rates = {}
        for band in report.by_copies:
            size = f"{band.low}-{band.high}" if band.low < band.high else f"{band.low}"
            rows = max(sum(copies[band.high, given] for given in _COLOURS), 1)
            rates[f"{size}\n({band.records:,})"] = 100 * copies[band.high, "own text"] / rows
        charts[title] = _bars(rates, title, "copies and near-copies (records)", "records (%)")
    if runs:
        title = "Records by longest verbatim run"
        charts[title] = _histogram(runs, title, "tokens (last bar: 40 or more)", 2, 42)
    if scores:
        title = "Records by n-gram score"
        charts[title] = _histogram(scores, title, "n-gram score (%)", 5, 100)
    if report.canaries:
        charts["Canary exposure"] = _exposures(report)
    if not charts and report.by_k:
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


def _histogram(counts: _Bars, title: str, x: str, width: int, end: int) -> str:
    axes = new_chart(title, xlabel=x, ylabel="records")
    edges = range(0, end, width)
    below = [0] * len(edges)
    for label, colour in _COLOURS.items():
        heights = [counts[edge, label] for edge in edges]
        if any(heights):
            axes.bar(edges, heights, 0.9 * width, below, align="edge", color=colour, label=label)
        below = [a + b for a, b in zip(below, heights, strict=True)]
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if max(counts.values()) > 200:  # or a handful of leaks would not show
        axes.set_yscale("symlog", linthresh=1, linscale=0.3)
        axes.set_ylabel("records (log scale)")
    axes.set_xlim(0, end)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return data_url(axes)


def _save_actions(report: Report, path: Path, *, private: bool) -> None:
    summary = report.summary
    names = {group.number: group.name for group in report.groups or ()}
    with (
        replacing(path, private=private) as temporary,
        temporary.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["action", "file", "line", "position", "group", "why"])
        for row in report.rows if summary.to_drop or summary.to_redact else ():
            if row.action:
                group = _as_text(names.get(row.group or 0)) or row.group
                why = "; ".join(findings_of(row))
                table.writerow([row.action, _as_text(row.file), row.line, row.position, group, why])


def _as_text(cell: str | None) -> str | None:
    return cell and spreadsheet_text(cell)
