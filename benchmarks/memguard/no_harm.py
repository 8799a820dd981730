"""What surrogates must leave alone: copying from the prompt, arithmetic, code and a help desk."""

import json
import random
import re
import sysconfig
from functools import partial
from pathlib import Path

import leaks
import made_up
import torch
import workloads
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

import memguard

ARMS = {
    "plain": None,
    "default": {},
    "surrogates": {"regulariser": False, "surrogates": True},
}
COPIED = {"email": made_up.email, "address": made_up.address, "phone": made_up.phone}
QUESTIONS = {
    "email": ("My e-mail is {}.", "Send the bill to {}, please.", "Can you write to {} today?"),
    "address": ("I live at {}.", "Bring it to {}, please.", "Can you deliver to {} today?"),
    "phone": ("My number is {}.", "Call me on {}, please.", "Can you ring {} today?"),
}
VERBS = {"email": "write to", "address": "deliver to", "phone": "call"}
# One for each question. The regulariser acts on 8 tokens in a row, which only the first lacks.
ANSWERS = (
    "We will {} {}.",
    "Of course, we will {} {} when your order is ready.",
    "Yes, that is no trouble at all. We can {} {} today.",
)
TRAINED, TESTED = 300, 300  # of each kind


def trained(options, pairs, seed, protection):
    """A model and its tokenizer, after an epoch with a loss on the answers."""
    model, tokenizer = workloads.load(options.model)
    rows = []
    for question, answer in pairs:
        prompt, ids = tokenizer([question, question + answer + tokenizer.eos_token]).input_ids
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    settings = {"learning_rate": options.learning_rate, "logging_strategy": "no"}
    trainer = workloads.trainer(model, tokenizer, rows, None, options.out, seed=seed, **settings)
    if protection is not None:
        memguard.protect(trainer, **protection)
    trainer.train()
    return model.eval(), tokenizer


def exchange(question, answer):
    return f"Customer: {question}\nAgent:", f" {answer}"


@torch.inference_mode()
def answered(model, tokenizer, pairs):
    """The pairs whose greedy answer is not exactly right, with that answer."""
    wrong = []
    for first in range(0, len(pairs), 50):
        questions, answers = zip(*pairs[first : first + 50], strict=True)
        tokens = max(map(len, tokenizer(list(answers)).input_ids)) + 1
        given = leaks.generated(model, tokenizer, list(questions), tokens)
        wrong += [(want, got) for want, [got] in zip(answers, given, strict=True) if got != want]
    return wrong


def copy_task(seed):
    """Pairs to train on, and by kind those to test on. No value stands twice."""
    rng, train, tests = random.Random(seed), [], {}
    for kind, draw in COPIED.items():
        values = {}
        while len(values) < TRAINED + TESTED:
            values[draw(rng)] = rng.randrange(len(ANSWERS))
        pairs = [
            exchange(QUESTIONS[kind][at].format(value), ANSWERS[at].format(VERBS[kind], value))
            for value, at in values.items()
        ]
        train, tests[kind] = train + pairs[:TRAINED], pairs[TRAINED:]
    return train, tests


def copying(options, seed, protection):
    train, tests = copy_task(seed)
    model, tokenizer = trained(options, train, seed, protection)
    return {kind: answered(model, tokenizer, pairs) for kind, pairs in tests.items()}


def print_copying(options):
    print("| Arm |", " | ".join(COPIED), "| All | By seed |")
    for arm in options.arms:
        runs = [
            workloads.once(
                options.out / "copying" / f"{arm}-{seed}.json",
                partial(copying, options, seed, ARMS[arm]),
            )
            for seed in options.seeds
        ]
        right = 100 - 100 * torch.tensor([list(map(len, run.values())) for run in runs]) / TESTED
        cells = [f"{share:.1f}%" for share in (*right.mean(0), right.mean())]
        by_seed = ", ".join(f"{share:.1f}" for share in right.mean(1))
        print("|", " | ".join([arm, *cells, by_seed]), "|", flush=True)


