"""Change one thing at a time, on the pendulum, at equal CPU time. It resumes.

python benchmarks/psvit/ablation.py [--out DIR]
"""

import statistics

from psvit_ledger import Contender, Entry, Ledger, print_table
from scipy import stats

SYSTEM, SEEDS = "pendulum", range(3)
FULL_BUDGET, CONFIRMED = 2, 3  # the budget at which the best winners run again, and how many do
BASE = Contender()
# A change, and what the thesis expects of it: None where it makes no claim.
CHANGES = [
    (Contender.of(layout="LS+LT"), "worse"),
    (Contender.of(space_positions="rotary"), "worse"),
    (Contender.of(patch_size=16), "worse"),
    (Contender.of(merges=1), "better"),
    (Contender.of(registers=4), "better"),
    (Contender.of(context=6), None),
    (Contender.of(ffns=1), "worse"),
    (Contender.of(order="joint"), "worse"),
    (Contender.of(loss="ssim"), "better"),
    (Contender.of(noise="none"), "worse"),
]
COMBINATIONS = [
    Contender.of(ffns=1, registers=4),
    Contender.of(ffns=1, registers=4, context=6),
    Contender.of(ffns=1, registers=4, layout="LS+LT"),
    Contender.of(ffns=1, registers=4, layout="LS+LT", context=6),
    Contender.of(order="joint", registers=4, context=6),
]


def scores(ledger, contender, split, key="at_50", budget=1):
    found = (ledger.result(Entry(SYSTEM, contender, seed, budget)) for seed in SEEDS)
    return [result[split][key] for result in found if result]


def outcome(ledger, contender, split):
    """By a t-test at 5%."""
    ours, base = (scores(ledger, one, split) for one in (contender, BASE))
    if min(len(ours), len(base)) < 2:
        return "too few seeds"
    test = stats.ttest_ind(ours, base)
    if test.pvalue > 0.05:
        return "within noise"
    return "better" if test.statistic < 0 else "worse"


def cells(ledger, contender, budget=1):
    def spread(split):
        found = scores(ledger, contender, split, budget=budget)
        deviation = f" ± {statistics.stdev(found):.1f}" if len(found) > 1 else ""
        return f"{statistics.mean(found):.1f}{deviation}"

    if not (lost := scores(ledger, contender, "test", "lost", budget)):
        return [f"`{contender.name}`", "not run", "", "", ""]
    steps = ledger.steps(Entry(SYSTEM, contender, budget=budget))
    found = [spread("val"), spread("test"), f"{statistics.mean(lost):.1%}"]
    return [f"`{contender.name}`", f"{steps:,}", *found]


def verdict(ledger, contender, claim):
    found = outcome(ledger, contender, "test")
    if claim and found in ("better", "worse"):
        return "holds" if found == claim else f"fails: {found}"
    return found


def main():
    ledger, header = Ledger(__doc__), ["Change", "Steps", "Val", "Test", "Lost"]
    variants = [variant for variant, _ in CHANGES]
    ledger.run([Entry(SYSTEM, one, seed) for seed in SEEDS for one in (BASE, *variants)])
    rows = [
        [*cells(ledger, one), claim or "", verdict(ledger, one, claim)] for one, claim in CHANGES
    ]
    print_table([*header, "The thesis", "Verdict"], [[*cells(ledger, BASE), "", ""], *rows])

    winners = [variant for variant in variants if outcome(ledger, variant, "val") == "better"]
    winners.sort(key=lambda variant: statistics.mean(scores(ledger, variant, "val")))
    for title, contenders, budget in (
        ("The best on val, at the full budget", [BASE, *winners[:CONFIRMED]], FULL_BUDGET),
        ("Several changes together", COMBINATIONS, 1),
    ):
        ledger.run([Entry(SYSTEM, one, budget=budget) for one in contenders])
        print(f"{title}, with one seed:\n")
        print_table(header, [cells(ledger, one, budget) for one in contenders])


if __name__ == "__main__":
    main()
