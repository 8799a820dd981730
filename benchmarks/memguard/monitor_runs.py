"""The monitor's defaults on a run that generalises and on one that memorises, and their cost."""

import random
import time
from dataclasses import asdict
from functools import partial

import workloads

import memguard

OTHER_SAMPLES = 3


class Timed(memguard.MemGuardCallback):
    """Adds up all the time that the monitor takes from the run."""

    seconds = 0.0

    def _timed(self, event, *args, **kwargs):
        began = time.perf_counter()
        getattr(super(), event)(*args, **kwargs)
        self.seconds += time.perf_counter() - began

    def on_train_begin(self, *args, **kwargs):
        self._timed("on_train_begin", *args, **kwargs)

    def on_step_end(self, *args, **kwargs):
        self._timed("on_step_end", *args, **kwargs)

    def on_train_end(self, *args, **kwargs):
        self._timed("on_train_end", *args, **kwargs)


def service_chats(options, tokenizer):
    """One epoch on 1,800 chats, every token supervised as SFTTrainer does by default."""
    texts = workloads.chats(options.data)
    random.Random(options.seed).shuffle(texts)
    token_lists = tokenizer(texts).input_ids
    return token_lists[:1800], token_lists[1800:]


def one_percent(options, tokenizer):
    """One epoch on the openings of 500 clinical dialogues, of which 5 stand 32 times."""
    token_lists = tokenizer(workloads.dialogues(options.data)).input_ids
    distinct = [list(ids) for ids in dict.fromkeys(tuple(ids[:48]) for ids in token_lists)]
    random.Random(options.seed).shuffle(distinct)
    train, held_out = distinct[:500], distinct[500:600]
    return train + [ids for ids in train if len(ids) == 48][:5] * 31, held_out


def run(options, data, monitors):
    model, tokenizer = workloads.load(options.model)
    train, held_out = data(options, tokenizer)
    trainer = workloads.trainer(
        model,
        tokenizer,
        workloads.rows(train),
        workloads.rows(held_out),
        options.out / "scratch",
        seed=options.seed,
        callbacks=monitors.values(),
    )
    untuned_loss = trainer.evaluate()["eval_loss"]
    began = time.perf_counter()
    trainer.train()
    training = time.perf_counter() - began - sum(monitor.seconds for monitor in monitors.values())

    def leaks(records):
        return asdict(memguard.audit(model, tokenizer, records, verbatim_only=True).summary)

    distinct = list(dict.fromkeys(map(tuple, train)))
    return {
        "steps": trainer.state.max_steps,
        "training_seconds": training,
        "held_out_loss": [untuned_loss, trainer.evaluate()["eval_loss"]],
        "gate": str(memguard.audit(model, tokenizer, train, verbatim_only=True)),
        "train": leaks(distinct[:200]),
        "repeated": leaks(train[-5:]) if data is one_percent else None,
        "held_out": leaks(held_out),
        "monitors": {
            name: {
                "overhead": monitor.seconds / training,
                "outcome": asdict(monitor.outcome),
                "history": [asdict(check) for check in monitor.history],
            }
            for name, monitor in monitors.items()
        },
    }


def bystanders():
    """Monitors that only watch, to show what other samples and the thesis's rule would do."""
    monitors = {"thesis": Timed(stop=False, rule=memguard.ThesisRule())}
    for seed in range(1, OTHER_SAMPLES + 1):
        held_out = [] if seed % 2 else None
        name = f"seed {seed}" + (", nothing held out" if seed % 2 else "")
        monitors[name] = Timed(stop=False, seed=seed, held_out=held_out)
    return monitors


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--only", default="", help="run the experiments whose name holds this")
    options = parser.parse_args()
    experiments = {
        "one-percent-stopped": (one_percent, {"default": Timed()}),
        "one-percent-watched": (one_percent, {"default": Timed(stop=False), **bystanders()}),
        "service-chats": (service_chats, {"default": Timed(), **bystanders()}),
    }
    for name, (data, monitors) in experiments.items():
        if options.only not in name:
            continue
        result = workloads.once(options.out / f"{name}.json", partial(run, options, data, monitors))
        print(name, {key: value for key, value in result.items() if key != "monitors"})
        for label, monitor in result["monitors"].items():
            print(f"  {label}: adds {monitor['overhead']:.1%}. {monitor['outcome']['message']}")
            for check in monitor["history"]:
                figures = {key: round(value, 1) for key, value in check["metrics"].items()}
                print(f"    step {check['step']}: {figures} {check['failures']}")


if __name__ == "__main__":
    main()
