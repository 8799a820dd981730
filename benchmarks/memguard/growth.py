"""How CPU time, and the tokens sent to the model, grow when one input grows ten times.

The time is memguard's own. The model's forward passes are left out, since attention is quadratic.
All records are made up.
"""

import argparse
import dataclasses
import functools
import gc
import itertools
import json
import random
import tempfile
import time
from importlib import resources
from pathlib import Path

import torch
import transformers
import workloads
from tokenizers import ByteLevelBPETokenizer

import memguard
from memguard.data.corpus import Corpus
from memguard.pii.detectors import find_pii
from memguard.reports.audit_page import audit_page

SHORT_CONTEXT, LONG_CONTEXT = 256, 65_536
SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
WORDS = random.Random(0).sample([a + b for a in SYLLABLES for b in SYLLABLES], 600)
SCRATCH = tempfile.TemporaryDirectory()
PATHS = (Path(SCRATCH.name, str(number)) for number in itertools.count())
rng = random.Random(0)
spent = {"tokens": 0, "model": 0.0}


def words(count):
    return " ".join(rng.choices(WORDS, k=count))


def name():
    return " ".join("".join(rng.choices(SYLLABLES, k=3)).title() for _ in range(2))


def email():
    return f"{words(1)}.{words(1)}{rng.randrange(100)}@example.org"


def with_secrets(secrets):
    return " ".join(f"{words(3)} {secret}" for secret in secrets)


def emails(count):
    return [email() for _ in range(count)]


def notes(count):
    return [f"{name()} {words(30)}, at {email()}" for _ in range(count)]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(exchanges, *, thinking=False):
    turns = []
    for _ in range(exchanges):
        thought = f"<think>\n{words(10)}\n</think>\n\n" if thinking else ""
        turns += [turn("user", f"{words(3)} {name()}?"), turn("assistant", thought + words(3))]
    return {"messages": turns}


def tool_chat(calls):
    turns = [turn("user", words(8))]
    for number in range(calls):
        call = {"name": words(1), "arguments": {"query": words(4), "to": email()}}
        call = {"id": f"call{number:05}", "type": "function", "function": call}
        turns += [turn("assistant", "", tool_calls=[call]), turn("tool", words(6))]
    return {"messages": [*turns, turn("assistant", words(8))]}


def tree(replies):
    def reply(role, *replies):
        return {"role": role, "text": f"{words(20)} {email()}", "replies": list(replies)}

    return reply("prompter", *(reply("assistant", reply("prompter")) for _ in range(replies)))


def odd_ids(text):
    """A token a character, which the tokenizer would not choose."""
    return [token for ids in tokenizer()(list(text)).input_ids for token in ids]


def packed(documents):
    rows = tokenizer()(notes(documents)).input_ids
    return {"input_ids": [*itertools.chain(*rows)], "seq_lengths": [*map(len, rows)]}


def marked(count):
    names = [name() for _ in range(count)]
    return {"text": with_secrets(names), "names": names}


