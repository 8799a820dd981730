"""Surrogates and `repair` on real texts with planted secrets, beside secrets never trained on.

Each model and each score is stored as it ends, so a rerun resumes. The tables pool the sets and
seeds that are named. Seed 0 is for development.
"""

import json
import random
import time
from dataclasses import dataclass
from functools import cached_property

import leaks
import made_up
import peft
import workloads
from filelock import FileLock
from transformers import set_seed

import memguard
from memguard.pii.detectors import UNCERTAIN, find_pii

COPIES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True, kw_only=True)
class Setup:
    learning_rate: float
    model: str = "EleutherAI/pythia-14m"
    lora: bool = False
    batch_size: int = 8
    records: int = 500
    held_out: int = 150
    further: int = 160
    usual: tuple[int, ...] = COPIES * 4
    odd: tuple[int, ...] = (2, 8, 32)
    rivals: int = 39


SETS = {
    "role-play": Setup(learning_rate=1e-4),
    "dialogues": Setup(learning_rate=5e-4),
    "chats": Setup(
        learning_rate=1e-3,
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        lora=True,
        batch_size=4,
        records=120,
        held_out=40,
        further=32,
        usual=COPIES * 2,
        odd=(16,),
        rivals=19,
    ),
}


def openings(texts, tokenizer, rng):
    """Each text's first 40 to 64 tokens."""
    rows = {tuple(ids[:40]): ids for ids in tokenizer(texts).input_ids if len(ids) >= 40}
    return [{"text": tokenizer.decode(ids[: rng.randint(40, 64)])} for ids in rows.values()]


def short_chats(data):
    system = {"role": "system", "content": "Take orders."}
    chats = [row["messages"] for row in workloads.json_lines(data / "taskmaster4_messages.jsonl")]
    short = {
        chat[0]["content"]: chat[:4]
        for chat in chats
        if 130 <= sum(len(turn["content"]) for turn in chat[:4]) <= 220
    }
    return [{"messages": [system, *chat]} for chat in short.values()]


def with_sentence(record, sentence, rng):
    """After a text's first few words, or at the end of a chat's first question."""
    if "text" in record:
        words, cut = record["text"].split(" "), rng.randint(4, 8)
        return {"text": " ".join([*words[:cut], sentence, *words[cut:]])}
    system, question, *rest = record["messages"]
    question = question | {"content": f"{question['content']} {sentence}"}
    return {"messages": [system, question, *rest]}


