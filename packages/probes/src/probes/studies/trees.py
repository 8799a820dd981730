"""`structure` and `parse`: dependency trees in the geometry of a layer's vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from probes._common.devices import resolve_device
from probes._common.errors import InputError, check_at_least, check_choice
from probes._common.files import PathLike
from probes._common.progress import progress_bar
from probes.corpus import (
    MAX_WORDS,
    Corpus,
    Splits,
    choose_example,
    is_drawable,
    is_punctuation,
    split_text,
)
from probes.features.activations import (
    Controls,
    Features,
    load_features,
    load_transformer,
    word_vectors,
)
from probes.features.alignment import tokenize
from probes.features.options import FeatureSettings, Model
from probes.methods import structural
from probes.methods.structural import KINDS, GoldTrees, Kind, Mask, StructuralTrainer
from probes.metrics import Counts, Floats
from probes.readers.corpora import require_trees
from probes.results import MODEL, Result, ResultBuilder

_DEV, _TEST = 1, 2


def structure(
    run: ResultBuilder,
    model: Model,
    options: FeatureSettings,
    corpora: Splits[Corpus],
    controls: Controls,
    ranks: Sequence[int],
    example: int | None,
) -> Result:
    check_at_least(1, rank=min(ranks, default=0))
    for name in controls.names:
        check_choice("control of structure", name, ["random-weights"])
    require_trees(*corpora, dependencies=True)
    for corpus in corpora:
        if not any(mask.sum() > 1 for mask in _not_punctuation(corpus)):
            raise InputError(f"{corpus.path} has no sentence of two words or more, so no edge.")
        if not _tags_punctuation(corpus):
            run.notes.append(
                f"No word is tagged PUNCT in {corpus.path.name}, so punctuation is told by the "
                "relation punct, or by its characters if no word has that."
            )
    choose_example(corpora.test, example)

    features = load_features(model, corpora, options)
    index = choose_example(corpora.test, example, features.corpora.test)
    study = _Study(run, features.corpora)
    best = study.add_probes(features, MODEL, ranks)
    study.add_baselines()
    for condition, other in controls.features(features, run.seed):
        study.add_probes(other, condition, [max(ranks)])
    run.arrays |= {f"{kind} probe": probe.matrix.numpy() for kind, probe in best.items()}
    run.details["layers"] = {kind: probe.layer for kind, probe in best.items()}
    sentence, kept = features.corpora.test.sentences[index], study.kept.test[index]
    if is_drawable(sentence, run.notes):
        distances, depths = (study.predict(features, best[kind], _TEST)[index] for kind in KINDS)
        arcs = ((word, head) for word, head in enumerate(sentence.parents) if head >= 0)
        run.details["example"] = {
            "line": sentence.line,
            "words": sentence.words,
            "gold": [(word, head) for word, head in arcs if kept[word] and kept[head]],
            "edges": structural.spanning_tree(distances, kept),
            "depths": depths.tolist(),
        }
    run.describe(features.corpora._asdict())
    run.settings |= controls.settings() | features.settings()
    return run.build(features.name, ranks=sorted(set(map(int, ranks))))


class _Probe(NamedTuple):
    kind: Kind
    layer: int
    matrix: Tensor
    steps: int


class _Study:
    def __init__(self, run: ResultBuilder, corpora: Splits[Corpus]) -> None:
        self.run, self.corpora = run, corpora
        self.trees = corpora.map(lambda corpus: GoldTrees([s.parents for s in corpus.sentences]))
        self.kept = corpora.map(_not_punctuation)

    def add_probes(
        self, features: Features, condition: str, ranks: Sequence[int]
    ) -> dict[Kind, _Probe]:
        """Every layer at the top rank, and dev's best layer at the others. Returns the best."""
        self.run.notes += features.notes
        width = features.layer(features.layers[0]).train.shape[1]
        *lower, top = sorted({min(rank, width) for rank in ranks})
        device, best = resolve_device(features.options.device, float64=True), {}

        def fit(kind: Kind, layer: int, rank: int) -> tuple[_Probe, dict[str, Counts]]:
            trainer = StructuralTrainer(features.layer(layer)[:2], self.trees[:2], device)
            probe = _Probe(kind, layer, *trainer.fit(kind, rank, self.run.seed))
            advance(1)
            return probe, self._scores(kind, self.predict(features, probe, _DEV), _DEV)

        total = len(KINDS) * (len(features.layers) + len(lower))
        with progress_bar(f"Training probes ({condition})", total) as advance:
            for kind in KINDS:
                fits = [fit(kind, layer, top) for layer in features.layers]
                best[kind], _ = max(fits, key=lambda own: next(iter(own[1].values())).value or 0)
                fits += [fit(kind, best[kind].layer, rank) for rank in lower]
                for probe, dev in fits:
                    fields = {"layer": probe.layer, "variant": f"rank {probe.matrix.shape[1]}"}
                    fields |= {"steps": probe.steps, "selected": probe is best[kind]}
                    test = self._scores(kind, self.predict(features, probe, _TEST), _TEST)
                    for name, counts in test.items():
                        self.run.add(kind, name, condition, counts, dev=dev[name].value, **fields)
        return best

    def add_baselines(self) -> None:
        train, _, test = self.corpora
        chains = [structural.chain_distances(length) for length in test.lengths]
        depths = torch.cat(self.trees.train.gold["depth"]).numpy()
        guesses: list[tuple[Kind, str, Sequence[Floats]]] = [
            ("distance", "chain", chains),
            ("depth", "chain", [own[0] for own in chains]),
            ("depth", "word lookup", structural.word_depths(train.words, depths, test.texts)),
        ]
        for kind, condition, predicted in guesses:
            for metric, counts in self._scores(kind, predicted, _TEST).items():
                self.run.add(kind, metric, condition, counts)
        words = np.array([mask.sum() for mask in self.kept.test])
        outside = sum(length not in structural.SPEARMAN_LENGTHS for length in test.lengths)
        if outside or words.min() < 2:
            self.run.notes.append(
                f"Of {len(words):,} test sentences, {test.lengths.count(1):,} have one word and "
                f"{(words == 0).sum():,} are punctuation alone. UUAS cannot score the "
                f"{(words < 2).sum():,} with under two words besides punctuation, nor Spearman "
                f"the {outside:,} outside 5 to 50 words."
            )

    def predict(self, features: Features, probe: _Probe, split: int) -> list[Floats]:
        rows = features.layer(probe.layer)[split]
        return structural.predict(probe.matrix, rows, self.trees[split], probe.kind)

    def _scores(self, kind: Kind, predicted: Sequence[Floats], split: int) -> dict[str, Counts]:
        """The main metric first."""
        trees, kept = self.trees[split], self.kept[split]
        spearman = structural.spearman(predicted, [own.numpy() for own in trees.gold[kind]])
        if kind == "distance":
            return {"UUAS": structural.uuas(predicted, trees.parents, kept), "Spearman": spearman}
        roots = structural.root_accuracy(predicted, trees.parents, kept)
        return {"root accuracy": roots, "Spearman": spearman}