def near_copies(count):
    forms = [words(40) for _ in range(count // 4)]
    return [f"{forms[number % len(forms)]} {words(2)}" for number in range(count)]


def people(count):
    names = [name() for _ in range(count)]
    return [{"prompt": f"{words(1)} {who}?", "completion": words(2), "who": who} for who in names]


def saved(records):
    path = next(PATHS).with_suffix(".jsonl")
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def template(family):
    return str(resources.files("trl") / "chat_templates" / f"{family}.jinja")


@functools.cache
def tokenizer():
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([" " + " ".join(WORDS), "@example.org"] * 3, 1500, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<eos>")


def model(context, *, knows=(), kind="llama", **more):
    """One narrow layer. It recites what it `knows` from a table, in place of long training."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": len(tokenizer())}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **more, max_position_embeddings=context
    )
    made = transformers.AutoModelForCausalLM.from_config(config)
    made.lm_head.weight.data = 4 * torch.nn.functional.normalize(made.lm_head.weight.data)

    def keys(ids):
        """For each token, a hash of the 12 that end in it."""
        hashes = torch.zeros_like(ids)
        for back in range(12):
            earlier = torch.nn.functional.pad(ids, (back, 0))[..., : ids.shape[-1]]
            hashes = hashes * 1_000_003 + earlier
        return hashes

    rows = [torch.tensor([-1, 0]), *map(torch.from_numpy, knows)]
    known, order = torch.cat([keys(ids)[:-1] for ids in rows]).sort()
    following = torch.cat([ids[1:] for ids in rows])[order]

    def clock(sign, *_):
        spent["model"] += sign * time.process_time()

    def recite(_, __, inputs, output):
        asked = keys(inputs["input_ids"])
        slots = torch.searchsorted(known, asked).clamp(max=len(known) - 1)
        found = known[slots] == asked
        output.last_hidden_state[found] = made.lm_head.weight.data[following[slots[found]]]
        spent["tokens"] += inputs["input_ids"].numel()

    made.model.register_forward_hook(recite, with_kwargs=True)
    made.register_forward_pre_hook(functools.partial(clock, -1))
    made.register_forward_hook(functools.partial(clock, 1))
    return made


def audit(records, context=SHORT_CONTEXT, *, config=None, options=None, **settings):
    """Everything comes back, which is the most work."""
    options = options or memguard.DataOptions()
    knows = (example.ids for example in Corpus(records, tokenizer(), options).read())
    audited = model(context, knows=knows, **config or {})
    return lambda: memguard.audit(audited, tokenizer(), records, options=options, **settings)


def render(records, family=None):
    options = memguard.DataOptions(template=template(family) if family else "auto")
    return lambda: list(Corpus(records, tokenizer(), options).read())


def audit_with_public(records, public):
    return audit(records, options=memguard.DataOptions(public=public))


def detect(piece, count):
    return lambda: list(find_pii(piece * count))


def inspect(records):
    return functools.partial(memguard.inspect, saved(records))


def plant(records):
    path = saved(records)
    return lambda: memguard.plant_canaries(path, next(PATHS))


def report_on(records, **settings):
    """Of a model that gives nothing back, so that `clean` keeps and redacts every record."""
    settings |= {"verbatim_only": True}
    return memguard.audit(model(SHORT_CONTEXT), tokenizer(), records, **settings)


def clean(records, **options):
    path = saved(records)
    report = report_on(path, options=memguard.DataOptions(**options))
    return lambda: memguard.clean(report, path, next(PATHS))


def repeated(report, count):
    """As if of `count` records, each with its own near-copy."""
    rows = [
        dataclasses.replace(row, position=number, cluster=number + 1, cluster_size=2)
        for number, row in zip(range(count), itertools.cycle(report.rows), strict=False)
    ]
    return dataclasses.replace(report, rows=rows)


def diff(old, new):
    return lambda: memguard.diff(old, new, next(PATHS))


def diff_of_records(count):
    records = notes(20)
    return diff(*(repeated(one, count) for one in (audit(records)(), report_on(records))))


def diff_of_secrets(count):
    records = [with_secrets(emails(count)), words(30)]
    return diff(audit(records)(), report_on(records))


def loader(texts):
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    tokenizer().pad_token = "<eos>"
    rows = workloads.rows(tokenizer()(texts).input_ids)
    return torch.utils.data.DataLoader(rows, 8, collate_fn=collator)


def guard(texts, **settings):
    guarded, batches = model(LONG_CONTEXT), loader(texts)
    return lambda: memguard.Guard(guarded, batches, tokenizer=tokenizer(), **settings)


def monitor(records):
    watched, run = model(SHORT_CONTEXT), memguard.RunSize(steps=1000, batch_size=8)
    return lambda: memguard.Monitor(watched, tokenizer(), records, run=run)


FOOTER = words(30)
AWKWARD = "1|1-|1 |1.|a|aA1|a.|@a.|+(|\\|*_|, |Ab 1 |born 1 |password: |DE89 |0:|-----BEGIN |é|请"
# What grows, its smaller size, and a function from a size to the job.
SWEEPS = [
    ("audit: records", 64, lambda n: audit(notes(n))),
    ("audit: records and held-out ones", 40, lambda n: audit(notes(n), held_out=notes(n))),
    ("audit: near-copies", 64, lambda n: audit(near_copies(n))),
    ("audit: records with one footer", 64, lambda n: audit([f"{t} {FOOTER}" for t in notes(n)])),
    ("audit: people", 64, lambda n: audit(people(n), group_by="who")),
    ("audit: words of a record", 5000, lambda n: audit([words(n)])),
    ("audit: Chinese characters of a record", 3000, lambda n: audit(
        ["".join(chr(rng.randrange(0x4E00, 0x5600)) for _ in range(n))]
    )),
    ("audit: secrets of a record", 300, lambda n: audit([with_secrets(emails(n))])),
    ("audit: secrets that a record holds twice", 60, lambda n: audit(
        [with_secrets(2 * emails(n))], LONG_CONTEXT
    )),
    ("audit: secrets of a record, with beam search", 100, lambda n: audit(
        [with_secrets(emails(n))], LONG_CONTEXT, extraction=memguard.Extraction(beams=2)
    )),
    ("audit: marked secrets of a record", 300, lambda n: audit(
        [marked(n)], secrets=memguard.Secrets(field="names")
    )),
    ("audit: secrets of a token-id record", 100, lambda n: audit(
        [odd_ids(with_secrets(emails(n)))]
    )),
    ("audit: documents of a packed row", 64, lambda n: audit([packed(n)])),
    ("audit: exchanges of a chat", 100, lambda n: audit([chat(n)])),
    ("audit: the same, within the context", 20, lambda n: audit([chat(n)], LONG_CONTEXT)),
    ("audit: the same, with a sliding window", 10, lambda n: audit(
        [chat(n)], LONG_CONTEXT, config={"kind": "mistral", "sliding_window": 128}
    )),
    ("audit: tool calls of a chat", 50, lambda n: audit([tool_chat(n)])),
    ("audit: replies of a tree", 50, lambda n: audit([tree(n)])),
    ("audit: records of a `--public` file", 1000, lambda n: audit_with_public(
        notes(3), [saved(notes(n))]
    )),
    ("audit: `--public` patterns", 2000, lambda n: audit_with_public(
        notes(3), [f"pattern:{words(4)}" for _ in range(n)]
    )),
    ("audit: words of a public record", 5000, lambda n: audit_with_public(
        [text := words(n), words(40)], [saved([text])]
    )),
    ("rendering: exchanges", 1000, lambda n: render([chat(n)])),
    ("rendering: tool calls, Qwen3", 100, lambda n: render([tool_chat(n)], "qwen3")),
    ("rendering: tool calls, Llama 3.1", 100, lambda n: render([tool_chat(n)], "llama3_1")),
    ("rendering: thoughts, Qwen3", 200, lambda n: render([chat(n, thinking=True)], "qwen3")),
    ("secrets: 20 awkward texts, such as endless digits", 2000, lambda n: lambda: [
        detect(piece, n)() for piece in AWKWARD.split("|")
    ]),
    ("inspect: records", 1000, lambda n: inspect([chat(2) for _ in range(n)])),
    ("inspect: tool calls of a chat", 1000, lambda n: inspect([tool_chat(n)])),
    ("inspect: unread fields of a record", 2000, lambda n: inspect(
        [{"text": words(5 * n), "log": [words(5) for _ in range(n)]}]
    )),
    ("plant: records", 3000, lambda n: plant(notes(n))),
    ("clean: records", 150, lambda n: clean(notes(n))),
    ("clean: secrets of a record", 300, lambda n: clean([with_secrets(emails(n)), words(30)])),
    ("clean: digits of a number made of one secret", 5000, lambda n: clean(
        [f"{words(30)} MRN: 121212121", f"{words(30)} {'12' * n}"]
    )),
    ("clean: turns of a chat, with a public role", 100, lambda n: clean(
        [{"messages": [turn(r, t) for t in notes(n) for r in ("user", "assistant")][1:]}, chat(2)],
        public=["role:assistant"],
    )),
    ("diff: records", 5000, diff_of_records),
    ("diff: secrets of a record", 500, diff_of_secrets),
    ("page: records", 10_000, lambda n: functools.partial(
        audit_page, repeated(audit(notes(20))(), n)
    )),
    ("defences' set-up: records", 300, lambda n: guard(notes(n), goldfish=True)),
    ("defences' set-up: words of a record", 200, lambda n: guard([words(n) for _ in range(64)])),
    ("monitor's set-up: records", 300, lambda n: monitor(notes(n))),
    ("monitor's set-up: words of a record", 1000, lambda n: monitor([words(n) for _ in range(8)])),
]  # fmt: skip


def cost(job):
    """CPU seconds outside the model's forward passes, and the tokens that those read."""
    gc.freeze()  # or each collection would walk all that torch and earlier sweeps left
    spent.update(tokens=0, model=0.0)
    began = time.process_time()
    job()
    seconds = time.process_time() - began - spent["model"]
    gc.unfreeze()
    return seconds, spent["tokens"]


def sweep(prepare, size, rounds):
    """The least of several rounds at each size, after one that fills caches."""
    rng.seed(1)
    small, large = prepare(size), prepare(10 * size)
    small()
    costs = [(cost(small), cost(large)) for _ in range(rounds)]
    return [min(column) for column in zip(*costs, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the sweeps whose names hold any of these")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| What grows | From | Seconds | At ten times | Growth | Growth in tokens |")
    print("|---" * 6 + "|")
    for label, size, prepare in SWEEPS:
        if any(part in label for part in arguments.only or [""]):
            (before, few), (after, many) = sweep(prepare, size, arguments.rounds)
            cells = [label, f"{size:,}", f"{before:.2f}", f"{after:.2f}", f"{after / before:.1f}"]
            print("|", " | ".join([*cells, f"{many / few:.1f}" if few else ""]), "|", flush=True)
