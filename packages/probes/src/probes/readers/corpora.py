"""Any file of sentences to a corpus, and three of them to splits that do not overlap."""

import dataclasses
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from probes._common.errors import InputError, at_line
from probes._common.files import PathLike
from probes._common.stored import FORMAT_VERSION
from probes._common.tables import SUFFIXES
from probes._common.text import read_lines, suffix_of
from probes.corpus import Corpus, Sentence, Splits, identity, node_depths
from probes.readers.brackets import COMMENTS, OPENERS, read_brackets
from probes.readers.conllu import is_plus, read_conllu
from probes.readers.records import Columns, Data, Labelled, is_file, name_of, read_rows

_CONLLU_ROW = re.compile(r"\s*(1(-\d+)?|0\.1)([ \t]+[^ \t]+){5}")
_JSON = re.compile(r"\{|\[\s*([{\[]|$)")
_NA = "NA"  # as R writes a missing value


def read_corpus(
    file: Data | Labelled,
    *,
    label: str | None = None,
    text_column: str | None = None,
    function_tags: bool = False,
    group_by: str | None = None,
    chat: bool = False,
    name: str = "data",
) -> Corpus:
    """A table is told by its name, and any other format by its content.

    `name` is what messages call data that is in memory.
    """
    path, columns = name_of(file, name), Columns(label, text_column, group_by, chat)
    is_table = not is_file(file) or suffix_of(path) in SUFFIXES
    lines = [] if is_table else treebank_lines(path)
    first = next((s for line in lines if (s := line.strip()) and not s.startswith(COMMENTS)), "")
    if is_table:
        corpus = _read_table(file, columns, name, None)
    elif not first:
        corpus = None
    elif first.startswith(OPENERS):
        corpus = read_brackets(path, lines, function_tags=function_tags)
    elif suffix_of(path) == ".conllu" or is_plus(lines) or _CONLLU_ROW.match(first):
        corpus = read_conllu(path, lines)
    else:
        corpus = _read_table(path, columns, name, ".json" if _JSON.match(first) else ".csv")
        if not corpus.sentences:
            raise InputError(f"{path} is not bracketed trees, CoNLL-U or a table with a header.")
    if corpus is None or not corpus.sentences:
        raise InputError(f"{path} holds no sentence.")
    if corpus.format != "table" and (group_by or chat):
        raise InputError(f"--group-by and --chat are for tables, and {path} is a treebank.")
    return corpus


def read_splits(
    files: Splits[Any], keep_overlap: bool = False, **options: Any
) -> tuple[Splits[Corpus], list[str]]:
    """The three files, read with `read_corpus`'s options and checked, and notes for the user."""
    corpora = {n: read_corpus(file, name=n, **options) for n, file in files._asdict().items()}
    checked, notes = check_splits(corpora, keep_overlap)
    return Splits(**checked), notes


def check_splits(
    corpora: Mapping[str, Corpus], keep_overlap: bool
) -> tuple[dict[str, Corpus], list[str]]:
    """Refuse splits that cannot be used together. Returns them held out, and notes for a reader."""
    notes = [
        f"{corpus.path.name}: {count:,} {what} left out."
        for corpus in corpora.values()
        for what, count in corpus.dropped.items()
    ]
    for one, other in itertools.pairwise(corpora.values()):
        if one.format != other.format:
            raise InputError(
                f"{one.path} is in the {one.format} format and {other.path} in the {other.format} "
                "format. Give splits of one data set."
            )
    trees = [s for own in corpora.values() if own.format == "sentiment" for s in own.sentences]
    if trees and not any({"3", "4"}.intersection(sentence.labels) for sentence in trees):
        notes.append(
            "No label is 3 or 4, but they are read on SST's scale: 0 is very negative, 1 is "
            "negative and 2 is neutral. If yours mean something else, write them as words."
        )
    held_out, on_overlap = _drop_overlap(corpora, keep=keep_overlap)
    return held_out, [*notes, *on_overlap, *_doubtful_labels(corpora.values())]


def hold_out(corpus: Corpus, seen: Splits[Corpus], keep_overlap: bool) -> tuple[Corpus, list[str]]:
    """A second data set without what train or dev has, and notes."""
    corpora = {"train": seen.train, "dev": seen.dev, "second set": corpus}
    held_out, notes = _drop_overlap(corpora, keep=keep_overlap)
    return held_out["second set"], [*notes, *_doubtful_labels([seen.train, corpus])]


def require_trees(*corpora: Corpus, dependencies: bool = False) -> None:
    for corpus in corpora:
        if corpus.format == "table" or (dependencies and corpus.format != "conllu"):
            wanted = "CoNLL-U" if dependencies else "bracketed trees or CoNLL-U"
            remedy = "classify" if corpus.format == "table" else "ancestors"
            raise InputError(
                f"{corpus.path} is in the {corpus.format} format, and this needs {wanted}. "
                f"`probes {remedy}` takes this file."
            )
        for sentence in corpus.sentences:
            if not sentence.parents:
                problem = "this sentence has no heads. `probes classify` takes such a file."
                raise at_line(corpus.path, sentence.line, problem)


