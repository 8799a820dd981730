"""What the studies of words and of whole texts share."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from probes._common.devices import resolve_device
from probes._common.errors import check_at_least, check_choice
from probes._common.progress import with_progress
from probes.corpus import Splits
from probes.features.activations import Features
from probes.features.options import FeatureSettings, Model, ProbeKind
from probes.methods import mdl
from probes.methods.classifiers import PROTOCOLS, Network, ProbeTrainer, ProtocolName
from probes.methods.labels import Target
from probes.methods.rows import Rows
from probes.metrics import Ints, accuracy, class_scores
from probes.results import MODEL, ResultBuilder, Score

_GROUP_BYTES = 2.5e9  # of features that are mapped at once
_POSITIONS = (1, 2, 3, 6, 11, 21, 31)  # the first of each bin
_LENGTHS = (1, 6, 11, 16, 21, 31, 41, 101, 301, 1001)


@dataclass(frozen=True)
class Probing:
    """What is probed, and how."""

    model: Model
    options: FeatureSettings
    protocol: ProtocolName
    probe: ProbeKind
    seeds: int | None

    def __post_init__(self) -> None:
        check_choice("protocol", self.protocol, PROTOCOLS)
        check_choice("probe", self.probe, get_args(ProbeKind))
        check_at_least(1, seeds=1 if self.seeds is None else self.seeds)
        resolve_device(self.options.device)

    @property
    def network(self) -> Network:
        return "mlp" if self.probe == "mlp" else "linear"

    def seeds_from(self, first: int) -> range:
        return range(first, first + (self.seeds or PROTOCOLS[self.protocol].seeds))

    def trainer(self, layers: Mapping[int, Splits[Rows]]) -> ProbeTrainer:
        device = resolve_device(self.options.device)
        return ProbeTrainer(layers, PROTOCOLS[self.protocol], self.network, device)

    def together(self, targets: Sequence[Target]) -> list[Sequence[Target]]:
        """Targets that train together. A hidden layer serves one."""
        return [[target] for target in targets] if self.probe == "mlp" else [targets]

    def layer_groups(self, features: Features) -> list[list[int]]:
        """Layers that train together. A hidden layer is work enough alone."""
        layer_bytes = sum(rows.nbytes for rows in features.layer(features.layers[0]))
        size = 1 if self.probe == "mlp" else max(1, int(_GROUP_BYTES // layer_bytes))
        count = -(-len(features.layers) // size)
        return [part.tolist() for part in np.array_split(features.layers, count)]


def add_description_length(
    run: ResultBuilder,
    probing: Probing,
    features: Features,
    targets: Sequence[Target],
    best_layers: Mapping[str, int],
) -> None:
    """Compression is the uniform code's length over the online code's."""
    train = features.corpora.train
    lengths = [1] * len(train.sentences) if features.options.whole_sentences else train.lengths

    def fit(layers: Mapping[int, Splits[Rows]], some: Sequence[Target]) -> mdl.Fitted:
        trainer = probing.trainer(layers)
        fits = (trainer.fit(own, run.seed) for own in probing.together(some))
        return {key: fit for own in fits for key, fit in own.items()}

    bits: dict[tuple[int, str], float] = {}
    groups = probing.layer_groups(features)
    for group in with_progress("Description length", groups, len(features.layers), len):
        layers = {number: features.layer(number) for number in group}
        bits |= mdl.online_bits(layers, targets, lengths, fit, run.seed)
    for target in (target for target in targets if target.known > 1):
        uniform = mdl.uniform_bits(target, target.labels.train)
        costs = [(MODEL, layer, bits[layer, target.name]) for layer in features.layers]
        for condition, layer, cost in [("majority", None, mdl.prior_bits(target)), *costs]:
            is_selected = layer in (None, best_layers[target.name])
            run.scores += [
                Score(target.name, metric, condition, value, layer, selected=is_selected)
                for metric, value in (("compression", uniform / cost), ("kbits", cost / 1000))
            ]


def breakdown(target: Target, predicted: Ints, features: Features) -> dict[str, Any]:
    """Test scores by class, by sentence length, and by a word's position."""
    gold, lengths = target.labels.test.numpy(), np.array(features.corpora.test.lengths)
    seeds = [class_scores(one, gold, len(target.classes)) for one in predicted]
    means = {k: np.mean([own[k] for own in seeds], 0) for k in ("precision", "recall", "f1")}
    by_class = [
        {"class": name, "count": int(count), **{k: float(own[i]) for k, own in means.items()}}
        for i, (name, count) in enumerate(zip(target.classes, seeds[0]["support"], strict=True))
        if count
    ]

    def binned(values: Ints, firsts: Sequence[int]) -> list[dict[str, Any]]:
        counts = accuracy(predicted, gold, np.digitize(values, firsts) - 1)
        lasts = [f"-{n - 1}" * (n - 1 > f) for f, n in itertools.pairwise(firsts)] + ["+"]
        credit = counts.earned.tolist(), counts.possible.tolist()
        return [
            {"bin": f"{first}{last}", "from": first, "count": int(n), "accuracy": right / n}
            for first, last, right, n in zip(firsts, lasts, *credit, strict=False)
            if n
        ]

    if features.options.whole_sentences:
        return {"class": by_class, "length": binned(lengths, _LENGTHS)}
    positions = np.concatenate([np.arange(1, length + 1) for length in lengths])
    by_length = binned(lengths.repeat(lengths), _LENGTHS[:7])
    return {"class": by_class, "length": by_length, "position": binned(positions, _POSITIONS)}
