"""What `ancestors` and `classify` share: probes, baselines, controls and breakdowns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from probes.features.sources import Features
from probes.method import baselines, scoring
from probes.method.targets import UNSCORED, Target, control_task
from probes.results import MODEL
from probes.studies.controls import Controls
from probes.studies.ledger import Ledger
from probes.studies.probing import Chosen, Probing, Scorer

_POSITIONS = (1, 2, 3, 6, 11, 21, 31)  # the first of each bin
_LENGTHS = (1, 6, 11, 16, 21, 31, 41)


def probe_targets(
    ledger: Ledger,
    features: Features,
    targets: Sequence[Target],
    probing: Probing,
    controls: Controls,
) -> dict[str, Chosen]:
    corpora, is_by_sentence = features.corpora, features.options.whole_sentences
    lengths = np.array(corpora.test.lengths)
    sentence_of_row = np.arange(len(lengths)).repeat(1 if is_by_sentence else lengths)
    scorer = Scorer(ledger, sentence_of_row, probing.selects_on_test)
    words = corpora.map(lambda corpus: corpus.words)
    tasks = []
    if "control-task" in controls.names:
        tasks = [control_task(target, words, ledger.seed) for target in targets]
    fits = probing.fit_all(features, [*targets, *tasks], "Training probes")
    chosen = {target.name: scorer.probes(target, MODEL, fits) for target in targets}
    for target in targets:
        scorer.baseline(target, "majority", baselines.majority(len(sentence_of_row)))
        if is_by_sentence:
            texts = corpora.map(lambda corpus: [sentence.words for sentence in corpus.sentences])
            looked_up = baselines.bag_of_words(target, texts.train, texts.test)
        else:
            looked_up = baselines.word_lookup(target, words.train, words.test)
        scorer.baseline(target, "word lookup", looked_up)
        if target.known == 1:
            ledger.notes.append(f"{target.name}: train has one class only, {target.classes[0]}.")
        ledger.notes += target.notes_on_unseen()
        if unscored := int((target.labels.test == UNSCORED).sum()):
            note = f"{unscored:,} of {len(sentence_of_row):,} test labels are neutral and left out."
            ledger.notes.append(f"{target.name}: {note}")
    for target, task in zip(targets, tasks, strict=False):
        layer = chosen[target.name].layer
        scorer.probes(task, "control task", fits, name=target.name, layer=layer)
    controls.run(scorer, features, targets, probing, chosen)
    ledger.details["breakdowns"] = {
        target.name: _breakdowns(target, chosen[target.name], lengths, is_by_sentence)
        for target in targets
    }
    return chosen


def _breakdowns(
    target: Target, chosen: Chosen, lengths: scoring.Ints, is_by_sentence: bool
) -> dict[str, Any]:
    labels = target.labels.test.numpy()
    seeds = [scoring.class_scores(one, labels, len(target.classes)) for one in chosen.predicted]
    means = {
        name: np.mean([own[name] for own in seeds], 0) for name in ("precision", "recall", "f1")
    }
    by_class = [
        {"class": name, "count": int(count), **{key: float(own[i]) for key, own in means.items()}}
        for i, (name, count) in enumerate(zip(target.classes, seeds[0]["support"], strict=True))
        if count
    ]

    def binned(values: scoring.Ints, firsts: Sequence[int]) -> list[dict[str, Any]]:
        tally = scoring.accuracy(chosen.predicted, labels, np.digitize(values, firsts) - 1)
        lasts = [f"-{n - 1}" * (n - 1 > f) for f, n in itertools.pairwise(firsts)] + ["+"]
        return [
            {
                "bin": f"{first}{last}",
                "from": first,
                "count": int(count),
                "accuracy": earned / count,
            }
            for first, last, earned, count in zip(
                firsts, lasts, tally.earned.tolist(), tally.possible.tolist(), strict=False
            )
            if count
        ]

    if is_by_sentence:
        return {"class": by_class, "length": binned(lengths, _LENGTHS)}
    positions = np.concatenate([np.arange(1, length + 1) for length in lengths])
    return {
        "class": by_class,
        "position": binned(positions, _POSITIONS),
        "length": binned(lengths.repeat(lengths), _LENGTHS),
    }