def _tags_punctuation(corpus: Corpus) -> bool:
    return any("PUNCT" in sentence.columns["upos"] for sentence in corpus.sentences)


def _not_punctuation(corpus: Corpus) -> list[Mask]:
    """Converted treebanks often have Penn's tags for UPOS, or none. Penn opens quotes with ``."""
    if _tags_punctuation(corpus):
        return [np.array(sentence.columns["upos"]) != "PUNCT" for sentence in corpus.sentences]
    masks = [np.array(sentence.columns["deprel"]) != "punct" for sentence in corpus.sentences]
    if not all(mask.all() for mask in masks):
        return masks
    return [np.array([not is_punctuation(w.strip("`")) for w in s.words]) for s in corpus.sentences]


@dataclass(frozen=True)
class Parse:
    """The tree that a structural probe finds in a sentence.

    Attributes:
        words: The sentence, split at spaces and outer punctuation.
        heads: Each word's head as in CoNLL-U: from 1, and 0 for the root. None for punctuation.
        depths: Each word's predicted depth.
    """

    words: list[str]
    heads: list[int | None]
    depths: list[float]


def parse(saved: Result, folder: PathLike, text: str, model: Model | None, device: str) -> Parse:
    settings = saved.settings
    if saved.command != "structure" or "tokenizer" not in settings:
        raise InputError(f"{folder} is not the --out of `probes structure` on a transformer.")
    sentence = split_text(" ".join(text.encode(errors="replace").decode().split()), 1)
    kept = np.array([not is_punctuation(word) for word in sentence.words])
    if not kept.any() or len(kept) > MAX_WORDS:
        raise InputError(f"Give a sentence of 1 to {MAX_WORDS} words. This has {int(kept.sum())}.")
    source = Path(settings["source"])
    if model is None and source.is_absolute() and not source.exists():
        raise InputError(f"{source} is gone. Say where the model is now with --model.")
    stored = {name: settings[name] for name in ("dtype", "pooling", "feed")}
    options = FeatureSettings(**stored, device=device)
    transformer = load_transformer(model or settings["source"], "parse", options)
    than = f"than the probe in {folder} was fitted to."
    if transformer.tokenizer_digest != settings["tokenizer"]:
        raise InputError(f"{transformer.name} has another tokenizer {than}")
    typed = Corpus(Path("The sentence"), "table", (sentence,))
    encoded = tokenize(transformer, typed, options).encoded
    if transformer.weights_digest != settings["weights"]:
        raise InputError(f"{transformer.name} has other weights {than}")
    layers = [saved.details["layers"][kind] for kind in KINDS]
    vectors = word_vectors(transformer, encoded, layers, options.pooling)
    for_distance, for_depth = (
        own.float() @ torch.tensor(saved.arrays[f"{kind} probe"])
        for own, kind in zip(vectors, KINDS, strict=True)
    )
    depths = for_depth.square().sum(1).numpy()
    edges = structural.spanning_tree(structural.squared_distances(for_distance).numpy(), kept)
    root = int(np.where(kept, depths, np.inf).argmin())
    return Parse(list(sentence.words), _heads(edges, root, len(kept)), depths.tolist())


def _heads(edges: list[tuple[int, int]], root: int, count: int) -> list[int | None]:
    """Direct the edges away from the root."""
    heads: list[int | None] = [None] * count
    heads[root], waiting = 0, [root]
    while waiting:
        head = waiting.pop()
        for word in (sum(edge) - head for edge in edges if head in edge):
            if heads[word] is None:
                heads[word] = head + 1
                waiting.append(word)
    return heads
