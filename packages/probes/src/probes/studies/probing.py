"""Classifiers on every layer of some features, and their scores."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch

from probes._common.devices import resolve_device
from probes._common.errors import check_at_least, check_choice
from probes._common.progress import progress_bar
from probes.corpus import Splits
from probes.features.sources import Features
from probes.method import scoring
from probes.method.classifiers import Fit, Trainer
from probes.method.grid import PROTOCOLS, Probe
from probes.method.rows import Rows
from probes.method.scoring import Ints
from probes.method.targets import UNSCORED, Target
from probes.results import MACRO_F1, MODEL, Score
from probes.studies.ledger import Ledger

ProtocolName = Literal["default", "thesis"]
Fits = dict[tuple[int, str], list[Fit]]  # by layer and target, one for each seed
_GROUP_BYTES = 2.5e9  # of features that are mapped at once


@dataclass(frozen=True)
class Probing:
    protocol: ProtocolName
    probe: Probe
    seeds: range
    device: torch.device

    @classmethod
    def of(
        cls, protocol: ProtocolName, probe: Probe, seeds: int | None, seed: int, device: str
    ) -> "Probing":
        check_choice("protocol", protocol, PROTOCOLS)
        check_choice("probe", probe, get_args(Probe))
        count = PROTOCOLS[protocol].seeds if seeds is None else seeds
        check_at_least(1, seeds=count)
        check_at_least(0, seed=seed)
        return cls(protocol, probe, range(seed, seed + count), resolve_device(device, float64=True))

    @property
    def selects_on_test(self) -> bool:
        return self.protocol == "thesis"

    def groups(self, features: Features) -> list[list[int]]:
        """Layers that train together. A hidden layer is work enough alone."""
        layer_bytes = sum(rows.nbytes for rows in features.layer(features.layers[0]))
        size = 1 if self.probe == "mlp" else max(1, int(_GROUP_BYTES // layer_bytes))
        count = -(-len(features.layers) // size)
        return [part.tolist() for part in np.array_split(features.layers, count)]

    def fit(
        self,
        layers: Mapping[int, Splits[Rows]],
        targets: Sequence[Target],
        advance: Callable[[int], None] = lambda _: None,
    ) -> Fits:
        dtype = getattr(next(iter(layers.values())).train, "dtype", None)
        protocol = PROTOCOLS[self.protocol]
        trainer = Trainer(
            layers, protocol, self.probe, self.device, bfloat16=dtype == torch.bfloat16
        )
        together = [[target] for target in targets] if self.probe == "mlp" else [targets]
        fits: Fits = defaultdict(list)
        for some, seed in itertools.product(together, self.seeds):
            for key, fit in trainer.fit(some, seed).items():
                fits[key].append(fit)
            advance(len(layers) * len(some))
        return fits

    def fit_all(self, features: Features, targets: Sequence[Target], label: str) -> Fits:
        fits: Fits = {}
        with progress_bar(label, len(features.layers) * len(targets) * len(self.seeds)) as advance:
            for group in self.groups(features):
                fits |= self.fit({n: features.layer(n) for n in group}, targets, advance)
        return fits


@dataclass(frozen=True)
class Chosen:
    """A target's selected layer, and what its probes predict on test: [seeds, rows]."""

    layer: int
    predicted: Ints


@dataclass(frozen=True)
class Scorer:
    ledger: Ledger
    sentence_of_row: Ints
    selects_on_test: bool

    def baseline(self, target: Target, condition: str, predicted: torch.Tensor) -> None:
        labels, guesses = target.labels.test.numpy(), predicted.numpy()
        tally = scoring.accuracy(guesses[None], labels, self.sentence_of_row)
        self.ledger.add(target.name, "accuracy", condition, tally)
        self._macro_f1(target, target.name, condition, guesses[None])

    def probes(
        self,
        target: Target,
        condition: str,
        fits: Fits,
        *,
        name: str | None = None,
        layer: int | None = None,
    ) -> Chosen:
        """Score every layer, under `name` if that is not the target's, and select one."""
        own = {number: seeds for (number, key), seeds in fits.items() if key == target.name}
        dev = {n: _accuracies([fit.dev for fit in own[n]], target.labels.dev) for n in own}
        test = {n: _accuracies([fit.test for fit in own[n]], target.labels.test) for n in own}
        if layer is None:
            layer = max(own, key=lambda n: test[n].max() if self.selects_on_test else dev[n].mean())
        labels, name = target.labels.test.numpy(), name or target.name
        for number, predicted in self._counted(own, test):
            shared = {"layer": number, "selected": number == layer}
            self.ledger.add(
                name,
                "accuracy",
                condition,
                scoring.accuracy(predicted, labels, self.sentence_of_row),
                spread=float(test[number].std(ddof=1)) if len(own[number]) > 1 else None,
                dev=float(dev[number].mean()),
                steps=max(fit.steps for fit in own[number]),
                **shared,
            )
            self._macro_f1(target, name, condition, predicted, **shared)
        if short := sum(not fit.converged for seeds in own.values() for fit in seeds):
            self.ledger.notes.append(
                f"{name}, {condition}: {short} probes were still improving when training ended."
            )
        return Chosen(layer, next(self._counted({layer: own[layer]}, test))[1])

    def _macro_f1(
        self, target: Target, name: str, condition: str, predicted: Ints, **fields: Any
    ) -> None:
        """It is no sum over sentences, so `compare` needs the selected predictions themselves."""
        labels = target.labels.test.numpy()
        f1 = np.mean([scoring.macro_f1(one, labels, len(target.classes)) for one in predicted])
        self.ledger.scores.append(score := Score(name, MACRO_F1, condition, float(f1), **fields))
        if score.selected and condition == MODEL:
            rows = [self.sentence_of_row, labels, *predicted]
            self.ledger.arrays[score.key] = np.stack(rows, dtype=np.int32)

    def _counted(
        self, own: Mapping[int, list[Fit]], test: Mapping[int, scoring.Floats]
    ) -> Iterator[tuple[int, Ints]]:
        """The thesis counts each layer's best seed, and the default all of them."""
        for number, seeds in own.items():
            counted = [seeds[test[number].argmax()]] if self.selects_on_test else seeds
            yield number, torch.stack([fit.test for fit in counted]).long().numpy()


def _accuracies(predicted: Sequence[torch.Tensor], labels: torch.Tensor) -> scoring.Floats:
    scored = int((labels != UNSCORED).sum())
    return np.array([int((one == labels).sum()) / scored for one in predicted])
