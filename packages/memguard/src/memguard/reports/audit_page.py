"""The page of an audit."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator
from importlib import resources

from memguard.auditing.report import Report
from memguard.auditing.rows import Row, SecretResult
from memguard.reports.audit_charts import Charts
from memguard.reports.figures import TONES
from memguard.reports.findings import finding, findings_of, tags_of, worst_rows
from memguard.reports.pages import render
from memguard.reports.record_table import RecordTable

_WORST, _SECRETS, _GROUPS = 20, 100, 100


def audit_page(report: Report) -> str:
    charts = Charts()
    table = RecordTable({group.number: group.name for group in report.groups or ()})
    secrets: dict[int, tuple[SecretResult, Row]] = {}
    occurrences: Counter[int] = Counter()

    def collected() -> Iterator[Row]:
        """One reading of the rows serves every part of the page."""
        for row in report.rows:
            charts.add(row)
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
        tone=TONES[report.gate.status],
        charts=charts.drawn(report),
        secrets=sorted(secrets.values(), key=lambda item: not item[0].added)[:_SECRETS],
        occurrences=occurrences,
        groups=(report.groups or [])[:_GROUPS],
        worst=[(row, findings_of(row), tags_of(row)) for row in worst],
        table=table.data(),
        table_records=table.records,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
