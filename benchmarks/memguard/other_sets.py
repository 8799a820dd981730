"""Audit a sample of each public set, and compare the coverage with the plain probe's."""

import csv
import json
import random
from functools import partial

import workloads

import memguard

SAMPLE = 50
SETS = {
    "Clinical dialogues": ("mts_dialog_train.csv", "dialogue"),
    "Clinical notes": ("mts_dialog_train.csv", "section_text"),
    "Service chats": ("taskmaster4_messages.jsonl", None),
    "Role-play answers": ("gpteacher_roleplay_alpaca.json", None),
    "Abstracts": ("scitldr_a_train.jsonl", "source"),
}


def read(path):
    if path.suffix == ".jsonl":
        return workloads.json_lines(path)
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file)) if path.suffix == ".csv" else json.load(file)


def audit_sample(options, file, field):
    model, tokenizer = workloads.load(options.model)
    records = random.Random(options.seed).sample(read(options.data / file), SAMPLE)
    report = memguard.audit(
        model, tokenizer, records, options=memguard.DataOptions(text_field=field), seed=options.seed
    )
    plain_tokens = sum(
        len(
            {
                probe.start + probe.k + offset
                for probe in row.probes
                if probe.kind == "plain" and probe.counted
                for offset in range(probe.target_tokens)
            }
        )
        for row in report.rows
    )
    summary, coverage = report.summary, report.coverage
    return [
        f"{coverage.records:.0f}%",
        f"{coverage.tokens:.1f}%",
        f"{100 * plain_tokens / coverage.supervised_tokens:.1f}%",
        f"{summary.leaking} of {summary.probed}",
        f"{summary.ngram:.1f} ({summary.copy_ngram:.1f})",
    ]


if __name__ == "__main__":
    options = workloads.parser(__doc__).parse_args()
    print("| Set | Records tested | Tokens tested | By plain probes | Leak | n-gram (copying) |")
    print("|---|---|---|---|---|---|")
    for name, source in SETS.items():
        cells = workloads.once(
            options.out / f"{name}.json", partial(audit_sample, options, *source)
        )
        print("|", " | ".join([name, *cells]), "|")
