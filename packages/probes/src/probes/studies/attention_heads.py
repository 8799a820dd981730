"""`heads`: attention heads as classifiers of dependency relations (Clark et al. 2019)."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probes._common.errors import InputError, check_at_least
from probes._common.progress import progress_bar
from probes.corpus import Corpus, drawing_cost, is_drawable
from probes.features.activations import load_transformer
from probes.features.alignment import Tokenized, Tokens, batches, pooling_matrix, tokenize
from probes.features.models import TextModel, dtype_name
from probes.features.options import FeatureSettings, Model
from probes.metrics import Counts
from probes.readers.corpora import require_trees
from probes.results import MODEL, Result, ResultBuilder

DIRECTIONS = ("dependent to head", "head to dependent")
_ALL = "all arcs"
_OFFSETS = np.array(sorted((n for n in range(-10, 11) if n), key=abs))
_DRAWN = 6  # relations whose best head is drawn on a sentence
_BATCH_TOKENS = 512  # maps grow with the square of the length, and there is one for each head
_Mask = NDArray[np.bool_]


def heads(
    run: ResultBuilder,
    given: Model,
    options: FeatureSettings,
    corpora: dict[str, Corpus],
    min_arcs: int,
) -> Result:
    check_at_least(1, min_arcs=min_arcs)
    require_trees(*corpora.values(), dependencies=True)
    model = load_transformer(given, "heads", options)
    splits = {split: tokenize(model, corpus, options) for split, corpus in corpora.items()}
    for corpus, _, notes in splits.values():
        run.notes += notes
        if max(corpus.lengths) < 2:
            raise InputError(f"{corpus.path} has no sentence of two words or more, so no arc.")
    dev, test = (_Arcs(model, own, split) for split, own in splits.items())
    counts = Counter(dev.relation.tolist())
    common = [name for name, n in counts.most_common() if n >= min_arcs and name in test.relation]
    if rare := len(counts) - len(common):
        run.notes.append(
            f"{rare} relations have under {min_arcs:,} arcs in dev, or none in test. "
            f'They count only in "{_ALL}"; lower --min-arcs to see them.'
        )
    found = {name: _score(run, name, dev, test, model.is_causal) for name in (_ALL, *common)}
    drawn = sorted((n for n in common if n != "punct"), key=lambda n: -found[n]["dev gain"])
    examples = (_example(run, model, test, name, found[name]) for name in drawn[:_DRAWN])
    run.details |= {"relations": found, "examples": list(filter(None, examples))}
    run.describe({split: own.corpus for split, own in splits.items()})
    run.settings |= {"weights": model.weights_digest, "dtype": dtype_name(model.dtype)}
    return run.build(model.name, feed=options.feed, causal=model.is_causal)


def word_maps(model: TextModel, batch: Sequence[Tokens]) -> list[Tensor]:
    """Each sentence's [layers, heads, from, to]: the mean from a word's tokens, the sum to them.

    Special tokens belong to no word, and so drop out.
    """
    maps = model.attentions(torch.tensor([tokens.ids for tokens in batch]))
    means, sums = (pooling_matrix(batch, kind).to(maps.device) for kind in ("mean", "sum"))
    counts = [len(tokens.spans) for tokens in batch]
    return [(means[i, :n] @ maps[i] @ sums[i, :n].T).cpu() for i, n in enumerate(counts)]


def _most_attended(model: TextModel, encoded: Sequence[Tokens], label: str) -> NDArray[np.int16]:
    """[layers, heads, words of all sentences]: each word's choice among the others, or -1."""
    choices: dict[int, Tensor] = {}
    with progress_bar(label, sum(len(tokens.ids) for tokens in encoded)) as advance:
        for members in batches(encoded, _BATCH_TOKENS):
            batch = word_maps(model, [encoded[index] for index in members])
            for index, maps in zip(members, batch, strict=True):
                itself = torch.eye(maps.shape[-1], dtype=torch.bool)
                weights, words = maps.masked_fill(itself, 0).max(-1)
                choices[index] = words.where(weights > 0, -1).short()
            advance(len(members) * len(encoded[members[0]].ids))
    return torch.cat([choices[index] for index in range(len(encoded))], -1).numpy()


