"""The controls that are asked for by name."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from probes._common.errors import InputError, check_choice
from probes._common.files import PathLike
from probes._common.progress import progress_bar
from probes.corpus import Corpus, Splits
from probes.features import sources
from probes.features.options import Extraction, Model
from probes.features.own_loss import OwnLoss
from probes.features.sources import Features
from probes.method import codelength
from probes.method.classifiers import Fit
from probes.method.erasure import Erased, fit_erasers
from probes.method.rows import Rows
from probes.method.targets import Target
from probes.results import MODEL, Score
from probes.studies.probing import Chosen, Probing, Scorer

Control = Literal["random-weights", "control-task", "description-length", "erasure"]
ERASURES = ("concept erased", "random erasure")


@dataclass(frozen=True)
class Controls:
    names: tuple[str, ...]
    vectors: Path | None

    @classmethod
    def of(
        cls,
        names: Iterable[Control],
        vectors: PathLike | None,
        model: Model,
        corpora: Splits[Corpus],
        options: Extraction,
    ) -> "Controls":
        """Checked now, so that no mistake waits until the model has run."""
        chosen = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
        for name in chosen:
            check_choice("control", name, get_args(Control))
        if "random-weights" in chosen and sources.kind_of(model) != "network":
            raise InputError("The random-weights control needs a model, not vectors or arrays.")
        if "control-task" in chosen and options.whole_sentences:
            raise InputError(
                "A control task gives each word a label, so sentence labels have none."
            )
        if vectors is not None:
            sources.check_vectors(Path(vectors), corpora.train)
        return cls(chosen, None if vectors is None else Path(vectors))

    def settings(self) -> dict[str, object]:
        return {"controls": list(self.names), "vectors": self.vectors and str(self.vectors)}

    def other_features(self, features: Features, seed: int) -> Iterator[tuple[str, Features]]:
        """Features that stand in for the model's, by condition."""
        if self.vectors:
            options = dataclasses.replace(features.options, layers=None)
            yield "static vectors", sources.from_vectors(self.vectors, features.corpora, options)
        if "random-weights" in self.names and features.network:
            twin = features.network.randomised(seed)
            yield "random weights", sources.from_network(twin, features.corpora, features.options)

    def run(
        self,
        scorer: Scorer,
        features: Features,
        targets: Sequence[Target],
        probing: Probing,
        chosen: Mapping[str, Chosen],
    ) -> None:
        for condition, other in self.other_features(features, scorer.ledger.seed):
            fits = probing.fit_all(other, targets, f"Probing {condition}")
            scorer.ledger.notes += other.notes
            for target in targets:
                scorer.probes(target, condition, fits)
        if "description-length" in self.names:
            _describe(scorer, features, targets, probing, chosen)
        if "erasure" in self.names:
            _erase(scorer, features, targets, probing, chosen)


def _describe(
    scorer: Scorer,
    features: Features,
    targets: Sequence[Target],
    probing: Probing,
    chosen: Mapping[str, Chosen],
) -> None:
    """Compression is the uniform code's length over the online code's."""
    once = dataclasses.replace(probing, seeds=probing.seeds[:1])
    train = features.corpora.train
    lengths = [1] * len(train.sentences) if features.options.whole_sentences else train.lengths

    def fit(
        layers: Mapping[int, Splits[Rows]], some: Sequence[Target]
    ) -> dict[tuple[int, str], Fit]:
        return {key: seeds[0] for key, seeds in once.fit(layers, some).items()}

    bits: dict[tuple[int, str], float] = {}
    with progress_bar("Description length", len(features.layers)) as advance:
        for group in probing.groups(features):
            layers = {number: features.layer(number) for number in group}
            bits |= codelength.online_bits(layers, targets, lengths, fit, scorer.ledger.seed)
            advance(len(group))
    for target in (target for target in targets if target.known > 1):
        uniform = codelength.uniform_bits(target, target.labels.train)
        costs: list[tuple[str, int | None, float]] = [
            ("majority", None, codelength.prior_bits(target))
        ]
        costs += [(MODEL, layer, bits[layer, target.name]) for layer in features.layers]
        for condition, layer, cost in costs:
            is_selected = layer in (None, chosen[target.name].layer)
            scorer.ledger.scores += [
                Score(target.name, metric, condition, value, layer, selected=is_selected)
                for metric, value in (("compression", uniform / cost), ("kbits", cost / 1000))
            ]


def _erase(
    scorer: Scorer,
    features: Features,
    targets: Sequence[Target],
    probing: Probing,
    chosen: Mapping[str, Chosen],
) -> None:
    """At each target's selected layer: probe again, and see what the model itself loses."""
    ledger, own_loss = scorer.ledger, None
    try:
        own_loss = OwnLoss(features, ledger.seed)
    except InputError as error:
        ledger.notes.append(f"The model's own loss under erasure is not measured: {error}")
    with progress_bar("Erasing", len(targets) * len(ERASURES)) as advance:
        for target in targets:
            layer = chosen[target.name].layer
            rows = features.layer(layer)
            erasers = fit_erasers(rows.train, target.labels.train, ledger.seed)
            if own_loss:
                ledger.add(target.name, "own loss", MODEL, own_loss.intact, layer=layer)
            for condition, eraser in zip(ERASURES, erasers, strict=True):
                erased: Splits[Rows] = Splits(*(Erased(own, eraser) for own in rows))
                scorer.probes(target, condition, probing.fit({layer: erased}, [target]))
                if own_loss:
                    loss = own_loss.under(eraser, layer)
                    ledger.add(target.name, "own loss", condition, loss, layer=layer)
                    rise = loss - own_loss.intact
                    ledger.add(target.name, "own loss rise", condition, rise, layer=layer)
                advance(1)
