"""Text in one plain spelling for the detectors, with a way back to the original's positions."""

import bisect
import functools
import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator

# Characters `start` to `stop` become the text.
_Edit = tuple[int, int, str]
_Step = Callable[[str], Iterable[_Edit]]

_ESCAPE = re.compile(r"\\{1,4}(?:u[\da-fA-F]{4}|[nrt]|[!-/:-@\[\]^_`{-~])|&#?\w{2,8};|%40")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_MARKUP = re.compile(
    r"""(?=[<\[\]*_`~\r\f\v])(?:
      (?P<line> <\|[\w:]{1,30}\|> | </?(?:s|p|tr|li|div|br\ ?/?)> | \[/?INST\] | [\r\f\v] )
    | (?P<cell> </t[dh]> )
    | (?P<link> \]\( )
    | </?(?:b|i|u|em|strong|code|span|a|t[dh])(?:\ [^<>\n]{0,200})?>
    | \[(?=[^\[\]\n]{1,200}\]\()
    | (?<!\*)\*{2,3}(?!\*) | (?<![\w*])\*(?=[^\s*]) | (?<=[^\s*])\*(?![\w*])
    | (?<!\w)_{1,3}(?=[^\s_]) | (?<=[^\s_])_{1,3}(?!\w) | `+ | ~~
    )""",
    re.VERBOSE,
)
_SPACES = re.compile(r"\t[ \t]*| [ \t]+|\n\s+")
_HEADER = re.compile(r"^[^\d\n|,;\t]{0,60}([|,;\t])[^\d\n]{1,1000}\n", re.MULTILINE)
_RULE = re.compile(r"[ |:-]{3,}\n")
_LONGEST_HEADING = 32

_LOOK_ALIKES = {
    **dict.fromkeys("\u2212\u2043\u02d7\u30fc\uff70", "-"),
    **dict.fromkeys("\u2018\u2019\u02bc", "'"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u00b7\u2027\u2219\u30fb", "."),
    **dict.fromkeys("\u0085\u2028\u2029", "\n"),
}


class Normalised:
    """`text` has no escapes, accents, markup or runs of spaces, and ASCII digits and dashes.

    Each cell of a table follows its column's heading, as in `MRN: 4471902`.
    """

    def __init__(self, original: str, steps: Iterable[_Step] | None = None) -> None:
        self.text = original
        # For each step, its edits as (start, stop) after it and (start, stop) before it.
        self._steps: list[list[tuple[int, int, int, int]]] = []
        every = _escapes, _characters, _markup, _headings, _spaces
        for step in every if steps is None else steps:
            self._apply(step(self.text))

    def original_span(self, start: int, stop: int) -> tuple[int, int]:
        """The characters of the original that became `text[start:stop]`."""
        for edits in reversed(self._steps):
            start, stop = _source(edits, start)[0], _source(edits, stop - 1)[1]
        return start, stop

    def _apply(self, edits: Iterable[_Edit]) -> None:
        pieces, moved, done, shift = [], [], 0, 0
        for start, stop, new in edits:
            pieces += [self.text[done:start], new]
            if not len(new) == stop - start == 1:
                moved.append((start + shift, start + shift + len(new), start, stop))
            done, shift = stop, shift + len(new) - (stop - start)
        self.text = "".join([*pieces, self.text[done:]])
        self._steps.append(moved)


def plain_of(secret: str) -> Normalised:
    """A secret is no table, and one that is all markup keeps it."""
    plain = Normalised(secret, (_escapes, _characters, _markup, _spaces))
    return plain if plain.text.strip() else Normalised(secret, ())


def _source(edits: list[tuple[int, int, int, int]], position: int) -> tuple[int, int]:
    """Where one character came from."""
    if not (count := bisect.bisect_right(edits, position, key=lambda edit: edit[0])):
        return position, position + 1
    _, new_stop, start, stop = edits[count - 1]
    if position < new_stop:
        return start, stop
    return position + stop - new_stop, position + stop - new_stop + 1


def _edits(pattern: re.Pattern[str], text: str, new: Callable[[re.Match[str]], str]) -> list[_Edit]:
    return [
        (*found.span(), to) for found in pattern.finditer(text) if (to := new(found)) != found[0]
    ]


def _escapes(text: str) -> list[_Edit]:
    """Those of JSON, even inside JSON, and of Markdown, HTML and URLs."""

    def meant(found: re.Match[str]) -> str:
        if found[0][0] != "\\":
            return "@" if found[0] == "%40" else html.unescape(found[0])
        code = found[0].lstrip("\\")
        if code[0] == "u":
            return chr(int(code[1:], 16))
        return {"n": "\n", "r": "\n", "t": "\t"}.get(code, code)

    return _edits(_ESCAPE, text, meant)


def _characters(text: str) -> Iterator[_Edit]:
    for run in () if text.isascii() else _NOT_ASCII.finditer(text):
        for at, character in enumerate(run[0], run.start()):
            if (plain := _plain(character)) != character:
                yield at, at + 1, plain


@functools.lru_cache(maxsize=1 << 16)
def _plain(character: str) -> str:
    category = unicodedata.category(character)
    if character in _LOOK_ALIKES or category == "Pd":
        return _LOOK_ALIKES.get(character, "-")
    if category == "Cf" or "\u0300" <= character <= "\u036f":  # no width, or a loose accent
        return ""
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category in ("No", "So") and character != "\u2116":  # NFKC would join a footnote's mark on
        return character
    # NFKC, less accents. Beyond the European scripts a mark is part of its letter.
    apart = unicodedata.normalize("NFKD", character)
    if apart[0] < "\u0530":
        return "".join(part for part in apart if not unicodedata.combining(part))
    return unicodedata.normalize("NFKC", character)


def _markup(text: str) -> list[_Edit]:
    """Markdown, HTML and the marks of chat templates. A link keeps its text and its target."""
    stands_for = {"line": "\n", "cell": "|", "link": " ("}
    return _edits(_MARKUP, text, lambda found: stands_for.get(found.lastgroup or "", ""))


def _headings(text: str) -> Iterator[_Edit]:
    """A table is a line of short headings, and the next lines that have as many cells."""
    done = 0
    while header := _HEADER.search(text, done):
        done, bar = header.end(), header[1]
        headings = [heading.strip() for heading in header[0].split(bar)]
        if max(map(len, headings[1:])) > _LONGEST_HEADING or header[0][-2] in ".?!":
            continue
        while done < len(text):
            if blank := _RULE.match(text, done):
                done = blank.end()
                continue
            stop = text.find("\n", done) + 1 or len(text)
            row = text[done:stop]
            # A comma between quotes divides nothing.
            cells = re.sub(r'"[^"]*"', lambda quote: "x" * len(quote[0]), row).split(bar)
            if len(cells) != len(headings) and row != "\n":
                break
            for heading, cell in zip(headings, cells, strict=False):
                if heading and cell.strip():
                    yield done, done, f" {heading[-_LONGEST_HEADING:]}: "
                done += len(cell) + 1
            done = stop


def _spaces(text: str) -> list[_Edit]:
    return _edits(_SPACES, text, lambda found: "\n" if found[0][0] == "\n" else " ")
