"""Labelled sentences in a table."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probes._common.columns import LABEL_NAMES, TEXT_NAMES, column_named, text_column
from probes._common.errors import InputError, at_line
from probes._common.tables import Table
from probes.corpus import Corpus, Sentence, split_text

MISSING = "NA"  # as R writes a missing value


def read_table(path: Path, suffix: str, label: str | None, text: str | None) -> Corpus:
    """`label` and `text` name the columns, where they do not have a usual name."""
    texts, labels = (text,) if text else TEXT_NAMES, (label,) if label else LABEL_NAMES
    sentences = []
    columns: dict[tuple[str, ...], tuple[str, str]] = {}
    for number, (record, line, place) in enumerate(Table(path, [texts, labels], suffix=suffix), 1):
        if not isinstance(record, Mapping):
            raise InputError(
                f'{place}: a record must be like {{"text": ..., "label": ...}}. '
                "If it is a list, name its columns by number: --text-column 0 --label 1."
            )
        if (names := tuple(record)) not in columns:
            others = (name for name in names if name != label)
            usual = None if text else text_column(others, place, "--text-column")
            columns[names] = (
                usual or _column(names, texts, place, "--text-column"),
                _column(names, labels, place, "--label"),
            )
        words, name = (_cell(record[column], column, place) for column in columns[names])
        name = re.sub(r"^(-?\d+)\.0+$", r"\1", name)  # a data frame saves 1 as 1.0
        name = name.lower() if name.lower() in ("true", "false") else name
        sentences.append(split_text(words, line or number, name))
    _refuse_missing_numbers(path, sentences)
    return Corpus(path, "table", tuple(sentences))


def _refuse_missing_numbers(path: Path, sentences: list[Sentence]) -> None:
    """Among numbers, R's NA is a missing value. Among words it may be a class, and gets a note."""
    others = {str(sentence.label) for sentence in sentences} - {MISSING}
    missing = [sentence.line for sentence in sentences if sentence.label == MISSING]
    if missing and all(re.fullmatch(r"-?[\d.]+|true|false", label) for label in others):
        problem = f"the label is {MISSING}, a missing value ({len(missing):,} such rows in all)."
        raise at_line(path, missing[0], f"{problem} Fill it in, or remove the record.")


def _column(names: tuple[str, ...], choices: tuple[str, ...], place: str, flag: str) -> str:
    if (name := column_named(names, choices, place)) is None:
        raise InputError(
            f"{place}: there is no {' or '.join(choices)} among "
            f"{', '.join(names)[:300] or 'no fields'}. Name the field with {flag}."
        )
    return str(name)


def _cell(value: Any, name: str, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{place}: {name} must be text or a number, not {type(value).__name__}.")
    if value is None or value != value or not str(value).strip():
        raise InputError(f"{place}: {name} is empty. Fill it in, or remove the record.")
    return str(value).strip().encode(errors="replace").decode()
