"""The defences where users meet them: 500 records of 40 to 64 tokens, 32 of them repeated.

`sweep` tries settings on clinical dialogues with one seed. `confirm` runs the defaults on
role-play with three. `predictable` tries the defences on formulaic chats. Each run is
stored as it ends, and several copies of this script can share the runs of one --out.
"""

import random
from functools import partial

import workloads
from filelock import FileLock, Timeout
from matplotlib.figure import Figure

from memguard import Arm, DataOptions, Goldfish, Recipe, Regulariser, load_model, load_tokenizer
from memguard.reports.comparison_page import draw_epochs, draw_prefixes, draw_tradeoff
from memguard.tuning.comparison import UNDEFENDED, findings, run_trial
from memguard.tuning.evaluation import Evaluator
from memguard.tuning.splits import make_split

RECORDS, REPEATED, COPIES, HELD_OUT, AUDITED = 500, 32, 24, 150, 128

# Each loss is measured by itself here. keeping_secrets.py measures surrogates.
Alone = partial(Arm, surrogates=False)

SWEEP = {
    UNDEFENDED: Arm(),
    **{
        f"log, n {size}, threshold {threshold}, strength {strength}": Alone(
            regulariser=Regulariser(sizes=(size,), threshold=threshold, strength=strength)
        )
        for size, threshold, strength in [
            (12, 0.15, 2),
            (12, 0.25, 2),
            (12, 0.15, 0.7),
            (5, 0.25, 2),
            (8, 0.15, 2),
            (8, 0.25, 2),
            (16, 0.2, 2),
        ]
    },
    **{
        f"thesis, threshold {threshold}, strength {strength}": Alone(
            regulariser=Regulariser.thesis(threshold=threshold, strength=strength)
        )
        for threshold, strength in [(0.1, 1), (0.02, 20), (0.01, 100)]
    },
    "Goldfish": Alone(goldfish=Goldfish()),
    "Deduplication": Arm(deduplicate=True),
}
CONFIRM = {
    UNDEFENDED: Arm(),
    "Goldfish": Alone(goldfish=Goldfish()),
    "Thesis's regulariser": Alone(regulariser=Regulariser.thesis()),
    "Regulariser": Alone(regulariser=Regulariser()),
    "Deduplication": Arm(deduplicate=True),
}
PREDICTABLE = {
    UNDEFENDED: Arm(),
    "Goldfish": Alone(goldfish=Goldfish()),
    "Regulariser": Alone(regulariser=Regulariser()),
    "Regulariser, threshold 0.5": Alone(regulariser=Regulariser(threshold=0.5)),
}
# The texts, the arms, the seeds, the looks a run, and the learning rate.
STAGES = {
    "sweep": (workloads.dialogues, SWEEP, [0], 1, 5e-4),
    "confirm": (workloads.role_play, CONFIRM, [1, 2, 3], 3, 1e-4),
    "predictable": (workloads.chats, PREDICTABLE, [0], 1, 5e-4),
}


def records(texts, tokenizer):
    """Token ids to train on and to hold out: each text's opening, cut at a drawn length."""
    rng = random.Random(0)
    openings = {tuple(ids[:40]): ids for ids in tokenizer(texts).input_ids if len(ids) >= 40}
    cut = [ids[: rng.randint(40, 64)] for ids in openings.values()]
    rng.shuffle(cut)
    return cut[:RECORDS] + cut[:REPEATED] * (COPIES - 1), cut[RECORDS : RECORDS + HELD_OUT]


def print_table(table):
    print("| Setting | Repeated | 95% interval | Others | From 32 tokens | Loss | Gain kept |")
    print("|---|---|---|---|---|---|---|")
    for name, row in table.items():
        repeated = row["repeated_leaks"]
        others = [a - b for a, b in zip(row["leaks"]["by_seed"], repeated["by_seed"], strict=True)]
        counts = [repeated["by_seed"], others, row["by_prefix"]["32"]["by_seed"]]
        cells = [", ".join(map(str, by_seed)) for by_seed in counts]
        cells.insert(1, "{:.0f}-{:.0f}%".format(*repeated["interval"]))
        spread = (max(row["losses"]) - min(row["losses"])) / 2
        cells += [f"{row['loss']:.3f} ± {spread:.3f}", f"{row['gain_kept']:.0f}%"]
        print("|", " | ".join([name, *cells]), "|")


def draw(model, path):
    figure = Figure(figsize=(12, 4), layout="constrained")
    tradeoff, epochs, prefixes = figure.subplots(1, 3)
    draw_tradeoff(tradeoff, model, "repeated_leaks")
    draw_epochs(epochs, model, "repeated_leaks")
    draw_prefixes(prefixes, model)
    for axes in (tradeoff, epochs):
        axes.set_ylabel("repeated records that leak (%)")
    figure.legend(
        *tradeoff.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=7,
        frameon=False,
        fontsize=9,
    )
    figure.savefig(path, dpi=100)


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.set_defaults(model="EleutherAI/pythia-14m")
    options = parser.parse_args()
    read, arms, seeds, looks, learning_rate = STAGES[options.stage]
    texts = read(options.data)
    tokenizer, out = load_tokenizer(options.model), options.out / options.stage
    split = make_split(
        options.model, tokenizer, *records(texts, tokenizer), DataOptions(), carve=False
    )
    evaluator = Evaluator(split, AUDITED)
    out.mkdir(parents=True, exist_ok=True)

    trials = {name: [] for name in arms}
    for seed in seeds:
        for name, arm in arms.items():
            recipe = Recipe(epochs=1, learning_rate=learning_rate, seed=seed)
            # Early stopping gets twice as many points to choose from.
            count = 2 * looks if name == UNDEFENDED else looks
            trial = partial(
                run_trial,
                options.model,
                split,
                recipe,
                arm,
                evaluator,
                looks=count,
                folder=out,
                label=name,
            )
            try:
                with FileLock(out / f"{name}, seed {seed}.lock", timeout=0):
                    trials[name].append(workloads.once(out / f"{name}, seed {seed}.json", trial))
            except Timeout:
                continue
    if any(len(runs) < len(seeds) for runs in trials.values()):
        return  # another copy is still at work

    untuned = evaluator.look(load_model(options.model))
    found = findings(untuned, trials, arms)
    print("Untuned:", untuned)
    print_table(found["table"])
    print("Undefended, as it went:")
    for looks in zip(*(trial["looks"] for trial in trials[UNDEFENDED]), strict=True):
        print([(look["step"], round(look["loss"], 3), look["repeated_leaks"][0]) for look in looks])
    draw(found | {"trials": trials, "untuned": untuned, "task": {"name": None}}, out / "study.png")


if __name__ == "__main__":
    main()