def inspect(
    file: PathLike,
    *,
    label: str | None = None,
    text_column: str | None = None,
    function_tags: bool = False,
) -> dict[str, Any]:
    """Read a file as the studies would, and count what it holds.

    Args:
        file: Bracketed trees, CoNLL-U or a table.
        label: A table's column of labels, if it has no usual name.
        text_column: Its column of text, likewise.
        function_tags: Keep `NP-SBJ` apart from `NP` in bracketed trees.

    Returns:
        The format, and counts of sentences, words, labels, depths and what was left out.

    Raises:
        InputError: The file cannot be read.
    """
    corpus = read_corpus(file, label=label, text_column=text_column, function_tags=function_tags)
    sentences = corpus.sentences
    depths = Counter(depth for s in sentences for depth in node_depths(s.parents)[: len(s.words)])
    tagged = [sentence for sentence in sentences if sentence.columns]

    def counted(values: Any) -> dict[str, int]:
        return dict(sorted(Counter(values).items(), key=lambda pair: (-pair[1], pair[0])))

    return {
        "format_version": FORMAT_VERSION,
        "format": corpus.format,
        **({"rows": corpus.form} if corpus.form != "texts" else {}),
        "sentences": len(sentences),
        "words": sum(corpus.lengths),
        "word_types": len(set(corpus.words)),
        "longest": max(corpus.lengths),
        "repeated_sentences": len(sentences) - len({sentence.words for sentence in sentences}),
        "labels": counted(one for s in sentences for one in s.labels or [s.label]),
        "relations": counted(one for s in tagged for one in s.columns["deprel"] if one != "_"),
        "features": counted(key for s in tagged for own in s.features() for key in own),
        "depths": {str(depth): depths[depth] for depth in sorted(depths)},
        "left_out": dict(corpus.dropped),
    }


def treebank_lines(path: Path) -> list[str]:
    """A file that was converted twice has two CRs before each LF, and no blank line there."""
    return re.split(r"(?<!\r)\r*+\n|\r", "".join(read_lines(path)).rstrip("\x1a"))


def _read_table(data: Data | Labelled, columns: Columns, name: str, suffix: str | None) -> Corpus:
    path, sentences = name_of(data, name), list(read_rows(data, columns, name, suffix))
    _refuse_missing_numbers(path, sentences)
    return Corpus(path, "table", tuple(sentences))


def _refuse_missing_numbers(path: Path, sentences: list[Sentence]) -> None:
    """Among numbers, R's NA is a missing value. Among words it may be a class, and gets a note."""
    others = {str(sentence.label) for sentence in sentences} - {_NA}
    missing = [sentence.line for sentence in sentences if sentence.label == _NA]
    if missing and all(re.fullmatch(r"-?[\d.]+|true|false", label) for label in others):
        problem = f"the label is {_NA}, a missing value ({len(missing):,} such rows in all)."
        raise at_line(path, missing[0], f"{problem} Fill it in, or remove the record.")


def _doubtful_labels(corpora: Iterable[Corpus]) -> Iterator[str]:
    """Pos and pos stay two classes, since only their author knows if they are one."""
    first: dict[str, str] = {}
    seen = set()
    for corpus in (corpus for corpus in corpora if corpus.format == "table"):
        for sentence in corpus.sentences:
            label = str(sentence.label)
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            if label not in seen and first.setdefault(plain, label) != label:
                yield (
                    f"{corpus.path.name}, line {sentence.line}: the label {label!r} looks like "
                    f"{first[plain]!r}, but is counted as another class."
                )
            if label not in seen and label == _NA:
                yield (
                    f"{corpus.path.name}, line {sentence.line}: the label {_NA} is counted "
                    "as a class. If it marks a missing value, as in R, remove those rows."
                )
            seen.add(label)


def _drop_overlap(
    corpora: Mapping[str, Corpus], *, keep: bool
) -> tuple[dict[str, Corpus], list[str]]:
    """Each split without the sentences of an earlier one, or with them if `keep`, and notes."""
    earlier: dict[str, set[bytes]] = {}
    held_out, notes = {}, []
    for name, corpus in corpora.items():
        keys = [identity(sentence) for sentence in corpus.sentences]
        homes = [next((split for split in earlier if key in earlier[split]), "") for key in keys]
        unseen = tuple(s for s, home in zip(corpus.sentences, homes, strict=True) if not home)
        holders = [split for split in earlier if earlier[split].issuperset(keys)]
        if holders or not (unseen or keep):
            where = " or ".join(f"{own} ({corpora[own].path})" for own in holders[:1] or earlier)
            raise InputError(
                f"All {len(keys):,} sentences of {name} ({corpus.path}) are also in {where}, "
                "so its scores would not be held out. Give separate splits."
            )
        notes += [
            f"{homes.count(split):,} of {len(keys):,} {name} sentences are also in {split} "
            f"(the first: {corpus.path.name}, line {corpus.sentences[homes.index(split)].line}). "
            + overlap_remedy(keep=keep)
            for split in earlier
            if split in homes
        ]
        held_out[name] = dataclasses.replace(corpus, overlap=len(keys) - len(unseen))
        if not keep and len(unseen) < len(keys):
            held_out[name] = dataclasses.replace(held_out[name], sentences=unseen, whole=corpus)
        earlier[name] = set(keys)
    return held_out, notes


def overlap_remedy(*, keep: bool) -> str:
    return "They are kept." if keep else "They are left out; --keep-overlap keeps them."
