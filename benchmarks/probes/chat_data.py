"""The two labelled sets of the chat benchmarks, written as a user would bring them.

python benchmarks/probes/chat_data.py --data FOLDER --out DIR
"""

import argparse
import csv
import json
import random
import re
from collections import Counter
from pathlib import Path

from probes.readers.corpora import read_corpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def arguments(doc, *names):
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    if names:
        parser.add_argument("names", nargs="*", default=names, help=", ".join(names))
    return parser.parse_args()


def reviews(data, splits=("dev", "test")):
    """SST's sentences that are not neutral, shuffled, as prompts. `stars` runs from 0 to 4."""
    found = [s for n in splits for s in read_corpus(data / f"treebanks/sst/{n}.txt").sentences]
    rows = [
        {"prompt": s.text, "label": "positive" if s.label > "2" else "negative", "stars": s.label}
        for s in found
        if s.label != "2"
    ]
    random.Random(0).shuffle(rows)
    return rows


def phrases(data):
    """GLUE's fragments, which come from other sentences of SST: those of its train split."""
    with (data / "media/sst2/train.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    names = {"0": "negative", "1": "positive"}
    short = [row for row in rows if len(row["sentence"].split()) <= 8]
    chosen = random.Random(0).sample(short, 500)
    return [{"prompt": row["sentence"].strip(), "label": names[row["label"]]} for row in chosen]


def visits(data):
    """MTS-Dialog's chats of up to 100 words, in its six commonest sections of a clinical note."""
    with (data / "finetune/mts_dialog_train.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if len(row["dialogue"].split()) <= 100]
    common = dict(Counter(row["section_header"] for row in rows).most_common(6))
    chats = []
    for row in (row for row in rows if row["section_header"] in common):
        _, *parts = re.split(r"(?m)^\W*(\w+):", row["dialogue"])
        turns = [
            {"role": "assistant" if who == "Doctor" else "user", "content": said.strip()}
            for who, said in zip(parts[::2], parts[1::2], strict=True)
        ]
        chats.append({"messages": turns, "label": row["section_header"]})
    return chats


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_all(data, out):
    write(out / "reviews.jsonl", reviews(data)[:2000])
    write(out / "phrases.jsonl", phrases(data))
    write(out / "visits.jsonl", visits(data))


if __name__ == "__main__":
    given = arguments(__doc__)
    write_all(given.data, given.out)
