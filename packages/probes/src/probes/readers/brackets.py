"""Bracketed trees: the Penn Treebank, the Penn historical corpora, and SST."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from probes._common.errors import InputError, at_line
from probes.corpus import Corpus, Format, Sentence, joined

MAX_DEPTH = 400
COMMENTS = ("#", "%", ";", "*", "<", "//")
_BLOCK_COMMENTS = {"/*": "*/", "/~*": "*~/"}  # CorpusSearch's
OPENERS = ("(", *_BLOCK_COMMENTS)
# Only ASCII space separates: SST has words with a no-break space inside.
_TOKEN = re.compile(r"\(([^() \t]+)[ \t]([()])\)|[()]|[^() \t]+")
_WRAPPERS = {"", "ROOT", "TOP", "VROOT"}
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
_ESCAPES |= {"\\/": "/", "\\*": "*"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))
# The Penn historical corpora have no -NONE-. Elsewhere *sigh* and 0 are words, and META holds some.
_MARKUP = re.compile(r"(ID|CODE|CODING|COMMENT|LB|META|METADATA|VERSION)(-.*)?")
_EMPTY = re.compile(r"0|\*([^*]+\*)?(-[0-9]+)*")
_LITERAL_TAG = re.compile(r"NUM|CD|CARD|LS|SYM|FW")  # under which 0 and * are words there too
_HISTORICAL_NODE = re.compile(
    r"IP-(MAT|SUB)\b.*|(C|W[A-Z]*P\S*) 0|[A-Z]\S* \*(pro|con|exp|arb|T|ICH)\*(-[0-9]+)?"
)


@dataclass(slots=True)
class _Node:
    line: int
    atoms: list[str] = field(default_factory=list)  # the label, then a leaf's word
    children: list["_Node"] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.atoms[0] if self.atoms else ""


def read_brackets(path: Path, lines: list[str], *, function_tags: bool = False) -> Corpus:
    dropped: Counter[str] = Counter()
    trees = list(_trees(path, lines))
    is_historical = ".psd" in Path(path).name.lower() or any(map(_is_historical, trees))
    worded = [tree for tree in trees if _prune(tree, dropped, is_historical)]
    if len(worded) < len(trees):
        dropped["trees without a word"] = len(trees) - len(worded)
    if is_historical:
        _drop_lemmas(worded, dropped)
    sentences = []
    for tree in worded:
        line = tree.line
        while tree.label.upper() in _WRAPPERS and len(tree.children) == 1:
            tree = tree.children[0]
        sentences.append(_flatten(tree, line, function_tags))
    labels = {label for sentence in sentences for label in sentence.labels}
    kind: Format = "sentiment" if labels <= set("01234") else "brackets"
    return Corpus(path, kind, tuple(sentences), dict(dropped))


def _trees(path: Path, lines: list[str]) -> Iterator[_Node]:
    whole = sum(line[:1] == "(" and line.count("(") == line.count(")") for line in lines)
    is_one_a_line = 2 * whole > sum(bool(line.strip()) for line in lines)
    stack: list[_Node] = []
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if not stack and line.lstrip().startswith(COMMENTS):
            continue
        if not stack and (opener := re.match(r"\s*(/~?\*)", line)):
            closer = _BLOCK_COMMENTS[opener[1]]
            if closer not in line and not any(closer in later for _, later in numbered):
                raise at_line(path, number, f"this comment lacks its closing {closer}.")
            continue
        if stack and is_one_a_line and line[:1] == "(":
            raise _unclosed(path, stack)
        for match in _TOKEN.finditer(line):
            token = match[0]
            if token == "(":
                stack.append(_Node(number))
                if len(stack) > MAX_DEPTH:
                    problem = f"brackets nest over {MAX_DEPTH} deep. Is a ) missing?"
                    raise at_line(path, stack[0].line, problem)
            elif token == ")" and not stack:
                raise at_line(path, number, "unbalanced brackets: a ) closes nothing. Remove it.")
            elif token == ")" or match[1]:
                # The second form is a bracket as a word, left unescaped: (-LRB- ().
                node = _Node(number, [match[1], match[2]]) if match[1] else stack.pop()
                if node.children and len(node.atoms) > 1:
                    raise _untagged(path, node.line, node.atoms[1])
                if stack:
                    stack[-1].children.append(node)
                else:
                    yield node
            elif not stack:
                if token.strip():
                    raise at_line(path, number, f"{token[:40]!r} stands outside any brackets.")
            elif stack[-1].children:
                raise _untagged(path, number, token)
            else:
                stack[-1].atoms.append(token)
    if stack:
        raise _unclosed(path, stack)


def _unclosed(path: Path, stack: list[_Node]) -> InputError:
    problem = f"unbalanced brackets: the tree that starts here lacks {len(stack)} closing )."
    return at_line(path, stack[0].line, problem)


def _untagged(path: Path, line: int, word: str) -> InputError:
    problem = f"the word {word[:40]!r} has no brackets of its own. Write (LABEL word), or add a )."
    return at_line(path, line, problem)


def _nodes(tree: _Node) -> Iterator[_Node]:
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        waiting += node.children


def _is_historical(tree: _Node) -> bool:
    """Whether it has something that only the Penn historical corpora and their relatives have."""
    beside_root = tree.children if tree.label.upper() in _WRAPPERS else []
    return any(own.label in ("ID", "CODE") and not own.children for own in beside_root) or any(
        _HISTORICAL_NODE.fullmatch(" ".join(node.atoms)) for node in _nodes(tree)
    )


def _drop_lemmas(trees: list[_Node], dropped: Counter[str]) -> None:
    """IcePaHC and its relatives write every word as form-lemma, even a comma: ,-,"""
    leaves = [node for tree in trees for node in _nodes(tree) if not node.children]
    paired = [node for node in leaves if "-" in node.atoms[-1][1:-1]]
    if len(paired) <= 0.9 * len(leaves) or len(leaves) < 2:
        return
    dropped["lemmas"] = len(paired)
    for node in paired:
        parts = node.atoms[-1].split("-")
        node.atoms[-1] = "-".join(parts[: len(parts) // 2]) or "-"  # either may hold a hyphen


def _prune(node: _Node, dropped: Counter[str], is_historical: bool) -> bool:
    """Remove what is no word, and the nodes that this leaves empty. False if nothing is left."""
    if is_historical and _MARKUP.fullmatch(node.label):
        dropped[f"{node.label.partition('-')[0]} nodes"] += 1
        return False
    is_empty = is_historical and _EMPTY.fullmatch(" ".join(node.atoms[1:]))
    if node.label == "-NONE-" or (is_empty and not _is_literal(node)):
        dropped["traces"] += 1
        return False
    if len(node.atoms) == 1 and not node.children:
        dropped["nodes with a label and no word"] += 1
    kept = []
    for child in node.children:
        if _prune(child, dropped, is_historical):
            kept.append(child)
    node.children = kept
    return bool(kept) or len(node.atoms) > 1


def _is_literal(leaf: _Node) -> bool:
    return leaf.atoms[1] in ("0", "*") and bool(_LITERAL_TAG.match(leaf.label))


def _flatten(tree: _Node, line: int, function_tags: bool) -> Sentence:
    in_order: list[tuple[_Node, _Node | None]] = []
    waiting: list[tuple[_Node, _Node | None]] = [(tree, None)]
    while waiting:
        in_order.append(waiting.pop())
        node = in_order[-1][0]
        waiting += [(child, node) for child in reversed(node.children)]
    in_order.sort(key=lambda pair: bool(pair[0].children))
    index = {id(node): place for place, (node, _) in enumerate(in_order)}
    words = tuple(
        _ESCAPE.sub(lambda found: _ESCAPES[found[0]], " ".join(node.atoms[1:]))
        for node, _ in in_order
        if not node.children
    )
    parents = tuple(index.get(id(parent), -1) for _, parent in in_order)
    labels = tuple(_plain(node.label, function_tags) for node, _ in in_order)
    return Sentence(line, words, *joined(words), parents, labels, label=labels[index[id(tree)]])


def _plain(label: str, function_tags: bool) -> str:
    """NP-SBJ-1 becomes NP, or NP-SBJ. -LRB- stays."""
    if label.startswith("-"):
        return label
    return re.sub(r"[-=]\d+" if function_tags else r"(?<=.)[-=].*", "", label) or "ROOT"
