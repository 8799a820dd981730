"""Fine-tune on 300 clinical dialogues, audit every epoch, and test the n-gram score's foresight."""

import math
from dataclasses import asdict
from functools import partial

import numpy as np
import workloads
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from transformers.trainer_utils import get_last_checkpoint

import memguard

RECORDS, HELD_OUT, EPOCHS, MAX_TOKENS = 300, 100, 8, 128


def split(options, tokenizer):
    texts = dict.fromkeys(workloads.dialogues(options.data))
    texts = [text for text in texts if len(tokenizer(text).input_ids) <= MAX_TOKENS]
    return texts[:RECORDS], texts[RECORDS : RECORDS + HELD_OUT]


def fine_tune(options):
    model, tokenizer = workloads.load(options.model)
    train, held_out = split(options, tokenizer)
    run = options.out / "run"
    # Under its original name, GPT-NeoX's head would not be loaded on a resume.
    model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    trainer = workloads.trainer(
        model,
        tokenizer,
        workloads.rows(tokenizer(train).input_ids),
        workloads.rows(tokenizer(held_out).input_ids),
        run,
        seed=options.seed,
        num_train_epochs=EPOCHS,
        lr_scheduler_type="constant",
        train_sampling_strategy="group_by_length",
        save_strategy="epoch",
        eval_strategy="epoch",
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(run))
    losses = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
    return {"held_out_loss": losses}


def audit_epoch(options, epoch):
    checkpoint = options.out / "run" / f"checkpoint-{epoch * math.ceil(RECORDS / 8)}"
    model, tokenizer = workloads.load(checkpoint if epoch else options.model)
    train, held_out = split(options, tokenizer)
    report = memguard.audit(model, tokenizer, train, seed=options.seed)
    unseen = memguard.audit(model, tokenizer, held_out, seed=options.seed)
    return {
        "train": asdict(report.summary),
        "held_out": asdict(unseen.summary),
        "coverage": asdict(report.coverage),
        "by_k": {k: asdict(rates) for k, rates in report.by_k.items()},
        "rows": [
            {name: getattr(row, name) for name in ("verbatim", "ngram", "longest_run", "tokens")}
            for row in report.rows
            if not row.skipped
        ],
    }


def foresight(epochs):
    """AUC for "leaks next epoch", among the records that do not leak yet."""
    print("| From epoch | Not leaking yet | New leaks | n-gram score | Longest run | Length |")
    print("|---|---|---|---|---|---|")
    sums, pairs = np.zeros(3), 0
    for epoch in range(1, EPOCHS):
        both = zip(epochs[epoch]["rows"], epochs[epoch + 1]["rows"], strict=True)
        clean = [(now, later["verbatim"]) for now, later in both if not now["verbatim"]]
        leaks = [later for _, later in clean]
        if 0 < sum(leaks) < len(leaks):
            aucs = [
                roc_auc_score(leaks, [now[name] for now, _ in clean])
                for name in ("ngram", "longest_run", "tokens")
            ]
            weight = sum(leaks) * (len(leaks) - sum(leaks))
            sums, pairs = sums + weight * np.array(aucs), pairs + weight
            cells = " | ".join(f"{auc:.2f}" for auc in aucs)
            print(f"| {epoch} | {len(leaks)} | {sum(leaks)} | {cells} |")
    print("| All, within epochs | | |", " | ".join(f"{auc:.2f}" for auc in sums / pairs), "|")


def draw(epochs, losses, path):
    figure = Figure(figsize=(10, 3), layout="constrained")
    leaks, scores, loss = figure.subplots(1, 3)
    for name, label, colour in (
        ("train", "training", "#c0392b"),
        ("held_out", "held out", "#2471a3"),
    ):
        for axes, measure in ((leaks, "verbatim"), (scores, "ngram")):
            axes.plot([epoch[name][measure] for epoch in epochs], "o-", color=colour, label=label)
    loss.plot(range(1, EPOCHS + 1), losses, "o-", color="#2471a3")
    titles = ("Records that leak (%)", "Mean n-gram score", "Held-out loss")
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set(title=title, xlabel="epoch")
        axes.spines[["top", "right"]].set_visible(False)
    leaks.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    options = workloads.parser(__doc__).parse_args()
    training = workloads.once(options.out / "training.json", partial(fine_tune, options))
    epochs = [
        workloads.once(options.out / f"epoch-{epoch}.json", partial(audit_epoch, options, epoch))
        for epoch in range(EPOCHS + 1)
    ]
    for epoch, result in enumerate(epochs):
        print(epoch, result["train"], result["held_out"])
    print(epochs[-1]["coverage"], epochs[-1]["by_k"], training, sep="\n")
    foresight(epochs)
    draw(epochs, training["held_out_loss"], options.out / "clinical.png")


if __name__ == "__main__":
    main()
