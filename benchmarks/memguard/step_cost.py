"""Time and peak memory of a defended training step beside a stock one. Needs a quiet machine."""

import statistics
import time

import torch
import workloads
from torch.profiler import profile

import memguard

RECORDS, TOKENS, ROUNDS = 64, 64, 10


def stepper(options, records, **defences):
    model, tokenizer = workloads.load(options.model)
    trainer = workloads.trainer(
        model, tokenizer, workloads.rows(records), None, options.out, seed=0
    )
    began = time.perf_counter()
    if defences:
        memguard.protect(trainer, surrogates=False, **defences)
    set_up = time.perf_counter() - began
    optimizer = trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1

    def step():
        (batch,), count = trainer.get_batch_samples(
            iter(trainer.get_train_dataloader()), 1, model.device
        )
        trainer.training_step(model, batch, count)
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step, set_up, 3 * sum(weight.nbytes for weight in model.parameters())


def peak_bytes(step):
    """Of tensors made during one step, on top of the weights and the optimiser's state."""
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        step()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def main():
    options = workloads.parser(__doc__).parse_args()
    token_lists = workloads.load(options.model)[1](workloads.dialogues(options.data)).input_ids
    records = [ids[:TOKENS] for ids in token_lists if len(ids) >= TOKENS][:RECORDS]
    set_ups = {
        "Stock": stepper(options, records),
        "Regulariser, cached": stepper(options, records, base="cache"),
        "Goldfish": stepper(options, records, regulariser=False, goldfish=True),
        "Regulariser, frozen copy": stepper(options, records, base="copy"),
    }
    times = {name: [] for name in set_ups}
    for _ in range(ROUNDS):
        for name, (step, *_) in set_ups.items():
            began = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - began)

    memory = {name: resident + peak_bytes(step) for name, (step, _, resident) in set_ups.items()}
    memory["Regulariser, frozen copy"] += set_ups["Stock"][2] // 3
    memory["Regulariser, cached"] += 4 * RECORDS * TOKENS
    epoch = statistics.median(times["Stock"]) * RECORDS / 8
    print(f"A stock step: {epoch * 8 / RECORDS:.2f} s, {memory['Stock'] / 1e6:.0f} MB")
    print(
        "| Set-up | Step time | Peak tensor memory | One-off cost, in epochs |\n|---|---|---|---|"
    )
    for name, (_, set_up, _) in set_ups.items():
        ratio = statistics.median(a / b for a, b in zip(times[name], times["Stock"], strict=True))
        space = memory[name] / memory["Stock"]
        print(f"| {name} | {ratio:.2f} | {space:.2f} | {set_up / epoch:.2f} |")


if __name__ == "__main__":
    main()
