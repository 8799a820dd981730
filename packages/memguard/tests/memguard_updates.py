"""One SGD step under a defence, and the same step by hand. Also what each of two ranks runs."""

import copy
import gc
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.nn  # before the group starts, or its default arguments keep that alive
from memguard_kit import collate, make_model, make_tokenizer, make_trainer, sentences, weights_of

import memguard

# Random weights give tokens about 1/560, so only a low threshold and a two-sided penalty bite.
REGULARISER = memguard.Regulariser(sizes=(3, 5), threshold=1e-4, strength=30, two_sided=True)
TEXTS = sentences([18, 40, 25, 33, 21, 47, 30, 16], seed=4)
TOKENIZER = make_tokenizer()
ROWS = TOKENIZER(TEXTS).input_ids
ONE_STEP = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 1, "max_grad_norm": 0}


def slow(*cases):
    """Cases of a parametrised test that the default suite leaves out."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]


def start():
    return make_model("llama")


def loader_of(rows, batch_size=8):
    return torch.utils.data.DataLoader(rows, batch_size, collate_fn=collate)


def protect_loss(trainer, **settings):
    """With the defences that act on the loss, for which a trainer needs no tokenizer."""
    return memguard.protect(trainer, **{"surrogates": False} | settings)


def guard_of(model, loader, **settings):
    """A model that was made in memory has no tokenizer of its own for the surrogates."""
    return memguard.Guard(model, loader, **{"tokenizer": TOKENIZER} | settings)


def nudge(model):
    """Stands for earlier training: at the starting weights the penalty has no gradient."""
    generator = torch.Generator().manual_seed(1)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)


def by_hand(rows, *, model=None, regulariser=REGULARISER, goldfish=False, public=None):
    """`public` holds, for each row, the positions of its public tokens."""
    model = model or start()
    base = copy.deepcopy(model)
    nudge(model)
    total = count = 0
    for number, row in enumerate(rows):
        batch = collate([row])
        ids, taught = batch["input_ids"], batch["labels"][0, 1:] != -100
        now, before = (
            which(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
            for which in (model, base)
        )
        free = torch.tensor([bool(public) and at in public[number] for at in range(ids.numel())])[
            1:
        ]
        if goldfish:
            kept = memguard.goldfish_mask(ids, special_ids=[0])[0, 1:] | ~taught | free
            now, before, taught, free = now[kept], before[kept], taught[kept], free[kept]
        total, count = total - now[taught].sum(), count + taught.sum()
        now, before, taught = now[~free], before[~free], taught[~free]
        if regulariser:
            total = total + memguard.ngram_penalty(
                now[None], before[None], taught[None], **vars(regulariser)
            )
    (total / count).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return weights_of(model)


def counting_targets(trainer):
    """Older Trainers count first labels, which are never targets, in the loss's denominator."""
    stock = trainer.data_collator

    def without_first_labels(rows):
        batch = stock(rows)
        batch["labels"][:, 0] = -100
        return batch

    trainer.data_collator = without_first_labels
    return trainer


def after_one_step(trainer, **defences):
    protect_loss(counting_targets(trainer), **{"regulariser": REGULARISER} | defences)
    nudge(trainer.model)
    trainer.train()
    return weights_of(trainer.model)


def in_a_loop(batches, wrap=lambda model: model):
    model = start()
    guard = guard_of(model, loader_of(ROWS, 2), regulariser=REGULARISER, goldfish=True)
    nudge(model)
    wrapped, batches = wrap(model), [collate(rows) for rows in batches]
    tokens = guard.mean_tokens(batches)
    for batch in batches:
        (guard.loss(wrapped, batch, tokens=tokens) / len(batches)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return weights_of(model)


def distance(first, second):
    return max(float((first[name] - second[name]).abs().max()) for name in first)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    halves = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = make_trainer(start(), ROWS, folder, [], **ONE_STEP | halves)
    results = {"trainer": after_one_step(trainer, goldfish=True)}
    rank = trainer.args.process_index
    mine = ROWS[rank::2]
    results["loop"] = in_a_loop([mine[:1], mine[1:]], torch.nn.parallel.DistributedDataParallel)
    torch.save(results, folder / f"{rank}.pt")
    memguard.finetune(
        sys.argv[2], TEXTS, folder / "run", recipe=memguard.Recipe(epochs=2, batch_size=2)
    )
    # These hold the group, whose threads may abort the process if they outlive Python.
    del trainer
    gc.collect()
    torch.distributed.destroy_process_group()
