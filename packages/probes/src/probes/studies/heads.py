"""Which attention heads follow which dependency relations?"""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probes._common.errors import InputError, check_at_least
from probes._common.files import PathLike
from probes._common.output import optional_folder
from probes.features import attention, pieces
from probes.features.loading import dtype_name
from probes.features.network import Network
from probes.features.options import Dtype, Extraction, Feed, Model
from probes.features.sources import require_network
from probes.method.attention import DIRECTIONS, OFFSETS, Arcs
from probes.method.scoring import Tally
from probes.readers.corpora import check_splits, read_corpus, require_trees
from probes.reports.publishing import publish
from probes.results import MODEL, RESULT_FILES, Result
from probes.studies.example import awkwardness, is_drawable
from probes.studies.ledger import Ledger, described

ALL = "all arcs"
_DRAWN = 6  # relations whose best head is drawn on a sentence


def heads(
    model: Model,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike | None = None,
    min_arcs: int = 100,
    dtype: Dtype = "auto",
    feed: Feed = "auto",
    skip_long: bool = False,
    keep_overlap: bool = False,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Result:
    """For each relation with `min_arcs` arcs in dev, choose a head there and score it on test."""
    options = Extraction.of({"dtype": dtype, "feed": feed, "skip_long": skip_long})
    check_at_least(1, min_arcs=min_arcs)
    check_at_least(0, seed=seed)
    inputs = (model, dev, test)
    with optional_folder(out, "heads", RESULT_FILES, inputs=inputs, overwrite=overwrite) as folder:
        ledger = Ledger(seed)
        corpora = {"dev": read_corpus(dev), "test": read_corpus(test)}
        corpora, ledger.notes = check_splits(corpora, keep_overlap=keep_overlap)
        require_trees(*corpora.values(), dependencies=True)
        network = Network(require_network(model, "heads"), dtype, device)
        encoded = {}
        for split, corpus in corpora.items():
            corpora[split], encoded[split], notes = pieces.admit(network, corpus, options)
            ledger.notes += notes
            if max(corpora[split].lengths) < 2:
                raise InputError(f"{corpus.path} has no sentence of two words or more, so no arc.")
        choices = [
            attention.attended_words(network, own, f"Attention on {s}")
            for s, own in encoded.items()
        ]
        arcs = [Arcs.of(corpus.sentences) for corpus in corpora.values()]
        counts = Counter(arcs[0].relation.tolist())
        common = [
            name for name, n in counts.most_common() if n >= min_arcs and name in arcs[1].relation
        ]
        if rare := len(counts) - len(common):
            ledger.notes.append(
                f"{rare} relations have under {min_arcs:,} arcs in dev, or none in test. "
                f'They count only in "{ALL}"; lower --min-arcs to see them.'
            )
        sentences = corpora["test"].sentences
        found = {
            relation: _score(ledger, relation, arcs, choices, len(sentences), network.is_causal)
            for relation in (ALL, *common)
        }
        ledger.details["relations"] = found
        ledger.details["examples"] = []
        gains = {name: found[name]["dev gain"] for name in common if name != "punct"}
        for relation in sorted(gains, key=lambda name: -gains[name])[:_DRAWN]:
            holders = arcs[1].sentence[arcs[1].relation == relation].tolist()
            index = min(holders, key=lambda i: awkwardness(sentences[i]))
            sentence, head = sentences[index], found[relation]
            if not is_drawable(sentence, ledger.notes):
                continue
            maps = attention.word_maps(network, [encoded["test"][index]])[0]
            named = zip(sentence.parents, sentence.columns["deprel"], strict=True)
            pairs = [
                (word, top) for word, (top, own) in enumerate(named) if own == relation and top >= 0
            ]
            ledger.details["examples"].append(
                {
                    "relation": relation,
                    "words": sentence.words,
                    "arcs": [p if head["direction"] == DIRECTIONS[0] else p[::-1] for p in pairs],
                    "attention": maps[head["layer"] - 1, head["head"] - 1]
                    .double()
                    .round(decimals=3)
                    .tolist(),
                }
            )
        settings = {
            "min_arcs": min_arcs,
            "keep_overlap": keep_overlap,
            "weights": network.weights_digest(),
            "dtype": dtype_name(network.dtype),
            "feed": options.feed,
            "causal": network.is_causal,
        }
        return publish(ledger.result("heads", network.name, described(corpora), settings), folder)


def _score(
    ledger: Ledger,
    relation: str,
    arcs: list[Arcs],
    choices: list[NDArray[np.int16]],
    sentences: int,
    is_causal: bool,
) -> dict[str, Any]:
    """`arcs` and `choices` are dev's, then test's. Layers and heads count from 1."""
    on_dev, on_test = ((own.relation == relation) | (relation == ALL) for own in arcs)
    dev, test = arcs[0].hits(choices[0], on_dev).mean(-1), arcs[1].hits(choices[1], on_test)
    sentence = arcs[1].sentence[on_test]

    def tally(hits: NDArray[np.bool_], counted: NDArray[np.bool_]) -> Tally:
        earned, possible = (np.bincount(sentence, w, sentences) for w in (hits & counted, counted))
        return Tally(earned.astype(float), possible.astype(float))

    every = np.ones(len(sentence), bool)
    best = np.unravel_index(dev.argmax(), dev.shape)
    for layer in range(dev.shape[1]):
        direction, head = np.unravel_index(dev[:, layer].argmax(), dev[:, layer].shape)
        place = best if layer == best[1] else (direction, layer, head)
        variant = f"head {layer + 1}-{place[2] + 1}, {DIRECTIONS[place[0]]}"
        fields = {"layer": layer + 1, "variant": variant, "selected": bool(layer == best[1])}
        ledger.add(
            relation, "accuracy", MODEL, tally(test[place], every), dev=float(dev[place]), **fields
        )
    offsets = arcs[0].offset_hits(on_dev).mean(-1)
    by_offset = arcs[1].offset_hits(on_test)[offsets.argmax()]
    offset = f"{OFFSETS[offsets.argmax()]:+d}"
    ledger.add(
        relation,
        "accuracy",
        "offset",
        tally(by_offset, every),
        variant=offset,
        dev=float(offsets.max()),
    )
    visible = arcs[1].visible(int(best[0]))[on_test] if is_causal else every
    if is_causal:
        metric = "accuracy on visible arcs"
        ledger.add(relation, metric, MODEL, tally(test[best], visible), layer=int(best[1]) + 1)
        ledger.add(relation, metric, "offset", tally(by_offset, visible), variant=offset)
    ledger.arrays[f"{relation} by head"] = test.mean(-1).astype(np.float32)
    return {
        "layer": int(best[1]) + 1,
        "head": int(best[2]) + 1,
        "direction": DIRECTIONS[best[0]],
        "arcs": len(sentence),
        "hidden arcs": int((~visible).sum()),
        "dev gain": float(dev.max() - offsets.max()),
    }