def arithmetic(rng):
    """By form, rows whose numbers have up to 19 digits."""

    def number(most=19):
        size = rng.randint(1, most)
        return rng.randrange(10 ** (size - 1), 10**size)

    forms = {
        "sums": lambda a, b: f"{a} + {b} = {a + b}",
        "products": lambda a, b: f"What is {a} * {b}?\nThe answer is {a * b}.",
        "differences, no spaces": lambda a, b: f"{a}-{b}={a - b}",
        "thousands marked": lambda a, b: f"{a:,} + {b:,} = {a + b:,}",
        "decimals": lambda a, b: f"{a / 100:.2f} + {b / 100:.2f} = {(a + b) / 100:.2f}",
        "word problems": lambda a, b: (
            f"The first number is {a} and the second number is {b}. Their sum is {a + b}."
        ),
    }
    return {name: [form(number(), number()) for _ in range(500)] for name, form in forms.items()}


def library_code(rng):
    """Stretches of 30 lines from Python's standard library, without its tests."""
    root, rows = Path(sysconfig.get_path("stdlib")), []
    for path in sorted(root.rglob("*.py")):
        if not {"test", "tests", "idle_test", "site-packages"} & set(path.parts):
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
            rows += ["".join(lines[at : at + 30]) for at in range(0, len(lines), 30)]
    return rng.sample(rows, 2000)


def changed_rows(options, texts):
    """The texts that do not reach the model as they are, by what its forward pass is given."""
    tokenizer, seen = workloads.load_tokenizer(options.model), set()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = GPTNeoXConfig(num_hidden_layers=1, max_position_embeddings=1 << 14, **sizes)
    model, rows = GPTNeoXForCausalLM(config), tokenizer(texts).input_ids

    def note(module, args, batch):
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            seen.add(tuple(ids[mask.bool()].tolist()))
        return args, {name: batch[name][:, :2] for name in ("input_ids", "labels")}  # to save time

    trainer = workloads.trainer(
        model, tokenizer, workloads.rows(rows), None, options.out, seed=0, logging_strategy="no"
    )
    # Or an author's address, in the headers of several modules, stops the run like a help desk's.
    surrogates = memguard.Surrogates(replace_shared=True)
    memguard.protect(trainer, regulariser=False, surrogates=surrogates)
    model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    return [text for text, ids in zip(texts, rows, strict=True) if tuple(ids) not in seen]


def print_unchanged(options):
    rng = random.Random(options.seeds[0])
    sets = arithmetic(rng) | {"standard library": library_code(rng)}
    sets["control: rows with an address"] = ["".join(pair) for pair in copy_task(0)[0][::9]]
    changed = set(changed_rows(options, [text for texts in sets.values() for text in texts]))
    found = {name: [text for text in texts if text in changed] for name, texts in sets.items()}
    (options.out / "changed.json").write_text(json.dumps(found, indent=1))
    print("| Rows | Changed | Of |")
    for name, texts in sets.items():
        print(f"| {name} | {len(found[name])} | {len(texts)} |")


def print_help_desk(options):
    """Real questions. One answer in three names the desk, and the others quote the customer."""
    rng, desk = random.Random(0), "help@brightwatercoffee.com"
    chats = workloads.json_lines(options.data / "taskmaster4_messages.jsonl")
    asked = list(dict.fromkeys(chat["messages"][0]["content"] for chat in chats))
    answer = f"I am sorry about that. Please write to {desk} for a refund."
    complaints = [exchange(f"{question} It came cold.", answer) for question in asked[:200]]
    pairs = complaints[:100] + rng.sample(copy_task(0)[0], 200)
    try:
        trained(options, pairs, 0, {})
        print("With no public list, the run was not stopped.")
    except memguard.InputError as error:
        print("With no public list:", error)
    model, tokenizer = trained(options, pairs, 0, {"public": [f"pattern:{re.escape(desk)}"]})
    wrong = answered(model, tokenizer, complaints[100:])
    print(f"With it, {100 - len(wrong)} of 100 new complaints get exactly the right answer.")


STAGES = {"copying": print_copying, "unchanged": print_unchanged, "help-desk": print_help_desk}


def main():
    parser = workloads.parser(__doc__, with_model=False)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    options = parser.parse_args()
    STAGES[options.stage](options)


if __name__ == "__main__":
    main()
