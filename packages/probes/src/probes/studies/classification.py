"""`ancestors`, and `classify` on words: a probe on every layer, with baselines and controls."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from probes._common.errors import InputError
from probes._common.progress import progress_bar
from probes.corpus import Corpus, Sentence, Splits, choose_example, is_drawable
from probes.features.activations import Controls, Features, load_features
from probes.methods import labels
from probes.methods.classifiers import Fit
from probes.methods.controls import baselines, control_task
from probes.methods.labels import Target
from probes.methods.leace import Erased, LanguageModelLoss, fit_erasers
from probes.methods.rows import Rows
from probes.metrics import UNSCORED, Floats, Ints
from probes.readers.corpora import require_trees
from probes.results import MODEL, Result, ResultBuilder
from probes.studies.probing import Probing, add_description_length, breakdown

Fits = dict[tuple[int, str], list[Fit]]  # by layer and target, one for each seed


class AncestorTask(NamedTuple):
    levels: Sequence[str]
    label: str | None
    binary: bool
    example: int | None


def classify(
    run: ResultBuilder,
    probing: Probing,
    corpora: Splits[Corpus],
    controls: Controls,
    label: str | None,
) -> Result:
    _check_probe(probing)
    labels.check_word_label(corpora, name := label or "upos")
    features = load_features(probing.model, corpora, probing.options)
    target = Target.of(name, features.corpora.map(partial(labels.word_labels, name=name)))
    _Study(run, probing, features, [target]).score(controls)
    return run.build(features.name, unit="word", label=name)


def ancestors(
    run: ResultBuilder,
    probing: Probing,
    corpora: Splits[Corpus],
    controls: Controls,
    task: AncestorTask,
) -> Result:
    _check_probe(probing)
    levels, label, binary, example = task
    if not (levels := list({level: labels.height_of(level) for level in levels})):
        raise InputError("Name at least one level, such as leaf, parent1 or root.")
    require_trees(*corpora)
    kind, path = corpora.train.format, corpora.train.path
    if binary and kind != "sentiment":
        raise InputError(f"--binary needs sentiment labels 0 to 4, and {path} has others.")
    if label and kind != "conllu":
        raise InputError(f"--label chooses a CoNLL-U column, and {path} has bracketed trees.")
    if kind == "conllu":
        labels.check_word_label(corpora, label := label or "upos")
    choose_example(corpora.test, example)

    def node_labels(sentence: Sentence) -> Sequence[str]:
        if kind == "sentiment":
            names = labels.BINARY if binary else labels.SENTIMENT
            return [names.get(own, "neutral") for own in sentence.labels]
        return labels.column_labels(sentence, label) if label else sentence.labels

    def level_labels(corpus: Corpus, level: str) -> list[str | None]:
        found = (labels.ancestor_labels(s, node_labels(s), level) for s in corpus.sentences)
        return [None if binary and one == "neutral" else one for own in found for one in own]

    features = load_features(probing.model, corpora, probing.options)
    kept = features.corpora
    index = choose_example(corpora.test, example, kept.test)
    targets = [Target.of(own, Splits(*(level_labels(c, own) for c in kept))) for own in levels]
    predicted = _Study(run, probing, features, targets).score(controls)
    sentence, first = kept.test.sentences[index], sum(kept.test.lengths[:index])
    rows = slice(first, first + len(sentence.words))
    if is_drawable(sentence, run.notes):
        run.details["example"] = {
            "line": sentence.line,
            "words": sentence.words,
            "parents": sentence.parents,
            "labels": node_labels(sentence),
            "gold": {t.name: t.names(t.labels.test[rows]) for t in targets},
            "predicted": {t.name: t.names(predicted[t.name][0, rows]) for t in targets},
        }
    return run.build(features.name, levels=levels, binary=binary, label=label)


def _check_probe(probing: Probing) -> None:
    if probing.probe != probing.network:
        raise InputError(f"The {probing.probe} probe is for whole texts. Words take linear or mlp.")


class _Study:
    """Trains probes for some targets, and adds their scores to the run."""

    def __init__(
        self, run: ResultBuilder, probing: Probing, features: Features, targets: Sequence[Target]
    ) -> None:
        self.run, self.probing, self.features, self.targets = run, probing, features, targets
        self.seeds = probing.seeds_from(run.seed)
        lengths = features.corpora.test.lengths
        self.sentence_of_row = np.arange(len(lengths)).repeat(lengths)
        self.best_layers: dict[str, int] = {}

    def score(self, controls: Controls) -> dict[str, Ints]:
        """Returns each target's test predictions at its best layer: [seeds, rows]."""
        run, corpora, targets = self.run, self.features.corpora, self.targets
        run.notes += self.features.notes
        tasks = []
        if "control-task" in controls.names:
            words = corpora.map(lambda corpus: corpus.words)
            tasks = [control_task(target, words, run.seed) for target in targets]
        fits, predicted = self._fit_layers(self.features, [*targets, *tasks], "Training probes"), {}
        for target in targets:
            self.best_layers[target.name], predicted[target.name] = self._add(target, MODEL, fits)
        for target in targets:
            self._add_baselines(target)
        for target, task in zip(targets, tasks, strict=False):
            self._add(task, "control task", fits, control_of=target.name)
        for condition, other in controls.features(self.features, run.seed):
            fits = self._fit_layers(other, targets, f"Probing {condition}")
            run.notes += other.notes
            for target in targets:
                self._add(target, condition, fits)
        if "description-length" in controls.names:
            add_description_length(run, self.probing, self.features, targets, self.best_layers)
        if "erasure" in controls.names:
            self._add_erasure()
        run.details["breakdowns"] = {
            t.name: breakdown(t, predicted[t.name], self.features) for t in targets
        }
        run.describe(corpora._asdict())
        run.settings |= {"format": corpora.train.format, "protocol": self.probing.protocol}
        run.settings |= {"probe": self.probing.probe, "seeds": len(self.seeds)}
        run.settings |= controls.settings() | self.features.settings()
        return predicted

    def _fit_layers(self, features: Features, targets: Sequence[Target], label: str) -> Fits:
        fits: Fits = {}
        with progress_bar(label, len(features.layers) * len(targets) * len(self.seeds)) as advance:
            for group in self.probing.layer_groups(features):
                layers = {number: features.layer(number) for number in group}
                fits |= self._fit(layers, targets, self.seeds, advance)
        return fits

    def _fit(
        self,
        layers: Mapping[int, Splits[Rows]],
        targets: Sequence[Target],
        seeds: range,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Fits:
        trainer, together = self.probing.trainer(layers), self.probing.together(targets)
        fits: Fits = defaultdict(list)
        for some, seed in itertools.product(together, seeds):
            for key, fit in trainer.fit(some, seed).items():
                fits[key].append(fit)
            advance(len(layers) * len(some))
        return fits

    def _add(
        self, target: Target, condition: str, fits: Fits, control_of: str | None = None
    ) -> tuple[int, Ints]:
        """Score every layer. Returns the best, and its predictions.

        A control task is scored under its real task's name, and at that task's best layer.
        """
        own = {layer: seeds for (layer, name), seeds in fits.items() if name == target.name}
        dev = {n: _accuracies([fit.dev for fit in own[n]], target.labels.dev) for n in own}
        test = {n: _accuracies([fit.test for fit in own[n]], target.labels.test) for n in own}
        on_test = self.probing.protocol == "thesis"  # which takes the best seed and layer there
        best = max(own, key=lambda n: test[n].max() if on_test else dev[n].mean())
        best = self.best_layers[control_of] if control_of else best
        name = control_of or target.name
        gold = target.labels.test.numpy(), self.sentence_of_row
        for layer, seeds in own.items():
            counted = [seeds[test[layer].argmax()]] if on_test else seeds
            predicted = torch.stack([fit.test for fit in counted]).long().numpy()
            fields: dict[str, Any] = {
                "layer": layer,
                "selected": layer == best,
                "spread": float(test[layer].std(ddof=1)) if len(seeds) > 1 else None,
                "dev": float(dev[layer].mean()),
                "steps": max(fit.steps for fit in seeds),
            }
            self.run.add_predictions(name, condition, predicted, *gold, **fields)
            if layer == best:
                at_best = predicted
        if short := sum(not fit.converged for seeds in own.values() for fit in seeds):
            note = f"{short} probes were still improving when training ended."
            self.run.notes.append(f"{name}, {condition}: {note}")
        return best, at_best

    def _add_baselines(self, target: Target) -> None:
        run, gold = self.run, target.labels.test.numpy()
        guesses = baselines(target, self.features.corpora, by_sentence=False)
        for condition, predicted in guesses.items():
            run.add_predictions(target.name, condition, predicted, gold, self.sentence_of_row)
        if target.known == 1:
            run.notes.append(f"{target.name}: train has one class only, {target.classes[0]}.")
        run.notes += target.notes_on_unseen()
        if unscored := int((gold == UNSCORED).sum()):
            note = f"{unscored:,} of {len(gold):,} test labels are neutral and left out."
            run.notes.append(f"{target.name}: {note}")

    def _add_erasure(self) -> None:
        """At each target's best layer: probe again, and see what the model itself loses."""
        run, loss, conditions = self.run, None, ("concept erased", "random erasure")
        try:
            loss = LanguageModelLoss(self.features, run.seed)
        except InputError as error:
            run.notes.append(f"The language-modelling loss under erasure is not measured: {error}")
        with progress_bar("Erasing", len(self.targets) * len(conditions)) as advance:
            for target in self.targets:
                name, layer = target.name, self.best_layers[target.name]
                rows = self.features.layer(layer)
                erasers = fit_erasers(rows.train, target.labels.train, run.seed)
                if loss:
                    run.add(name, "own loss", MODEL, loss.intact, layer=layer)
                for condition, eraser in zip(conditions, erasers, strict=True):
                    erased: Splits[Rows] = Splits(*(Erased(own, eraser) for own in rows))
                    self._add(target, condition, self._fit({layer: erased}, [target], self.seeds))
                    if loss:
                        after = loss.with_edit(eraser, layer)
                        run.add(name, "own loss", condition, after, layer=layer)
                        run.add(name, "own loss rise", condition, after - loss.intact, layer=layer)
                    advance(1)


def _accuracies(predicted: Sequence[torch.Tensor], gold: torch.Tensor) -> Floats:
    scored = int((gold != UNSCORED).sum())
    return np.array([int((one == gold).sum()) / scored for one in predicted])
