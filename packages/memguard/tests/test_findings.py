"""Which records a report shows first."""

from dataclasses import replace

import memguard
from memguard.auditing.rows import SecretResult
from memguard.reports.findings import worst_rows


def test_secrets_do_not_crowd_out_own_text_and_each_is_shown_once(tuned, tokenizer, texts):
    rows = memguard.audit(tuned(), tokenizer, texts, verbatim_only=True).rows
    recited = next(row for row in rows if "verbatim" in row.own)

    def with_secret(line, number):
        found = {"extracted": "greedy", "chance": 1.0, "added": True}
        secret = SecretResult(number=number, kind="phone", start=0, stop=4, place=None, **found)
        return replace(recited, line=line, own=[], secrets=[secret])

    rows = [with_secret(line, line // 3) for line in range(300)] + [replace(recited, line=999)]
    assert [row.line for row in worst_rows(rows, 4)] == [0, 3, 6, 999]
