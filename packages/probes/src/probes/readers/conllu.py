"""CoNLL-U, and CoNLL-U Plus, which names its own columns."""

import itertools
import re
from collections import Counter
from pathlib import Path

from probes._common.errors import at_line
from probes.corpus import Corpus, Sentence, Span

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_HEADER = re.compile(r"\s*#\s*global\.columns\s*=(.*)")
_RANGE = re.compile(r"([0-9]{1,9})-([0-9]{1,9})")
_BLANK = dict.fromkeys(COLUMNS[1:], "_")
_NO_LABELS = ("id", "form", "head", "deps")
_Fields = dict[str, str]
# By line. A tuple for each row would have the garbage collector walk a long sentence many times.
_Rows = dict[int, _Fields]


def is_plus(lines: list[str]) -> bool:
    preamble = itertools.takewhile(lambda line: line.lstrip()[:1] in "#", lines)
    return any(map(_HEADER.match, preamble))


def read_conllu(path: Path, lines: list[str]) -> Corpus:
    dropped: Counter[str] = Counter()
    sentences = []
    names: tuple[str, ...] = COLUMNS
    for is_blank, block in itertools.groupby(enumerate(lines, 1), lambda row: not row[1].strip()):
        rows: _Rows = {}
        for number, line in () if is_blank else block:
            if not rows and (header := _HEADER.match(line)):  # files joined by cat have several
                names = _names(path, number, header[1])
            elif not _is_comment(line, names):
                rows[number] = _fields(path, number, line, names)
        if rows:
            sentences.append(_sentence(path, rows, dropped))
    return Corpus(path, "conllu", tuple(sentences), dict(dropped))


def _names(path: Path, number: int, header: str) -> tuple[str, ...]:
    names = tuple(header.lower().split())
    if "form" not in names:
        raise at_line(path, number, "global.columns names no FORM, so the file has no words.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise at_line(path, number, f"global.columns names {name.upper()} twice. Rename one.")
    return names


def _is_comment(line: str, names: tuple[str, ...]) -> bool:
    """Unless ID comes first, a word's line may begin with # too, as a hashtag's does."""
    if line.lstrip()[0] != "#":
        return False
    return names[0] == "id" or line[1:2] == " " or line.strip().count("\t") != len(names) - 1


def _fields(path: Path, number: int, line: str, names: tuple[str, ...]) -> _Fields:
    line = line.strip(" \t")
    fields = line.split("\t") if "\t" in line or len(names) == 1 else re.split(" +", line)
    if len(fields) != len(names):
        problem = f"{len(names)} columns with tabs between them, and this line has {len(fields)}."
        if names is not COLUMNS:
            raise at_line(path, number, f"global.columns names {problem}")
        hint = "To give others, name them in a first line such as # global.columns = ID FORM UPOS."
        raise at_line(path, number, f"CoNLL-U has {problem} {hint}")
    return _BLANK | {name: own.strip(" ") or "_" for name, own in zip(names, fields, strict=True)}


def _sentence(path: Path, rows: _Rows, dropped: Counter[str]) -> Sentence:
    words: _Rows = {}
    multiword: dict[int, tuple[int, int]] = {}  # by first word: the end, and the token's line
    for number, fields in rows.items():
        due = len(words) + 1
        given = fields.get("id", str(due))
        if given == str(due):
            words[number] = fields
        elif (found := _RANGE.fullmatch(given)) and int(found[1]) == due <= int(found[2]):
            multiword[due - 1] = int(found[2]), number
        elif re.fullmatch(r"[0-9]+\.[0-9]+", given):
            dropped["empty nodes"] += 1
        else:
            hint = " Put a blank line between sentences." if given == "1" else ""
            raise at_line(path, number, f"the id is {given[:40]!r} where {due} was expected.{hint}")
    if not words:
        raise at_line(path, min(rows), "this sentence has no word.")
    for end, number in multiword.values():
        if end > len(words):
            raise at_line(path, number, f"the token {rows[number]['id']} runs past the last word.")
    in_order = list(words.values())
    columns = {name: tuple(fields[name] for fields in in_order) for name in in_order[0]}
    kept = {name: own for name, own in columns.items() if name not in _NO_LABELS}
    tokens = {first: (end, rows[number]) for first, (end, number) in multiword.items()}
    text, spans = _surface(in_order, tokens)
    parents = _parents(path, list(words), columns["head"])
    return Sentence(min(rows), columns["form"], text, spans, parents, columns["upos"], kept)


def _surface(
    words: list[_Fields], multiword: dict[int, tuple[int, _Fields]]
) -> tuple[str, tuple[Span, ...]]:
    """Words that spell their token (do + n't) divide it. Others (i + e in iddo) share it."""
    text = ""
    spans: list[Span] = []
    while (first := len(spans)) < len(words):
        end, token = multiword.get(first, (first + 1, words[first]))
        forms = [fields["form"] for fields in words[first:end]]
        if "".join(forms) == token["form"]:
            spans += itertools.pairwise(itertools.accumulate(map(len, forms), initial=len(text)))
        else:
            spans += [(len(text), len(text) + len(token["form"]))] * len(forms)
        is_tight = end == len(words) or "SpaceAfter=No" in token["misc"].split("|")
        text += token["form"] + ("" if is_tight else " ")
    return text, tuple(spans)


def _parents(path: Path, lines: list[int], heads: tuple[str, ...]) -> tuple[int, ...]:
    """Empty for a sentence that is tagged but not parsed."""
    if all(head == "_" for head in heads):
        return ()
    for number, head in zip(lines, heads, strict=True):
        if not re.fullmatch("[0-9]{1,9}", head) or int(head) > len(heads):
            problem = f"the head is {head[:40]!r}. It must be from 0 to {len(heads)}."
            raise at_line(path, number, problem)
    parents = tuple(int(head) - 1 for head in heads)
    roots = [word for word, parent in enumerate(parents) if parent < 0]
    if len(roots) > 1:
        problem = f"two roots: words {roots[0] + 1} and {roots[1] + 1} both have head 0."
        raise at_line(path, lines[roots[1]], f"{problem} Attach one to the other.")
    rooted = {-1}
    for word in range(len(heads)):
        trail: dict[int, None] = {}
        while word not in rooted:
            if word in trail:
                cycle = [*list(trail)[list(trail).index(word) :], word]
                problem = f"the heads form a cycle: {' -> '.join(str(w + 1) for w in cycle)}."
                raise at_line(path, lines[word], f"{problem} Every word must lead to head 0.")
            trail[word] = None
            word = parents[word]
        rooted.update(trail)
    return parents