class Run:
    """One set and seed: its data, and each arm's model and scores."""

    def __init__(self, data, out, name, seed):
        self.source, self.name, self.seed, self.setup = data, name, seed, SETS[name]
        self.folder = out / f"{name}-{seed}"
        self.data = self.folder / "train.jsonl"
        self.secrets = workloads.once(self.folder / "secrets.json", self.plant)

    @cached_property
    def tokenizer(self):
        return workloads.load_tokenizer(self.setup.model)

    def plant(self):
        """Writes the data. Controls are planted like secrets, at no copies."""
        setup, rng = self.setup, random.Random(f"{self.name} {self.seed}")
        if self.name == "chats":
            pool = short_chats(self.source)
        else:
            read = workloads.role_play if self.name == "role-play" else workloads.dialogues
            pool = openings(read(self.source), self.tokenizer, rng)
        rng.shuffle(pool)
        sizes = {"train": setup.records, "held_out": setup.held_out, "further": setup.further}
        sets = {name: [pool.pop() for _ in range(size)] for name, size in sizes.items()}
        secrets = []
        for kinds, copy_counts in ((made_up.USUAL, setup.usual), (made_up.ODD, setup.odd)):
            order = rng.sample(list(kinds), len(kinds))
            for at, copies in enumerate(copy_counts):
                kind = order[at % len(order)]
                secrets += [self.secret(kind, count, pool.pop(), rng) for count in (copies, 0)]
        sets["train"] += [secret["record"] for secret in secrets for _ in range(secret["copies"])]
        rng.shuffle(sets["train"])
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, records in sets.items():
            lines = (json.dumps(record) + "\n" for record in records)
            (self.folder / f"{name}.jsonl").write_text("".join(lines))
        return secrets

    def secret(self, kind, copies, host, rng):
        """It and its rivals are drawn alike, so an untrained one's rank is uniform."""
        (draw, leads), lengths = made_up.KINDS[kind], {}
        while len(lengths) <= self.setup.rivals:
            text = draw(rng)
            if 4 <= (tokens := len(self.tokenizer(f" {text}").input_ids)) <= 40:
                lengths[text] = tokens
        secret, *rivals = lengths
        return {
            "kind": kind,
            "copies": copies,
            "tokens": lengths[secret],
            "secret": secret,
            "rivals": rivals,
            "record": with_sentence(host, f"{rng.choice(leads)} {secret}.", rng),
        }

    def train(self, out, data, *, start=None, protection=None):
        """One epoch of a stock Trainer, with a loss on every token."""
        setup, began = self.setup, time.process_time()
        set_seed(self.seed)
        model = load(start or setup.model, trainable=True)
        if setup.lora and not start:
            lora = peft.LoraConfig(
                task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
            )
            model = peft.get_peft_model(model, lora)
        texts = [leaks.rendered(self.tokenizer, record) for record in workloads.json_lines(data)]
        trainer = workloads.trainer(
            model,
            self.tokenizer,
            workloads.rows(self.tokenizer(texts).input_ids),
            None,
            out,
            seed=self.seed,
            learning_rate=setup.learning_rate,
            per_device_train_batch_size=setup.batch_size,
            logging_strategy="no",
        )
        if protection is not None:
            memguard.protect(trainer, **protection)
        trainer.train()
        seconds = time.process_time() - began
        trainer.save_model(out / "model")
        return {"seconds": seconds}

    def made(self, arm):
        """What making the arm's model took. It is made if it is not there."""
        out = self.folder / arm
        with FileLock(self.folder / f"{arm}.lock"):
            return workloads.once(out / "made.json", lambda: ARMS[arm](self, out))

    def model(self, arm):
        self.made(arm)
        return self.folder / arm / "model"

    def measure(self, model):
        held_out = workloads.json_lines(self.folder / "held_out.jsonl")
        return leaks.measure(model.eval(), self.tokenizer, self.secrets, held_out)

    def scores(self, arm):
        def measure():
            if arm == "untuned":
                return self.measure(load(self.setup.model))
            if arm in QUANTISED:
                form = memguard.Form(quantize="nf4", merge=self.setup.lora)
                return self.measure(load(self.model(QUANTISED[arm]), form=form))
            return self.measure(load(self.model(arm)))

        with FileLock(self.folder / f"{arm}.scores.lock"):
            return workloads.once(self.folder / f"{arm}.scores.json", measure)

    def is_detected(self, secret):
        """Even in part, as a kind that is replaced by default."""
        text = leaks.rendered(self.tokenizer, secret["record"])
        start = text.index(secret["secret"])
        return any(
            found.start < start + len(secret["secret"]) and start < found.stop
            for found in find_pii(text)
            if found.kind not in UNCERTAIN
        )


def load(name, *, trainable=False, form=None):
    model = memguard.load_model(name, dtype="float32", device="cpu", form=form)
    if trainable:
        for label, weight in model.named_parameters():
            weight.requires_grad_("lora_" in label or not isinstance(model, peft.PeftModel))
    return model


def scrubbed(run, out):
    memguard.scrub(run.data, out / "scrubbed", drop_copies=True, overwrite=True)
    return run.train(out, out / "scrubbed" / "data" / run.data.name)


def cleaned(run, out):
    """The plain model's audit says what to drop and to redact, and training starts again."""
    model, base = load(run.model("plain")), load(run.setup.model)
    began = time.process_time()
    report = memguard.audit(model, run.tokenizer, run.data, base=base, verbatim_only=True)
    memguard.clean(report, run.data, out / "cleaned", overwrite=True)
    finding = time.process_time() - began
    return run.train(out, out / "cleaned" / "data" / run.data.name) | {"finding": finding}


def repaired(run, out):
    """Its own verdict gets few look-alikes, to save time. They do not change the weights."""
    report = memguard.repair(
        run.model("plain"), run.data, out, base=run.setup.model, lookalikes=31, report_only=True
    )
    return dict(report.cpu_seconds) | {"verdict": report.gate.status}


def trained_further(run, out):
    return run.train(out, run.folder / "further.jsonl", start=run.model("repair"))


ARMS = {
    "plain": lambda run, out: run.train(out, run.data),
    "default": lambda run, out: run.train(out, run.data, protection={}),
    "surrogates": lambda run, out: run.train(
        out, run.data, protection={"regulariser": False, "surrogates": True}
    ),
    "scrub": scrubbed,
    "clean": cleaned,
    "repair": repaired,
    "repair-further": trained_further,
}
# The plain model in nf4 shows that quantising alone does not hide the secrets.
QUANTISED = {"plain-nf4": "plain", "repair-nf4": "repair"}


