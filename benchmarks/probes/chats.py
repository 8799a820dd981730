"""Each kind of probe beside the baselines on two labelled sets, and steering beside its control.

python benchmarks/probes/chats.py --data FOLDER --out DIR [NAME ...]
"""

import json

from chat_data import MODEL, arguments, write_all

import probes
from probes._common.cli import keep_freed_memory
from probes.readers.corpora import read_corpus
from probes.readers.splitting import split_corpus
from probes.reports import tables

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KINDS = {
    "linear": {},
    "mean-difference": {},
    "mlp": {"layers": range(0, 31, 5), "seeds": 1},
    "attention": {"layers": [15]},
}


def show(name, result):
    print(f"\n# {name}", *tables.printed(result), *result.notes, sep="\n")
    if error := result.details.get("test", {}).get("calibration error"):
        print(f"calibration error {error:.3f}", flush=True)


def each_probe(name, out, **more):
    for kind, options in KINDS.items():
        place = {"out": out / f"{name}-{kind}", "cache": out / "cache", "overwrite": True}
        data = out / f"{name}.jsonl"
        options = {"data": data, "probe": kind, **options, **more, **place}
        show(f"{name}, {kind}", probes.classify(MODEL, **options))


def stars(out):
    """On the splits of `reviews`, whose features are cached."""
    rows = [json.loads(line) for line in (out / "reviews.jsonl").read_text().splitlines()]
    corpus = read_corpus(rows)
    parts, _ = split_corpus(corpus, [row["label"] for row in rows], 0)
    splits = [[rows[sentence.line - 1] for sentence in part.sentences] for part in parts]
    place = {"out": out / "stars", "cache": out / "cache", "overwrite": True}
    show("stars", probes.classify(MODEL, *splits, label="stars", probe="ridge", **place))


def steering(out):
    place = {"out": out / "steering", "overwrite": True}
    show("steering", probes.steer(out / "reviews-linear", judge=JUDGE, **place))


def main():
    given = arguments(__doc__, "reviews", "stars", "visits", "steering")
    keep_freed_memory()
    write_all(given.data, out := given.out)
    jobs = {
        "reviews": lambda: each_probe("reviews", out, test=out / "phrases.jsonl"),
        "stars": lambda: stars(out),
        "visits": lambda: each_probe("visits", out),
        "steering": lambda: steering(out),
    }
    for name in given.names:
        jobs[name]()


if __name__ == "__main__":
    main()
