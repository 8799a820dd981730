"""The data that `classify` was given, in whichever way, as three splits and any second set."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from probes._common.errors import InputError
from probes.corpus import Corpus, Splits
from probes.methods.labels import strata
from probes.readers.corpora import check_splits, hold_out, read_corpus, read_splits
from probes.readers.records import Columns, Data, Labelled, is_file
from probes.readers.splitting import split_corpus
from probes.results import ResultBuilder


class Sources(NamedTuple):
    train: Data | None
    dev: Data | None
    test: Data | None
    data: Data | None
    labels: Any


def read_sources(
    run: ResultBuilder, sources: Sources, columns: Columns, *, is_numeric: bool
) -> tuple[Splits[Corpus], Corpus | None]:
    """Adds the reader's notes to `run`, and where the labelled file is, for `steer`."""
    train, dev, test, data, labels = sources
    if data is None and dev is None and test is None:
        train, data = None, train
    first = train if data is None else data
    given = [own is not None for own in (train, dev, test)]
    if any(given[:2]) if data is not None else not all(given):
        raise InputError(
            "Give --data, which is split here, and perhaps --test for a second data set. "
            "Or give your own splits: all of --train, --dev and --test."
        )
    options: dict[str, Any] = {"label": columns.label, "text_column": columns.text}
    if is_file(first):
        run.details["labelled"] = {"file": os.path.abspath(str(first)), **options}
    options["chat"], keep_overlap = columns.chat, run.settings["keep_overlap"]
    if data is None:
        if columns.group or labels is not None:
            raise InputError("--group-by and labels= go with --data, which is split here.")
        corpora, run.notes = read_splits(Splits(train, dev, test), keep_overlap, **options)
        run.notes += _on_forms(corpora)
        return corpora, None
    if labels is not None and is_file(data):
        raise InputError("labels= goes with a list. Name a file's column of labels with label=.")
    rows = data if labels is None else Labelled(data, labels)
    whole = read_corpus(rows, group_by=columns.group, **options)
    corpora, notes = split_corpus(whole, strata(whole, is_numeric), run.seed)
    run.notes = [*notes, *check_splits({"data": whole}, keep_overlap)[1], *_on_forms(corpora)]
    run.settings["group_by"] = columns.group
    if test is None:
        return corpora, None
    if whole.format == "conllu":
        raise InputError("A second set is for labelled texts. Give --train, --dev and --test.")
    test = list(test) if isinstance(test, Iterator) else test  # it may be read twice
    second = read_corpus(test, name="test", **options)
    if whole.form == "chats" and second.format == "table" and second.form != "chats":
        run.notes.append(f"{second.title} holds {second.form}, which are read as chats.")
        options["chat"] = True  # as the saved probe reads them
        second = read_corpus(test, name="test", **options)
    second, notes = hold_out(second, corpora, keep_overlap)
    run.notes += [own for own in notes if own not in run.notes]
    if second.form != whole.form:
        run.notes.append(f"{second.title} holds {second.form}, and {whole.title} {whole.form}.")
    return corpora, second


def _on_forms(corpora: Splits[Corpus]) -> list[str]:
    counts = Counter(own.form for corpus in corpora for own in corpus.sentences)
    listed = " and ".join(f"{count:,} {form}" for form, count in counts.most_common())
    note = f"The rows are {listed}, which the model gets in different forms."
    return [f"{note} --chat makes each a chat."] * (len(counts) > 1)
