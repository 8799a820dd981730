"""Labelled sentences in CSV, TSV, JSON Lines or a JSON list."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from probes._common.errors import InputError, at_line
from probes.corpus import Corpus, split_text

_TEXT_NAMES = ("text", "sentence", "review", "content", "utterance", "question")
_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")
_HEADER_LINES = 30
_Record = tuple[int, Mapping[str, Any]]


def read_table(path: Path, lines: list[str], label: str | None, text_column: str | None) -> Corpus:
    texts = (_key(text_column),) if text_column else _TEXT_NAMES
    labels = (_key(label),) if label else _LABEL_NAMES
    start = next(line.lstrip() for line in lines if line.strip())
    if {".json", ".jsonl"} & set(path.suffixes) or re.match(r"\{|\[\s*(\{|$)", start):
        records = _json_records(path, lines)
    else:
        records = _delimited_records(path, lines, texts, labels)
    sentences = []
    for line, record in records:
        text = _cell(path, line, record, texts, "--text-column")
        name = _cell(path, line, record, labels, "--label")
        name = re.sub(r"^(-?\d+)\.0+$", r"\1", name)  # a data frame saves 1 as 1.0
        name = name.lower() if name.lower() in ("true", "false") else name
        sentences.append(split_text(text, line, name))
    return Corpus(path, "table", tuple(sentences))


def _key(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def _cell(path: Path, line: int, record: Mapping[str, Any], names: Iterable[str], flag: str) -> str:
    cells = {_key(name): value for name, value in record.items()}
    name = next((name for name in names if name in cells), None)
    if name is None:
        problem = f"there is no {' or '.join(names)} among {', '.join(record) or 'no fields'}."
        raise at_line(path, line, f"{problem} Name the field with {flag}.")
    value = cells[name]
    if isinstance(value, list | dict):
        raise at_line(path, line, f"{name} must be text or a number, not a list or an object.")
    if value is None or value != value or not str(value).strip():
        raise at_line(path, line, f"{name} is empty. Fill it in, or remove the record.")
    return str(value).strip().encode(errors="replace").decode()


def _json_records(path: Path, lines: list[str]) -> Iterator[_Record]:
    """Objects one after another, on a line each or not, in a list or not."""
    text = "\n".join(lines)
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    start, end, line = 0, 0, 1
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large or too deep")
            raise at_line(path, line, f"this record is not JSON ({cause}).") from error
        if not isinstance(record, dict):
            raise at_line(path, line, 'a record must be like {"text": ..., "label": ...}.')
        yield line, record


def _delimited_records(
    path: Path, lines: list[str], texts: tuple[str, ...], labels: tuple[str, ...]
) -> Iterator[_Record]:
    for number, line in enumerate(lines[:_HEADER_LINES], 1):
        for separator in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            keys = set(map(_key, header))
            if keys.intersection(texts) and keys.intersection(labels):
                return _rows(path, lines, number, header, separator)
    raise InputError(
        f"{path}: it is not bracketed trees or CoNLL-U, and no header names both a text column "
        f"({', '.join(texts)}) and a label column ({', '.join(labels)}). It starts "
        f"{next(line for line in lines if line.strip())[:80]!r}. "
        "Add a header, or name the columns with --text-column and --label."
    )


def _rows(
    path: Path, lines: list[str], header_line: int, header: list[str], separator: str
) -> Iterator[_Record]:
    body = lines[header_line:]
    # Tab-separated data sets seldom quote, and a sentence may begin with a quotation mark.
    is_bare = separator == "\t" and any(
        line.count("\t") == len(header) - 1
        and any(c[:1] == '"' and not re.fullmatch(r'"([^"]|"")*"', c) for c in line.split("\t"))
        for line in body
    )
    is_bare = is_bare and all(line.count("\t") == len(header) - 1 for line in body if line.strip())
    reader = csv.reader(
        (line + "\n" for line in body),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    line = header_line + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                problem = f"{len(row)} cells under a header of {len(header)}."
                raise at_line(path, line, f"{problem} Put quotes around text with {separator!r}.")
            if any(cell.strip() for cell in row) and row != header:
                yield line, dict(zip(header, row + [""] * len(header), strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise at_line(path, line, f"a quotation mark is unmatched ({error}).") from error
