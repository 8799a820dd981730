"""Any file of sentences, told apart by content, and the checks between splits."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from probes._common import tables
from probes._common.errors import InputError, at_line
from probes._common.files import PathLike
from probes._common.text import read_lines, suffix_of
from probes.corpus import Corpus, Splits
from probes.readers.brackets import COMMENTS, OPENERS, read_brackets
from probes.readers.dependencies import is_plus, read_conllu
from probes.readers.overlap import hold_out
from probes.readers.tables import MISSING, read_table

_CONLLU_ROW = re.compile(r"\s*(1(-\d+)?|0\.1)([ \t]+[^ \t]+){5}")
_JSON = re.compile(r"\{|\[\s*([{\[]|$)")


def read_corpus(
    file: PathLike,
    *,
    label: str | None = None,
    text_column: str | None = None,
    function_tags: bool = False,
) -> Corpus:
    path = Path(file)
    is_table = suffix_of(path) in tables.SUFFIXES
    lines = [] if is_table else treebank_lines(path)
    first = next((s for line in lines if (s := line.strip()) and not s.startswith(COMMENTS)), "")
    if is_table:
        corpus = read_table(path, suffix_of(path), label, text_column)
    elif not first:
        corpus = None
    elif first.startswith(OPENERS):
        corpus = read_brackets(path, lines, function_tags=function_tags)
    elif suffix_of(path) == ".conllu" or is_plus(lines) or _CONLLU_ROW.match(first):
        corpus = read_conllu(path, lines)
    else:
        corpus = read_table(path, ".json" if _JSON.match(first) else ".csv", label, text_column)
        if not corpus.sentences:
            raise InputError(f"{path} is not bracketed trees, CoNLL-U or a table with a header.")
    if corpus is None or not corpus.sentences:
        raise InputError(f"{path} holds no sentence.")
    return corpus


def treebank_lines(path: Path) -> list[str]:
    """A file that was converted twice has two CRs before each LF, and no blank line there."""
    return re.split(r"(?<!\r)\r*+\n|\r", "".join(read_lines(path)).rstrip("\x1a"))


def check_splits(
    corpora: Mapping[str, Corpus], *, keep_overlap: bool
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
    held_out, on_overlap = hold_out(corpora, keep=keep_overlap)
    return held_out, [*notes, *on_overlap, *_doubtful_labels(corpora.values())]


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
            if label not in seen and label == MISSING:
                yield (
                    f"{corpus.path.name}, line {sentence.line}: the label {MISSING} is counted "
                    "as a class. If it marks a missing value, as in R, remove those rows."
                )
            seen.add(label)


def read_splits(
    files: Splits[PathLike],
    *,
    label: str | None = None,
    text_column: str | None = None,
    function_tags: bool = False,
    keep_overlap: bool = False,
) -> tuple[Splits[Corpus], list[str]]:
    corpora = files.map(
        lambda f: read_corpus(f, label=label, text_column=text_column, function_tags=function_tags)
    )
    held_out, notes = check_splits(corpora._asdict(), keep_overlap=keep_overlap)
    return Splits(**held_out), notes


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
