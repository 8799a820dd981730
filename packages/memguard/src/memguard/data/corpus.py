"""A data set as a stream of examples."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from memguard.data.contents import Content, read_content
from memguard.data.layouts import Fields, Layout, detect_layout
from memguard.data.options import DataOptions, for_data, named_fields
from memguard.data.rendering import Renderer
from memguard.data.sources import Records, RecordSource
from memguard.data.token_rows import TokenRow
from memguard.data.tokenizing import tokenize, without_filler
from memguard.errors import InputError
from memguard.example import Example, Source, Span
from memguard.progress import progress_bar


def parse(source: RecordSource, options: DataOptions) -> Iterator[tuple[Fields, Layout, Content]]:
    """Every record, checked. Each file's first record settles its layout."""
    layout = None
    for place, raw in source:
        record = Fields(raw, place)
        if (description := source.descriptions.get(place.file)) and not named_fields(options):
            layout, content = description.read(record)
            yield record, layout, content
            continue
        if layout is None or place.position == 0:
            layout = detect_layout(record, options)
            if not named_fields(options) and (unused := _unused_context(record, layout)):
                source.note(
                    f"Fields left out of the prompt: {', '.join(unused)}. "
                    "If training used them, say how with --template."
                )
        yield record, layout, read_content(record, layout, options.template)
    if layout is None:
        raise InputError(f"{source.name}: there are no records. Check that it is the right data.")


def _unused_context(record: Fields, layout: Layout) -> list[str]:
    if layout.kind not in ("alpaca", "prompt-completion"):
        return []
    present = (name for name in ("system", "history", "context", "input") if name in record)
    return [name for name in present if name not in layout.fields]


def as_examples(
    rows: list[TokenRow], source: Source, *, max_length: int | None = None, unrendered: int = 0
) -> Iterator[Example]:
    for part, row in enumerate(rows):
        supervised = row.supervised.copy()
        end = max_length or len(row.ids)
        supervised[:1] = False  # nothing comes before the first token to predict it from
        yield Example(
            source if len(rows) == 1 else replace(source, part=part),
            row.ids[:max_length],
            supervised[:max_length],
            cut_tokens=int(supervised[max_length:].sum()) if max_length else 0,
            unrendered_turns=unrendered,
            turns=tuple(
                turn._replace(span=Span(turn.span.start, min(turn.span.stop, end)))
                for turn in row.turns
                if turn.span.start < end
            ),
        )


@dataclass(frozen=True)
class Survey:
    records: int
    largest_id: int
    largest_id_source: Source | None
    # Of all tokens and sources. Unkeyed: it must never leave memory.
    digest: bytes


class Corpus:
    def __init__(
        self,
        records: Records,
        tokenizer: Any,
        options: DataOptions,
        *,
        known_fields: Collection[str] = (),
    ) -> None:
        options = for_data(options, records)
        self.source = RecordSource(records, options)
        self.tokenizer, self.options = tokenizer, options
        self.layouts: set[str] = set()
        self.fields: set[str] = set()
        self.templates: set[str] = set()
        self._renderer = Renderer(tokenizer, options)

    @property
    def unread(self) -> list[str]:
        """Sentences that name the text which no example holds, once every record has been read."""
        return []

    @property
    def set_aside(self) -> list[str]:
        """The same for the text that the user set aside."""
        return []

    def __iter__(self) -> Iterator[Example]:
        """The examples, which must still be those that the survey saw."""
        expected, digest = self.survey.digest, hashlib.sha256()
        for example in self.read():
            digest.update(_signature(example))
            yield example
        if digest.digest() != expected:
            raise InputError(
                f"{self.source.name} changed while being read. Use a copy that stays as it is, "
                "without shuffling or random transforms."
            )

    def read(self) -> Iterator[Example]:
        return (example for _, _, example in self.with_records())

    def with_records(self) -> Iterator[tuple[Fields, Layout, Example]]:
        for record, layout, content in parse(self.source, self.options):
            self.layouts.add(layout.kind)
            self.fields.update(layout.printable_fields(self.options))
            if isinstance(content, list):
                self.templates.add("token ids as given")
                rows, unrendered = [without_filler(row, self.tokenizer) for row in content], 0
            else:
                if self.tokenizer is None:
                    raise record.error("text needs a tokenizer", "Pass the model's tokenizer")
                rendered = self._renderer.render(content, record.source)
                self.templates.add(rendered.template)
                try:
                    rows = [tokenize(self.tokenizer, rendered)]
                except (TypeError, UnicodeError):
                    raise record.error("the tokenizer cannot read this text") from None
                unrendered = rendered.unrendered_turns
            for example in as_examples(
                rows, record.source, max_length=self.options.max_length, unrendered=unrendered
            ):
                yield record, layout, example

    @cached_property
    def survey(self) -> Survey:
        """Reads every record, so bad input is found before the model runs."""
        digest = hashlib.sha256()
        records = largest_id = 0
        largest_id_source = None
        with progress_bar("Reading", None) as advance:
            for example in self.read():
                records += 1
                digest.update(_signature(example))
                if (top := int(example.ids.max(initial=0))) > largest_id:
                    largest_id, largest_id_source = top, example.source
                advance(1)
        return Survey(records, largest_id, largest_id_source, digest.digest())


def _signature(example: Example) -> bytes:
    return ascii(example.source).encode() + example.content()
