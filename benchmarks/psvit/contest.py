"""psvit against a convolutional predictor, on four systems, at equal CPU time. It resumes.

python benchmarks/psvit/contest.py [--out DIR]
"""

import functools
import statistics
import sys

from psvit_convolutional import Convolutional
from psvit_ledger import Contender, Entry, Ledger, print_table

SYSTEMS, SEEDS = ("pendulum", "moon", "roller", "balls2d"), range(3)
TRIAL_BUDGET = 0.25
COLUMNS = ["Lost", "Steps, core-minutes"]
TINY, HOURGLASS = Contender.of(ffns=1), Contender("hourglass", {"preset": "hourglass"})
LONG_ROLLOUTS = {"extra_frames": 12, "rollout_frames": 12, "batch_size": 12}
_SHORTER = {"head_dim": 32, "global_layers": 2, "stem_frames": 6}
# Each side tries three shapes at the trial budget, and its best meets others at the whole.
TRANSFORMERS = [
    Contender(),
    Contender("coarse", {**_SHORTER, "patch_size": 16, "width": 128, "ffn_dim": 256}),
    Contender(
        "lean", {**_SHORTER, "ffns": 1, "width": 96, "ffn_dim": 192, "heads": 2, "stem_overlap": 4}
    ),
]


def convolution(stride, code, width, blocks):
    network = functools.partial(Convolutional, stride=stride, code=code, width=width, blocks=blocks)
    return Contender(f"conv-{stride}-{code}-{width}-{blocks}", network=network)


CONVOLUTIONS = [convolution(4, 32, 96, 3), convolution(4, 24, 64, 4), convolution(2, 16, 48, 4)]


def changed(contender, **changes):
    name = f"{contender.name},{Contender.of(**changes).name}"
    return Contender(name, contender.changes | changes, contender.network)


def mean(results, split, key):
    return statistics.mean(result[split][key] for result in results)


def cells(ledger, entries, split):
    if not all(results := list(map(ledger.result, entries))):
        return ["not run", "", ""]
    found = [result[split]["at_50"] for result in results]
    spread = f" ± {statistics.stdev(found):.1f}" if len(found) > 1 else ""
    minutes = [result["core_minutes"] for result in results if result["core_minutes"]]
    took = f"{statistics.mean(minutes):.1f}" if minutes else "resumed"
    return [
        f"{statistics.mean(found):.1f}{spread}",
        f"{mean(results, split, 'lost'):.1%}",
        f"{ledger.steps(entries[0]):,}, {took}",
    ]


def margin(ledger, sides):
    ours, theirs = (list(map(ledger.result, entries)) for entries in sides)
    if not all(ours + theirs):
        return ""
    return f"{1 - mean(ours, 'test', 'at_50') / mean(theirs, 'test', 'at_50'):+.0%}"


def best_of(ledger, trials):
    """A trial is one contender's entries, judged on val. Exits if some have not been run."""
    entries = [entry for trial in trials for entry in trial]
    ledger.run(entries)
    rows = [[f"`{trial[0].contender.name}`", *cells(ledger, trial, "val")] for trial in trials]
    print_table([f"Trial on the {entries[0].system}", "Divergence at 50, on val", *COLUMNS], rows)
    if not all(map(ledger.result, entries)):
        sys.exit("Some trials are missing. Run them with --out.")
    return min(trials, key=lambda trial: mean(map(ledger.result, trial), "val", "at_50"))[
        0
    ].contender


def best(ledger, contenders, budget):
    return best_of(ledger, [[Entry("pendulum", one, budget=budget)] for one in contenders])


def best_on_moon(ledger, contenders):
    """With every seed, since the sides are closest there."""
    return best_of(ledger, [[Entry("moon", one, seed) for seed in SEEDS] for one in contenders])


def best_transformer(ledger):
    stacked = changed(HOURGLASS, stem_frames=3)
    shorter = changed(stacked, extra_frames=4, rollout_frames=4, batch_size=16)
    leader = best(ledger, [TINY, best(ledger, TRANSFORMERS, TRIAL_BUDGET), shorter, stacked], 1)
    return best_on_moon(ledger, [leader, HOURGLASS])


def best_convolution(ledger):
    """It tries `hourglass`'s ideas: larger batches, long rollouts, a plain stem, coarse codes."""
    shape = best(ledger, CONVOLUTIONS, TRIAL_BUDGET)
    shorter = changed(shape, context=6)
    finalists = [
        shape,
        shorter,
        changed(shorter, batch_size=16),
        changed(shorter, batch_size=16, stem_frames=1),
        changed(shorter, **LONG_ROLLOUTS),
        changed(convolution(8, 32, 96, 3), context=6, batch_size=16),
    ]
    leader = best(ledger, finalists, 1)
    return best_on_moon(ledger, [leader, changed(leader, stem_frames=1)])


def main():
    ledger, rows = Ledger(__doc__), []
    ours, rival = best_transformer(ledger), best_convolution(ledger)
    ledger.run(
        [Entry(system, one, seed) for seed in SEEDS for system in SYSTEMS for one in (ours, rival)]
    )
    for system in SYSTEMS:
        sides = [[Entry(system, one, seed) for seed in SEEDS] for one in (ours, rival)]
        found = [cell for entries in sides for cell in cells(ledger, entries, "test")]
        rows.append([system, *found, margin(ledger, sides)])
    print_table(["System", f"`{ours.name}`", *COLUMNS, f"`{rival.name}`", *COLUMNS, "Margin"], rows)


if __name__ == "__main__":
    main()
