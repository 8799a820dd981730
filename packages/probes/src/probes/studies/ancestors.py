"""Can one word's vector tell the labels of the nodes above it?"""

from collections.abc import Iterable, Sequence
from typing import Unpack

from probes._common.errors import InputError
from probes._common.files import PathLike
from probes._common.output import optional_folder
from probes.corpus import Corpus, Sentence, Splits
from probes.features.options import Extraction, FeatureOptions, Model
from probes.features.sources import load_features
from probes.method import targets as labelling
from probes.method.grid import Probe
from probes.method.targets import Target
from probes.readers.corpora import read_splits, require_trees
from probes.reports.publishing import publish
from probes.results import RESULT_FILES, Result
from probes.studies.controls import Control, Controls
from probes.studies.example import choose_example, is_drawable
from probes.studies.label_checks import check_word_label
from probes.studies.labelling import probe_targets
from probes.studies.ledger import Ledger, described
from probes.studies.probing import Probing, ProtocolName

LEVELS = ("leaf", "parent1", "parent2", "parent3", "root")


def ancestors(
    model: Model,
    train: PathLike,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike | None = None,
    protocol: ProtocolName = "default",
    probe: Probe = "linear",
    levels: Sequence[str] = LEVELS,
    binary: bool = False,
    label: str | None = None,
    function_tags: bool = False,
    controls: Iterable[Control] = (),
    vectors: PathLike | None = None,
    example: int | None = None,
    seeds: int | None = None,
    keep_overlap: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[FeatureOptions],
) -> Result:
    """Probe every layer for every level of ancestor in SST, bracketed trees or CoNLL-U.

    `binary` merges SST's classes and leaves out the neutral one. `label` is the CoNLL-U column or
    feature that labels a node, upos by default. `keep_overlap` also scores the dev and test
    sentences that an earlier split has, as published figures do.
    """
    published = {"pooling": "first", "feed": "words", "start_token": False}
    extraction = Extraction.of(options, **(published if protocol == "thesis" else {}))
    probing = Probing.of(protocol, probe, seeds, seed, extraction.device)
    heights = {level: labelling.height_of(level) for level in levels}
    if not heights:
        raise InputError("Name at least one level, such as leaf, parent1 or root.")
    inputs = (model, train, dev, test, vectors)
    with optional_folder(
        out, "ancestors", RESULT_FILES, inputs=inputs, overwrite=overwrite
    ) as folder:
        ledger = Ledger(seed)
        corpora, ledger.notes = read_splits(
            Splits(train, dev, test), function_tags=function_tags, keep_overlap=keep_overlap
        )
        require_trees(*corpora)
        kind = corpora.train.format
        if binary and kind != "sentiment":
            raise InputError(f"--binary needs sentiment labels 0 to 4, and {train} has others.")
        if label and kind != "conllu":
            raise InputError(f"--label chooses a CoNLL-U column, and {train} has bracketed trees.")
        if kind == "conllu":
            check_word_label(corpora, label := label or "upos")
        choose_example(corpora.test, example)
        asked = Controls.of(controls, vectors, model, corpora, extraction)

        def node_labels(sentence: Sentence) -> Sequence[str]:
            if kind == "sentiment":
                names = labelling.BINARY if binary else labelling.SENTIMENT
                return [names.get(own, "neutral") for own in sentence.labels]
            return labelling.column_labels(sentence, label) if label else sentence.labels

        def word_labels(corpus: Corpus, level: str) -> list[str | None]:
            found = (labelling.ancestor_labels(s, node_labels(s), level) for s in corpus.sentences)
            return [None if binary and one == "neutral" else one for own in found for one in own]

        features = load_features(model, corpora, extraction)
        index = choose_example(corpora.test, example, features.corpora.test)
        corpora = features.corpora
        ledger.notes += features.notes
        targets = [
            Target.of(own, Splits(*(word_labels(c, own) for c in corpora))) for own in heights
        ]
        chosen = probe_targets(ledger, features, targets, probing, asked)

        sentence, first = corpora.test.sentences[index], sum(corpora.test.lengths[:index])
        rows = slice(first, first + len(sentence.words))
        if is_drawable(sentence, ledger.notes):
            ledger.details["example"] = {
                "line": sentence.line,
                "words": sentence.words,
                "parents": sentence.parents,
                "labels": node_labels(sentence),
                "gold": {
                    t.name: [t.classes[i] if i >= 0 else None for i in t.labels.test[rows]]
                    for t in targets
                },
                "predicted": {
                    t.name: [t.classes[i] for i in chosen[t.name].predicted[0, rows]]
                    for t in targets
                },
            }
        settings = {
            "format": kind,
            "protocol": protocol,
            "probe": probe,
            "levels": list(heights),
            "binary": binary,
            "label": label,
            "function_tags": function_tags,
            "keep_overlap": keep_overlap,
            "seeds": len(probing.seeds),
            **asked.settings(),
            **features.settings(),
        }
        result = ledger.result("ancestors", features.name, described(corpora._asdict()), settings)
        return publish(result, folder)
