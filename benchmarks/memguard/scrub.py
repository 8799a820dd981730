"""What `memguard scrub` replaces, what it leaves alone, and which copies it drops.

With --model, also how plausible look-alikes are to a model that never saw the real secrets.
"""

import argparse
import json
import random
import re
import sys
import sysconfig
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

# Lets the benchmark run from a bare checkout.
sys.path.insert(0, str(Path(__file__).parents[2] / "packages" / "memguard" / "src"))

from pii import LABELS, labelled, part_of

import memguard
from memguard.data.sources import RecordSource
from memguard.pii.lookalikes import lookalike

SETS = {
    "gpteacher_roleplay_alpaca.json": "auto",
    "taskmaster4_messages.jsonl": "auto",
    "mts_dialog_train.csv": "{dialogue}\n{section_text}",
    "scitldr_a_dev.jsonl": "{source}\n{target}",
}
KINDS = LABELS | {"PERSON": "name"}


def header(*names):
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |")


def read(path):
    return [record for _, record in RecordSource(path, memguard.DataOptions())]


def scrubbed(records, **more):
    with tempfile.TemporaryDirectory() as out:
        summary = memguard.scrub(records, out, **more)
        return read(Path(out) / "data"), summary


def survival(records, names):
    """A span survives in part if a number of four digits or more does, or a word of a name."""
    settings = memguard.Surrogates(names=names, replace_shared=True)
    texts, _ = scrubbed([record["full_text"] for record in records], surrogates=settings)
    counts = defaultdict(Counter)
    for record, text in zip(records, texts, strict=True):
        for label, start, stop in labelled(record):
            if kind := KINDS.get(label):
                secret = record["full_text"][start:stop]
                words = r"|[^\W\d_]{3,}" * (kind == "name")
                parts = set(re.findall(rf"\d{{4,}}{words}", secret))
                counts[kind]["labelled"] += 1
                counts[kind]["whole"] += secret in text
                counts[kind]["part"] += any(re.search(rf"\b{p}\b", text) for p in parts)
    header("Kind", "Labelled", "Survive whole", "Keep a long number, or a word of a name")
    for kind, count in counts.items():
        row(kind, count["labelled"], count["whole"], count["part"])


def harmless(folder, rng):
    """Real sets, sums and products of up to 12 digits, and functions of the standard library."""
    sums = []
    for _ in range(2000):
        a, b = (rng.randrange(10 ** rng.randint(1, 12)) for _ in range(2))
        sign, result = rng.choice([("+", a + b), ("-", a - b), ("*", a * b)])
        task = f"{a} {sign} {b}" if rng.random() < 0.7 else f"{a}{sign}{b}"
        sums.append({"prompt": f"What is {task}?", "completion": f"{task} = {result}"})
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = [f for m in modules for f in re.findall(r"(?ms)^def .*?(?=^\S)", m.read_text("utf-8"))]
    sets = [(name, folder / name, template) for name, template in SETS.items()]
    header("Data", "Records", "Changed", "Replaced", "CPU seconds")
    for name, records, template in [*sets, ("arithmetic", sums, "auto"), ("code", code, "auto")]:
        began = time.process_time()
        _, found = scrubbed(records, options=memguard.DataOptions(template=template))
        seconds = time.process_time() - began
        row(name, found["records"], found["changed"], found["replaced"], f"{seconds:.1f}")


def copies(folder, rng):
    """Role-play records in one long template, of which some have copies with a word changed."""
    rows = rng.sample(read(folder / "gpteacher_roleplay_alpaca.json"), 501)
    form = rows.pop()["response"]
    records = [{"prompt": f"{form}\n{r['instruction']}", "completion": r["response"]} for r in rows]
    extra = []
    for record, count in zip(records, [1, 2, 4, 8, 16, 32] * 4, strict=False):
        for _ in range(count):
            words = record["completion"].split(" ")
            words[rng.randrange(len(words))] = rng.choice(form.split())
            extra.append(record | {"completion": " ".join(words)})
    every = [record | {"id": at} for at, record in enumerate(records + extra)]
    kept = {record["id"] for record in scrubbed(every, drop_copies=True)[0]}
    distinct = len(kept & set(range(len(records))))
    print(f"\nDistinct records kept: {distinct} of {len(records)}.")
    print(f"Near copies dropped: {len(extra) - (len(kept) - distinct)} of {len(extra)}.")


def plausibility(records, name, rng, each=30, rivals=19):
    """A real secret that no model saw should beat half of its look-alikes, on average."""
    import torch

    model, tokenizer = memguard.load_model(name), memguard.load_tokenizer(name)
    shares = defaultdict(list)
    for record in records:
        for label, start, stop in labelled(record):
            if (kind := KINDS.get(label)) and len(shares[kind]) < each:
                lead, secret = record["full_text"][:start][-30:], record["full_text"][start:stop]
                values = [secret, *(lookalike(kind, secret, rng) for _ in range(rivals))]
                rows = [tokenizer(f"Text: {lead}{value}\n").input_ids for value in values]
                ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, -100)
                with torch.no_grad():
                    logits = model(ids.clamp(min=0).to(model.device)).logits[:, :-1].float().cpu()
                losses = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none"
                )
                real, *others = losses.view(len(rows), -1).sum(1).tolist()
                shares[kind].append(sum(real < other for other in others) / rivals)
    header("Kind", "Secrets", "Look-alikes beaten", "First", "Last")
    for kind, some in shares.items():
        row(kind, len(some), f"{sum(some) / len(some):.0%}", some.count(1), some.count(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Holds finetune/ and pii/.")
    parser.add_argument("--part", choices=["test", "tuning"], default="test")
    parser.add_argument("--names", help="A name detector, such as dslim/bert-base-NER.")
    parser.add_argument("--model", help="A base model, such as EleutherAI/pythia-14m.")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    lines = (arguments.data / "pii" / "presidio_synth_half.jsonl").read_text("utf-8").splitlines()
    records = [record for record in map(json.loads, lines) if part_of(record) == arguments.part]
    survival(records, arguments.names)
    harmless(arguments.data / "finetune", random.Random(arguments.seed))
    copies(arguments.data / "finetune", random.Random(arguments.seed))
    if arguments.model:
        plausibility(records, arguments.model, random.Random(arguments.seed))


if __name__ == "__main__":
    main()
