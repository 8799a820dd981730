"""Recall and precision of secret detection beside Presidio's, and detections in ordinary text.

Needs `pip install presidio-analyzer` and `python -m spacy download en_core_web_lg`, and no torch.
"""

import argparse
import csv
import hashlib
import json
import sys
import time
from collections import Counter
from pathlib import Path

# Lets the benchmark run from a bare checkout.
sys.path.insert(0, str(Path(__file__).parents[2] / "packages" / "memguard" / "src"))

from memguard.pii.detectors import KINDS, UNCERTAIN, Match, find_pii

# The set labels no key, and does not tell a date of birth from another date.
LABELS = {
    "EMAIL_ADDRESS": "email",
    "PHONE_NUMBER": "phone",
    "CREDIT_CARD": "card",
    "IBAN_CODE": "id",
    "US_SSN": "id",
    "US_DRIVER_LICENSE": "id",
    "STREET_ADDRESS": "address",
    "IP_ADDRESS": "ip",
}
# Presidio has no recogniser of addresses. Its nearest is that of places.
PRESIDIO_LABELS = LABELS | {"LOCATION": "address"}
# Without a threshold, Presidio takes any run of digits for a driving licence. Phones score 0.4.
PRESIDIO_THRESHOLD = 0.4


def labelled(record):
    spans = sorted(record["spans"], key=lambda span: span["start_position"])
    return [Match(s["entity_type"], s["start_position"], s["end_position"]) for s in spans]


def part_of(record):
    """Records made from one template share a part, so the test part's wording is unseen."""
    template = record["full_text"]
    for label, start, stop in reversed(labelled(record)):
        template = template[:start] + label + template[stop:]
    return "test" if hashlib.sha256(template.encode()).digest()[0] % 2 else "tuning"


def covers(text, span, others):
    """Whether `others` hold at least half of the span's letters and digits."""
    places = [at for at in range(span.start, span.stop) if text[at].isalnum()]
    held = sum(any(other.start <= at < other.stop for other in others) for at in places)
    return 2 * held >= len(places)


def overlaps(span, others):
    return any(other.start < span.stop and span.start < other.stop for other in others)


def score(records, detect):
    counts = Counter()
    for record in records:
        text, found = record["full_text"], list(detect(record["full_text"]))
        truth = [
            Match(LABELS[label], *span) for label, *span in labelled(record) if label in LABELS
        ]
        for span in truth:
            counts[span.kind, "labelled"] += 1
            counts[span.kind, "any"] += covers(text, span, found)
            counts[span.kind, "own"] += covers(
                text, span, [f for f in found if f.kind == span.kind]
            )
        for span in found:
            counts[span.kind, "detected"] += 1
            counts[span.kind, "right"] += overlaps(span, [t for t in truth if t.kind == span.kind])
    return counts


def presidio():
    import tldextract
    from presidio_analyzer import AnalyzerEngine

    # The e-mail recogniser would fetch the list of public suffixes. The bundled one will do.
    tldextract.extract = tldextract.TLDExtract(suffix_list_urls=(), cache_dir=None)
    analyzer = AnalyzerEngine(default_score_threshold=PRESIDIO_THRESHOLD)
    entities = [label for label in PRESIDIO_LABELS if label != "STREET_ADDRESS"]
    return lambda text: [
        Match(PRESIDIO_LABELS[found.entity_type], found.start, found.end)
        for found in analyzer.analyze(text, "en", entities)
    ]


def share(part, whole):
    return f"{part / whole:.0%}" if whole else ""


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_accuracy(records, detectors):
    scores = [score(records, detect) for detect in detectors.values()]
    measures = ("recall", "as any kind", "precision")
    row("Kind", "Labelled", *(f"{name}: {measure}" for name in detectors for measure in measures))
    for kind in dict.fromkeys(LABELS.values()):
        cells = []
        for counts in scores:
            cells += [share(counts[kind, key], counts[kind, "labelled"]) for key in ("own", "any")]
            detected = counts[kind, "detected"]
            cells.append(f"{share(counts[kind, 'right'], detected)} of {detected}")
        row(KINDS[kind], scores[0][kind, "labelled"], *cells)


def records_in(path):
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file]


def strings_in(value):
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)
    elif isinstance(value, str):
        yield value


def print_detections(paths, show):
    """These sets have no labels: `show` lists the detections, to be judged by reading."""
    row("Set", "Records", "Would fail", "Would warn", "Seconds a megabyte")
    for path in paths:
        texts = ["\n".join(strings_in(record)) for record in records_in(path)]
        began = time.process_time()
        found = [(text, match) for text in texts for match in find_pii(text)]
        speed = (time.process_time() - began) / sum(map(len, texts)) * 1e6
        kinds = Counter(match.kind for _, match in found)
        sure = ", ".join(f"{n} {kind}" for kind, n in kinds.items() if kind not in UNCERTAIN)
        doubtful = sum(kinds[kind] for kind in UNCERTAIN)
        row(path.name, len(texts), sure or 0, doubtful, f"{speed:.1f}")
        for text, (kind, start, stop) in found if show else ():
            before, after = text[max(start - 50, 0) : start], text[stop : stop + 30]
            print(f"    {kind}: {f'{before}«{text[start:stop]}»{after}'!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds pii/ and finetune/")
    parser.add_argument("--part", choices=("tuning", "test"), default="test")
    parser.add_argument("--show", action="store_true", help="list the detections in finetune/")
    options = parser.parse_args()
    every = records_in(options.data / "pii" / "presidio_synth_half.jsonl")
    chosen = [record for record in every if part_of(record) == options.part]
    print(f"The {options.part} part: {len(chosen)} of {len(every)} records\n")
    print_accuracy(chosen, {"memguard": find_pii, "Presidio": presidio()})
    print()
    print_detections(sorted(options.data.glob("finetune/*")), options.show)
