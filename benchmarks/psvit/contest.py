"""`tiny` against a convolutional predictor, on four systems, at equal CPU time. It resumes.

python benchmarks/psvit/contest.py [--out DIR]
"""

import functools
import sys

from psvit_convolutional import Convolutional
from psvit_ledger import Contender, Entry, Ledger, print_table

SYSTEMS = ("pendulum", "moon", "roller", "balls2d")
TRIAL_BUDGET = 0.25
COLUMNS = ["Lost", "Steps, core-minutes"]
TINY = Contender.of(ffns=1)
_SHORTER = {"head_dim": 32, "global_layers": 2, "stem_frames": 6}
# Each side tries three shapes on the pendulum's val split, and its best at the whole budget.
TRANSFORMERS = [
    Contender(),
    Contender("coarse", {**_SHORTER, "patch_size": 16, "width": 128, "ffn_dim": 256}),
    Contender(
        "lean", {**_SHORTER, "ffns": 1, "width": 96, "ffn_dim": 192, "heads": 2, "stem_overlap": 4}
    ),
]
CONVOLUTIONS = [
    Contender(
        f"conv-{stride}-{code}-{width}-{blocks}",
        network=functools.partial(
            Convolutional, stride=stride, code=code, width=width, blocks=blocks
        ),
    )
    for stride, code, width, blocks in ((4, 32, 96, 3), (4, 24, 64, 4), (2, 16, 48, 4))
]


def cells(ledger, entry, split):
    if not (found := ledger.result(entry)):
        return ["not run", "", ""]
    minutes = f"{found['core_minutes']:.1f}" if found["core_minutes"] else "resumed"
    scores = found[split]
    return [
        f"{scores['at_50']:.1f}",
        f"{scores['lost']:.1%}",
        f"{ledger.steps(entry):,}, {minutes}",
    ]


def margin(ledger, entries):
    ours, theirs = map(ledger.result, entries)
    return f"{1 - ours['test']['at_50'] / theirs['test']['at_50']:+.0%}" if ours and theirs else ""


def best(ledger, contenders, budget):
    """On the pendulum's val split. Exits if some have not been run."""
    entries = [Entry(SYSTEMS[0], contender, budget=budget) for contender in contenders]
    ledger.run(entries)
    rows = [[f"`{entry.contender.name}`", *cells(ledger, entry, "val")] for entry in entries]
    print_table(["Trial", "Divergence at 50, on val", *COLUMNS], rows)
    if not all(map(ledger.result, entries)):
        sys.exit("Some trials are missing. Run them with --out.")
    return min(entries, key=lambda entry: ledger.result(entry)["val"]["at_50"]).contender


def main():
    ledger = Ledger(__doc__)
    ours = best(ledger, [TINY, best(ledger, TRANSFORMERS, TRIAL_BUDGET)], 1)
    shape = best(ledger, CONVOLUTIONS, TRIAL_BUDGET)
    shorter = Contender(f"{shape.name},context=6", {"context": 6}, shape.network)
    rival, rows = best(ledger, [shape, shorter], 1), []
    for system in SYSTEMS:
        pair = [Entry(system, contender) for contender in (ours, rival)]
        ledger.run(pair)
        found = [cell for entry in pair for cell in cells(ledger, entry, "test")]
        rows.append([system, *found, margin(ledger, pair)])
    print_table(["System", f"`{ours.name}`", *COLUMNS, f"`{rival.name}`", *COLUMNS, "Margin"], rows)


if __name__ == "__main__":
    main()
