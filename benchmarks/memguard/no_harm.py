"""What surrogates must leave alone: copying from the prompt, arithmetic, code and a help desk."""

import random
from functools import partial

import leaks
import made_up
import torch
import workloads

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


STAGES = {"copying": print_copying}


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