class _Arcs:
    """Every arc of a split, and where its words attend. Words are counted within a sentence."""

    def __init__(self, model: TextModel, split: Tokenized, name: str) -> None:
        self.sentences, self.encoded = split.corpus.sentences, split.encoded
        self._choices = _most_attended(model, split.encoded, f"Attention on {name}")
        places, relations = [], []
        for index, sentence in enumerate(self.sentences):
            for word, head in enumerate(sentence.parents):
                if head >= 0:
                    places.append((index, word, head))
                    relations.append(sentence.columns["deprel"][word])
        self.sentence, self.dependent, self.head = np.array(places, dtype=np.int64).T
        self.relation = np.array(relations)
        self._first_row = np.cumsum([0, *split.corpus.lengths])[self.sentence]

    def hits(self, chosen: _Mask) -> _Mask:
        """[direction, layer, head, chosen arcs]: whether one end attends most to the other."""
        dependent, head, first = self.dependent[chosen], self.head[chosen], self._first_row[chosen]
        upward = self._choices[..., first + dependent] == head
        return np.stack([upward, self._choices[..., first + head] == dependent])

    def offset_hits(self, chosen: _Mask) -> _Mask:
        """[offsets, chosen arcs]: whether the head lies that far from its dependent."""
        hits: _Mask = (self.head - self.dependent)[chosen] == _OFFSETS[:, None]
        return hits


def _score(
    run: ResultBuilder, relation: str, dev: _Arcs, test: _Arcs, is_causal: bool
) -> dict[str, Any]:
    """Choose a head and an offset on dev, and score them on test. Layers and heads count from 1."""
    in_dev, in_test = ((own.relation == relation) | (relation == _ALL) for own in (dev, test))
    on_dev, hits, sentence = dev.hits(in_dev).mean(-1), test.hits(in_test), test.sentence[in_test]

    def add(metric: str, condition: str, right: _Mask, counted: _Mask, **fields: Any) -> None:
        counts = Counts.of(sentence, right & counted, counted, len(test.sentences))
        run.add(relation, metric, condition, counts, **fields)

    visible = every = np.ones(len(sentence), bool)
    best = np.unravel_index(on_dev.argmax(), on_dev.shape)
    for layer in range(on_dev.shape[1]):
        direction, head = np.unravel_index(on_dev[:, layer].argmax(), on_dev[:, layer].shape)
        place = best if layer == best[1] else (direction, layer, head)
        variant = f"head {layer + 1}-{place[2] + 1}, {DIRECTIONS[place[0]]}"
        fields = {"layer": layer + 1, "variant": variant, "selected": bool(layer == best[1])}
        add("accuracy", MODEL, hits[place], every, dev=float(on_dev[place]), **fields)
    offsets = dev.offset_hits(in_dev).mean(-1)
    by_offset = test.offset_hits(in_test)[offsets.argmax()]
    offset = f"{_OFFSETS[offsets.argmax()]:+d}"
    add("accuracy", "offset", by_offset, every, variant=offset, dev=float(offsets.max()))
    if is_causal:  # a word can only attend to those before it
        visible = (test.head > test.dependent if best[0] else test.head < test.dependent)[in_test]
        add("accuracy on visible arcs", MODEL, hits[best], visible, layer=int(best[1]) + 1)
        add("accuracy on visible arcs", "offset", by_offset, visible, variant=offset)
    run.arrays[f"{relation} by head"] = hits.mean(-1).astype(np.float32)
    return {
        "layer": int(best[1]) + 1,
        "head": int(best[2]) + 1,
        "direction": DIRECTIONS[best[0]],
        "arcs": len(sentence),
        "hidden arcs": int((~visible).sum()),
        "dev gain": float(on_dev.max() - offsets.max()),
    }


def _example(
    run: ResultBuilder, model: TextModel, test: _Arcs, relation: str, best: dict[str, Any]
) -> dict[str, Any] | None:
    """The best head's attention map over a sentence that has the relation."""
    holders = test.sentence[test.relation == relation].tolist()
    index = min(holders, key=lambda own: drawing_cost(test.sentences[own]))
    if not is_drawable(test.sentences[index], run.notes):
        return None
    weights = word_maps(model, [test.encoded[index]])[0][best["layer"] - 1, best["head"] - 1]
    chosen = (test.sentence == index) & (test.relation == relation)
    arcs = zip(test.dependent[chosen].tolist(), test.head[chosen].tolist(), strict=True)
    return {
        "relation": relation,
        "words": test.sentences[index].words,
        "arcs": [arc if best["direction"] == DIRECTIONS[0] else arc[::-1] for arc in arcs],
        "attention": weights.double().round(decimals=3).tolist(),
    }
