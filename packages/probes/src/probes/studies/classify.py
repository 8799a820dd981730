"""Which layers know a word's tag or feature, or a sentence's label?"""

from collections.abc import Iterable
from typing import Unpack

from probes._common.files import PathLike
from probes._common.output import optional_folder
from probes.corpus import Corpus, Splits
from probes.features.options import Extraction, FeatureOptions, Model
from probes.features.sources import load_features
from probes.method.grid import Probe
from probes.method.targets import Target, column_labels, sentence_labels
from probes.readers.corpora import read_splits
from probes.reports.publishing import publish
from probes.results import RESULT_FILES, Result
from probes.studies.controls import Control, Controls
from probes.studies.label_checks import check_sentence_labels, check_word_label
from probes.studies.labelling import probe_targets
from probes.studies.ledger import Ledger, described
from probes.studies.probing import Probing


def classify(
    model: Model,
    train: PathLike,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike | None = None,
    label: str | None = None,
    text_column: str | None = None,
    probe: Probe = "linear",
    controls: Iterable[Control] = (),
    vectors: PathLike | None = None,
    seeds: int | None = None,
    keep_overlap: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[FeatureOptions],
) -> Result:
    """Probe every layer for one label.

    In CoNLL-U, `label` is a column or a feature of each word, upos by default. In CSV or JSONL it
    is the column of each sentence's label. Bracketed trees give their root's label.
    """
    inputs = (model, train, dev, test, vectors)
    with optional_folder(
        out, "classify", RESULT_FILES, inputs=inputs, overwrite=overwrite
    ) as folder:
        probing = Probing.of("default", probe, seeds, seed, Extraction.of(options).device)
        ledger = Ledger(seed)
        files = Splits(train, dev, test)
        corpora, ledger.notes = read_splits(
            files, label=label, text_column=text_column, keep_overlap=keep_overlap
        )
        is_by_word = corpora.train.format == "conllu"
        name = label or ("upos" if is_by_word else "label")
        if is_by_word:
            check_word_label(corpora, name)
        else:
            check_sentence_labels(corpora, label)
        extraction = Extraction.of(options, whole_sentences=not is_by_word)
        asked = Controls.of(controls, vectors, model, corpora, extraction)

        def labels(corpus: Corpus) -> list[str]:
            if is_by_word:
                return [
                    one for sentence in corpus.sentences for one in column_labels(sentence, name)
                ]
            return sentence_labels(corpus)

        features = load_features(model, corpora, extraction)
        ledger.notes += features.notes
        probe_targets(
            ledger, features, [Target.of(name, features.corpora.map(labels))], probing, asked
        )
        settings = {
            "format": corpora.train.format,
            "unit": "word" if is_by_word else "sentence",
            "label": name,
            "protocol": "default",
            "probe": probe,
            "keep_overlap": keep_overlap,
            "seeds": len(probing.seeds),
            **asked.settings(),
            **features.settings(),
        }
        result = ledger.result(
            "classify", features.name, described(features.corpora._asdict()), settings
        )
        return publish(result, folder)