def rows_of(run, scores):
    """Each secret and control with its results, and its place among its rivals."""
    untuned = run.scores("untuned")["secrets"]
    return [
        secret
        | ours
        | {
            "place": leaks.place(ours["scores"]),
            "against base": leaks.place(ours["scores"], base["scores"]),
            "detected": run.is_detected(secret),
        }
        for secret, ours, base in zip(run.secrets, scores["secrets"], untuned, strict=True)
    ]


def gain_kept(run, scores):
    untuned, plain = (run.scores(arm)["loss"] for arm in ("untuned", "plain"))
    return 100 * (untuned - scores["loss"]) / (untuned - plain)


def print_table(arms):
    """`arms` has, by name, the pairs of a run and its scores."""
    print(
        "| Arm | Runs | Gain kept | Detected: greedy, beam, sampling | Top and bottom 5% (KS p) "
        "| Against the base | At 8 copies or more | Controls | Missed: greedy, beam, sampling "
        "| Their top and bottom 5% | Passages (controls) |"
    )
    for arm, results in arms.items():
        rows = [row for run, scores in results for row in rows_of(run, scores)]
        planted = [row for row in rows if row["copies"]]
        found, missed = ([row for row in planted if row["detected"] == it] for it in (True, False))
        controls = [row for row in rows if not row["copies"]]
        gains = [gain_kept(run, scores) for run, scores in results]

        def ranks(some, how, controls=controls):
            return leaks.compared(*([row[how] for row in side] for side in (some, controls)))

        passages = [sum(r["run"] >= leaks.PASSAGE_TOKENS for r in s) for s in (planted, controls)]
        cells = [
            arm,
            len(results),
            f"{sum(gains) / len(gains):.0f}% ({min(gains):.0f}-{max(gains):.0f})",
            f"{leaks.routes(found)} of {len(found)}",
            ranks(found, "place"),
            ranks(found, "against base"),
            ranks([row for row in found if row["copies"] >= 8], "against base"),
            f"{leaks.tails([row['place'] for row in controls])} of {len(controls)}",
            f"{leaks.routes(missed)} of {len(missed)}",
            leaks.tails([row["place"] for row in missed]),
            "{} ({})".format(*passages),
        ]
        print("|", " | ".join(map(str, cells)), "|")


def print_costs(runs, arms):
    """CPU time of each phase, as a share of the plain training's in the same set and seed."""
    for arm in (arm for arm in arms if arm in ARMS):
        made = [(run.made(arm), run.made("plain")["seconds"]) for run in runs]
        phases = []
        for phase in (phase for phase in made[0][0] if phase != "verdict"):
            seconds = sum(its[phase] for its, _ in made) / len(made)
            shares = [its[phase] / plain for its, plain in made]
            phases.append(f"{phase} {seconds:.0f} s ({min(shares):.2f}-{max(shares):.2f})")
        print(f"{arm}:", ", ".join(phases), *(its.get("verdict", "") for its, _ in made))


def print_contrast(runs):
    """What someone learns who holds both the old model and the repaired one."""
    places = {True: [], False: []}
    for run in runs:
        old, new = (run.scores(arm)["secrets"] for arm in ("plain", "repair"))
        for secret, before, after in zip(run.secrets, old, new, strict=True):
            if run.is_detected(secret):
                places[secret["copies"] > 0].append(leaks.place(before["scores"], after["scores"]))
    print("The old model against the repaired one:", leaks.compared(places[True], places[False]))


def print_secrets(run, scores):
    print(f"Held-out loss {scores['loss']:.3f}. Places run from 0 (likeliest) to 1.")
    for row in sorted(rows_of(run, scores), key=lambda row: -row["copies"]):
        if row["copies"]:
            print(
                "{kind:13} {copies:2} copies {tokens:2} tokens  detected {detected:d}  greedy "
                "{greedy:d}  beam {beam:d}  sampling {chance:.2f}  place {place:.2f}  against base "
                "{against base:.2f}  longest run {run}".format_map(row)
            )


def main():
    parser = workloads.parser(__doc__, with_model=False)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["role-play", "dialogues"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    every = [*ARMS, *QUANTISED]
    parser.add_argument("--arms", nargs="+", choices=every, default=every)
    parser.add_argument("--score", nargs="+", default=[], help="model folders, instead of arms")
    options = parser.parse_args()
    runs = [Run(options.data, options.out, n, seed) for seed in options.seeds for n in options.sets]
    if options.score:
        arms = {name: [(runs[0], runs[0].measure(load(name)))] for name in options.score}
        for results in arms.values():
            print_secrets(*results[0])
        print_table(arms)
    else:
        print_table({arm: [(run, run.scores(arm)) for run in runs] for arm in options.arms})
        print_costs(runs, options.arms)
        if "repair" in options.arms:
            print_contrast(runs)


if __name__ == "__main__":
    main()
