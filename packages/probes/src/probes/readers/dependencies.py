"""CoNLL-U."""

import itertools
import re
from collections import Counter
from pathlib import Path

from probes._common.errors import at_line
from probes.corpus import Corpus, Sentence, Span

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_Row = tuple[int, list[str]]  # a line's number and fields


def read_conllu(path: Path, lines: list[str]) -> Corpus:
    dropped: Counter[str] = Counter()
    sentences = []
    for is_blank, block in itertools.groupby(enumerate(lines, 1), lambda row: not row[1].strip()):
        rows = [] if is_blank else [(n, line) for n, line in block if line.lstrip()[0] != "#"]
        if rows:
            fields = [(number, _fields(path, number, line)) for number, line in rows]
            sentences.append(_sentence(path, fields, dropped))
    return Corpus(path, "conllu", tuple(sentences), dict(dropped))


def _fields(path: Path, number: int, line: str) -> list[str]:
    line = line.strip(" \t")
    fields = line.split("\t") if "\t" in line else re.split(" +", line)
    if len(fields) != len(COLUMNS):
        problem = f"CoNLL-U has 10 columns with tabs between them, and this line has {len(fields)}."
        raise at_line(path, number, problem)
    return [field.strip(" ") or "_" for field in fields]


def _sentence(path: Path, rows: list[_Row], dropped: Counter[str]) -> Sentence:
    words: list[_Row] = []
    multiword: dict[int, tuple[int, _Row]] = {}  # by first word: the end, and the token's row
    for number, fields in rows:
        due = len(words) + 1
        if fields[0] == str(due):
            words.append((number, fields))
        elif (found := re.fullmatch(rf"{due}-([0-9]{{1,9}})", fields[0])) and int(found[1]) >= due:
            multiword[due - 1] = int(found[1]), (number, fields)
        elif re.fullmatch(r"[0-9]+\.[0-9]+", fields[0]):
            dropped["empty nodes"] += 1
        else:
            hint = " Put a blank line between sentences." if fields[0] == "1" else ""
            raise at_line(path, number, f"the id is {fields[0][:40]!r} where {due} was due.{hint}")
    if not words:
        raise at_line(path, rows[0][0], "this sentence has no word.")
    for end, (number, fields) in multiword.values():
        if end > len(words):
            raise at_line(path, number, f"the token {fields[0]} runs past the last word.")
    columns = dict(zip(COLUMNS, zip(*(fields for _, fields in words), strict=True), strict=True))
    kept = {name: columns[name] for name in ("lemma", "upos", "xpos", "feats", "deprel", "misc")}
    text, spans = _surface(words, multiword)
    parents = _parents(path, words)
    return Sentence(rows[0][0], columns["form"], text, spans, parents, columns["upos"], kept)


def _surface(
    words: list[_Row], multiword: dict[int, tuple[int, _Row]]
) -> tuple[str, tuple[Span, ...]]:
    """Words that spell their token (do + n't) divide it. Others (i + e in iddo) share it."""
    text = ""
    spans: list[Span] = []
    while (first := len(spans)) < len(words):
        end, (_, token) = multiword.get(first, (first + 1, words[first]))
        forms = [fields[1] for _, fields in words[first:end]]
        if "".join(forms) == token[1]:
            spans += itertools.pairwise(itertools.accumulate(map(len, forms), initial=len(text)))
        else:
            spans += [(len(text), len(text) + len(token[1]))] * len(forms)
        is_tight = end == len(words) or "SpaceAfter=No" in token[9].split("|")
        text += token[1] + ("" if is_tight else " ")
    return text, tuple(spans)


def _parents(path: Path, words: list[_Row]) -> tuple[int, ...]:
    """Empty for a sentence that is tagged but not parsed."""
    if all(fields[6] == "_" for _, fields in words):
        return ()
    for number, fields in words:
        if not re.fullmatch("[0-9]{1,9}", fields[6]) or int(fields[6]) > len(words):
            problem = f"the head is {fields[6][:40]!r}. It must be from 0 to {len(words)}."
            raise at_line(path, number, problem)
    parents = tuple(int(fields[6]) - 1 for _, fields in words)
    roots = [word for word, parent in enumerate(parents) if parent < 0]
    if len(roots) > 1:
        problem = f"two roots: words {roots[0] + 1} and {roots[1] + 1} both have head 0."
        raise at_line(path, words[roots[1]][0], f"{problem} Attach one to the other.")
    rooted = {-1}
    for word in range(len(words)):
        trail: dict[int, None] = {}
        while word not in rooted:
            if word in trail:
                cycle = [*list(trail)[list(trail).index(word) :], word]
                problem = f"the heads form a cycle: {' -> '.join(str(w + 1) for w in cycle)}."
                raise at_line(path, words[word][0], f"{problem} Every word must lead to head 0.")
            trail[word] = None
            word = parents[word]
        rooted.update(trail)
    return parents
