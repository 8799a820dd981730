"""Is the dependency tree in the geometry of a layer's vectors?"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Unpack

import numpy as np
import torch
from torch import Tensor

from probes._common.devices import resolve_device
from probes._common.errors import InputError, check_at_least, check_choice
from probes._common.files import PathLike
from probes._common.output import optional_folder
from probes._common.progress import progress_bar
from probes.corpus import Corpus, Splits, is_punctuation
from probes.features.options import Extraction, FeatureOptions, Model
from probes.features.sources import Features, load_features
from probes.method import geometry, tree_scores
from probes.method.geometry import KINDS, Forest, Geometry, Kind
from probes.method.rows import moments
from probes.method.scoring import Floats, Tally
from probes.readers.corpora import read_splits, require_trees
from probes.reports.publishing import publish
from probes.results import MODEL, RESULT_FILES, Result
from probes.studies.controls import Controls
from probes.studies.example import choose_example, is_drawable
from probes.studies.ledger import Ledger, described


def structure(
    model: Model,
    train: PathLike,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike | None = None,
    ranks: Sequence[int] = (8, 32, 128),
    controls: Iterable[Literal["random-weights"]] = (),
    vectors: PathLike | None = None,
    example: int | None = None,
    keep_overlap: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[FeatureOptions],
) -> Result:
    """Fit the distance and depth probes to CoNLL-U trees.

    Every layer is probed at the largest of `ranks`, and the best layer on dev at the others.
    """
    extraction = Extraction.of(options)
    check_at_least(1, rank=min(ranks, default=0))
    check_at_least(0, seed=seed)
    inputs = (model, train, dev, test, vectors)
    with optional_folder(
        out, "structure", RESULT_FILES, inputs=inputs, overwrite=overwrite
    ) as folder:
        ledger = Ledger(seed)
        corpora, ledger.notes = read_splits(Splits(train, dev, test), keep_overlap=keep_overlap)
        require_trees(*corpora, dependencies=True)
        for corpus in corpora:
            if not any(mask.sum() > 1 for mask in _not_punctuation(corpus)):
                raise InputError(f"{corpus.path} has no sentence of two words or more, so no edge.")
            if not _tags_punctuation(corpus):
                ledger.notes.append(
                    f"No word is tagged PUNCT in {corpus.path.name}, so punctuation is told by the "
                    "relation punct, or by its characters if no word has that."
                )
        choose_example(corpora.test, example)
        asked = Controls.of(controls, vectors, model, corpora, extraction)
        for name in asked.names:
            check_choice("control of structure", name, ["random-weights"])

        features = load_features(model, corpora, extraction)
        index = choose_example(corpora.test, example, features.corpora.test)
        study = _Study(ledger, features.corpora)
        matrices = study.probe(features, MODEL, ranks)
        study.baselines()
        for condition, other in asked.other_features(features, ledger.seed):
            study.probe(other, condition, [max(ranks)])
        ledger.arrays |= {f"{kind} probe": matrix.numpy() for kind, (_, matrix) in matrices.items()}
        ledger.details["layers"] = {kind: layer for kind, (layer, _) in matrices.items()}
        if is_drawable(features.corpora.test.sentences[index], ledger.notes):
            ledger.details["example"] = study.example(features, matrices, index)
        settings = {
            "ranks": sorted(set(map(int, ranks))),
            "keep_overlap": keep_overlap,
            **asked.settings(),
            **features.settings(),
        }
        data = described(features.corpora._asdict())
        return publish(ledger.result("structure", features.name, data, settings), folder)


class _Study:
    def __init__(self, ledger: Ledger, corpora: Splits[Corpus]) -> None:
        self.ledger, self.corpora = ledger, corpora
        self.forests = corpora.map(lambda corpus: Forest([s.parents for s in corpus.sentences]))
        self.kept = corpora.map(_not_punctuation)

    def tallies(self, kind: Kind, predicted: Sequence[Floats], split: int) -> dict[str, Tally]:
        """The main metric first."""
        forest, kept = self.forests[split], self.kept[split]
        correlation = tree_scores.spearman(predicted, [own.numpy() for own in forest.gold[kind]])
        if kind == "distance":
            return {
                "UUAS": tree_scores.uuas(predicted, forest.parents, kept),
                "Spearman": correlation,
            }
        roots = tree_scores.root_accuracy(predicted, forest.parents, kept)
        return {"root accuracy": roots, "Spearman": correlation}

    def predict(
        self, features: Features, layer: int, matrix: Tensor, kind: Kind, split: int
    ) -> list[Floats]:
        rows, forest = features.layer(layer)[split], self.forests[split]
        return [own.numpy() for own in geometry.predict(matrix, rows, forest, kind)]

    def probe(
        self, features: Features, condition: str, ranks: Sequence[int]
    ) -> dict[Kind, tuple[int, Tensor]]:
        """Returns each kind's best layer and its probe."""
        self.ledger.notes += features.notes
        width = features.layer(features.layers[0]).train.shape[1]
        *lower, top = sorted({min(rank, width) for rank in ranks})
        best = {}
        total = len(KINDS) * (len(features.layers) + len(lower))
        with progress_bar(f"Training probes ({condition})", total) as advance:
            for kind in KINDS:
                runs = {}
                for layer in features.layers:
                    runs[layer, top] = self._run(features, layer, kind, top)
                    advance(1)
                chosen = max(
                    features.layers, key=lambda n: next(iter(runs[n, top][2].values())) or 0
                )
                for rank in lower:
                    runs[chosen, rank] = self._run(features, chosen, kind, rank)
                    advance(1)
                best[kind] = chosen, runs[chosen, top][0]
                for (layer, rank), (_, steps, dev, test) in runs.items():
                    fields = {"layer": layer, "variant": f"rank {rank}", "steps": steps}
                    for metric, tally in test.items():
                        is_best = (layer, rank) == (chosen, top)
                        self.ledger.add(
                            kind,
                            metric,
                            condition,
                            tally,
                            dev=dev[metric],
                            selected=is_best,
                            **fields,
                        )
        return best

    def _run(
        self, features: Features, layer: int, kind: Kind, rank: int
    ) -> tuple[Tensor, int, dict[str, float | None], dict[str, Tally]]:
        rows = features.layer(layer)
        dtype = torch.bfloat16 if rows.train.dtype == torch.bfloat16 else torch.float32
        scale, device = (
            torch.hypot(*moments(rows.train)),
            resolve_device(features.options.device, float64=True),
        )
        space = Geometry(rows[:2], self.forests[:2], scale, device, dtype)
        matrix, steps = space.fit(kind, rank, self.ledger.seed)
        dev, test = (
            self.tallies(kind, self.predict(features, layer, matrix, kind, split), split)
            for split in (1, 2)
        )
        return matrix, steps, {metric: tally.value for metric, tally in dev.items()}, test

    def baselines(self) -> None:
        train, _, test = self.corpora
        chains = [tree_scores.chain_distances(length) for length in test.lengths]
        depths = torch.cat(self.forests.train.gold["depth"]).numpy()
        looked_up = tree_scores.word_depths(train.words, depths, [s.words for s in test.sentences])
        guesses: list[tuple[Kind, str, Sequence[Floats]]] = [
            ("distance", "chain", chains),
            ("depth", "chain", [own[0] for own in chains]),
            ("depth", "word lookup", looked_up),
        ]
        for kind, condition, predicted in guesses:
            for metric, tally in self.tallies(kind, predicted, 2).items():
                self.ledger.add(kind, metric, condition, tally)
        counts = np.array([mask.sum() for mask in self.kept.test])
        outside = sum(length not in tree_scores.SPEARMAN_LENGTHS for length in test.lengths)
        if not outside and counts.min() > 1:
            return
        self.ledger.notes.append(
            f"Of {len(counts):,} test sentences, {test.lengths.count(1):,} have one word and "
            f"{(counts == 0).sum():,} are punctuation alone. UUAS cannot score the "
            f"{(counts < 2).sum():,} with under two words besides punctuation, nor Spearman the "
            f"{outside:,} outside 5 to 50 words."
        )

    def example(
        self, features: Features, matrices: dict[Kind, tuple[int, Tensor]], index: int
    ) -> dict[str, Any]:
        sentence, kept = self.corpora.test.sentences[index], self.kept.test[index]
        distances, depths = (self.predict(features, *matrices[k], k, 2)[index] for k in KINDS)
        return {
            "line": sentence.line,
            "words": sentence.words,
            "gold": [
                (w, h) for w, h in enumerate(sentence.parents) if h >= 0 and kept[w] and kept[h]
            ],
            "edges": tree_scores.spanning_tree(distances, kept),
            "depths": depths.tolist(),
        }


def _tags_punctuation(corpus: Corpus) -> bool:
    return any("PUNCT" in sentence.columns["upos"] for sentence in corpus.sentences)


def _not_punctuation(corpus: Corpus) -> list[tree_scores.Mask]:
    """Converted treebanks often have Penn's tags for UPOS, or none. Penn opens quotes with ``."""
    if _tags_punctuation(corpus):
        return [np.array(sentence.columns["upos"]) != "PUNCT" for sentence in corpus.sentences]
    masks = [np.array(sentence.columns["deprel"]) != "punct" for sentence in corpus.sentences]
    if not all(mask.all() for mask in masks):
        return masks
    return [np.array([not is_punctuation(w.strip("`")) for w in s.words]) for s in corpus.sentences]
