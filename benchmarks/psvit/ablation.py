"""Change one thing in `tiny` at a time, on the pendulum, at equal CPU time. It resumes.

python benchmarks/psvit/ablation.py [--out DIR]
"""

import statistics

from psvit_ledger import Contender, Entry, Ledger, print_table
from scipy import stats

SYSTEM, SEEDS = "pendulum", range(3)
FULL_BUDGET = 3  # at which a winner is confirmed
FACTORS = 10  # the first changes are one for each, and are run first
# A change, and what the thesis expects of it: None where it makes no claim.
CHANGES = [
    ({"registers": 4}, "better"),
    ({"layout": "LS+LT"}, "worse"),
    ({"patch_size": 16}, "worse"),
    ({"order": "joint"}, "worse"),
    ({"loss": "ssim"}, "better"),
    ({"noise": "none"}, "worse"),
    ({"space_positions": "rotary"}, "worse"),
    ({"merges": 1}, "better"),
    ({"ffns": 1}, "worse"),
    ({"context": 6}, None),
    ({"layout": "GS+LT"}, "the same"),
    ({"space_positions": "sinusoidal"}, "worse"),
    ({"time_positions": "learned"}, None),
    ({"patch_size": 4}, "worse"),
    ({"order": "time-first"}, "worse"),
    ({"loss": "mse"}, None),
    ({"noise": "patches", "noise_share": 0.2}, None),
]
TINY = Contender()
VARIANTS = [(Contender("{}={}".format(*next(iter(c.items()))), c), claim) for c, claim in CHANGES]


def results(ledger, contender, budget=1):
    found = (ledger.result(Entry(SYSTEM, contender, seed, budget)) for seed in SEEDS)
    return [result for result in found if result]


def divergences(ledger, contender, split, budget=1):
    return [result[split]["at_50"] for result in results(ledger, contender, budget)]


def outcome(ours, tiny):
    """By a t-test at 5%. A lone run is taken to vary as `tiny`'s seeds do."""
    if not ours or len(tiny) < 2:
        return None
    freedom = len(ours) + len(tiny) - 2
    squares = sum(len(runs) * statistics.pvariance(runs) for runs in (ours, tiny))
    error = (squares / freedom * (1 / len(ours) + 1 / len(tiny))) ** 0.5
    change = statistics.mean(ours) - statistics.mean(tiny)
    if abs(change) <= stats.t.ppf(0.975, freedom) * error:
        return "within noise"
    return "better" if change < 0 else "worse"


def row(ledger, contender, claim, budget=1):
    found = results(ledger, contender, budget)
    if not found:
        return [f"`{contender.name}`", 0, "", "", "", claim or "", "not run"]
    ours, tiny = (divergences(ledger, one, "test", budget) for one in (contender, TINY))
    verdict = "" if contender == TINY else outcome(ours, tiny) or "too few seeds"
    if claim and verdict in ("better", "worse"):
        verdict = "holds" if verdict == claim else f"fails: {verdict}"
    spread = f" ± {statistics.stdev(ours):.1f}" if len(ours) > 1 else ""
    return [
        f"`{contender.name}`",
        len(ours),
        f"{ledger.steps(Entry(SYSTEM, contender, budget=budget)):,}",
        f"{statistics.mean(ours):.1f}{spread}",
        f"{statistics.mean(result['test']['lost'] for result in found):.1%}",
        claim or "",
        verdict,
    ]


def main():
    ledger = Ledger(__doc__)
    # `tiny`'s seeds come first: without their spread, no row can be judged.
    ledger.run([Entry(SYSTEM, TINY, seed) for seed in SEEDS])
    for some in (VARIANTS[:FACTORS], VARIANTS[FACTORS:]):
        ledger.run([Entry(SYSTEM, variant, seed) for seed in SEEDS for variant, _ in some])
    winners = [
        (variant, claim)
        for variant, claim in VARIANTS
        if outcome(*(divergences(ledger, one, "val") for one in (variant, TINY))) == "better"
    ]
    header = ["Change", "Seeds", "Steps", "Divergence at 50", "Lost", "The thesis", "Verdict"]
    print_table(header, [row(ledger, *pair) for pair in [(TINY, None), *VARIANTS]])
    if winners:
        pairs = [(TINY, None), *winners]
        ledger.run([Entry(SYSTEM, one, seed, FULL_BUDGET) for seed in SEEDS for one, _ in pairs])
        print(f"The winners on val, at {FULL_BUDGET} times the budget:\n")
        print_table(header, [row(ledger, *pair, FULL_BUDGET) for pair in pairs])


if __name__ == "__main__":
    main()
