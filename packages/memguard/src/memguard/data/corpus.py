"""A data set as a stream of examples."""

import hashlib
import json
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard._common.progress import progress_bar
from memguard.data.accounting import Ledger
from memguard.data.contents import Chat, Content, Pair, Threads, held_by, read_contents
from memguard.data.layouts import Fields, Layout, detect_layout, plain
from memguard.data.options import DataOptions, for_data, format_fields, named_fields
from memguard.data.rendering import Renderer, tokenize
from memguard.data.sources import Records, RecordSource
from memguard.data.tokens import Example, Source, Span, TokenRow, without_filler

_SAVED = "the options of training"
# An audit goes through the examples about ten times. Up to this size, they are kept in memory.
_KEPT_BYTES = 64 << 20


def parse(
    source: RecordSource, options: DataOptions, ledger: Ledger | None = None
) -> Iterator[tuple[Fields, Layout, list[Content]]]:
    """Every record, checked, in a layout of its own. What is left out is entered in `ledger`."""
    layout, reason = None, _why_others_are_aside(options)
    pruner, threads = ledger or Ledger(options), Threads()
    for place, raw in source.read(partial(ledger.outside, reason=reason) if ledger else None):
        whole = Fields(raw, place)
        record = pruner.without_ignored(whole)
        description = None if named_fields(options) else source.descriptions.get(place.file)
        if description:
            layout, contents = description.read(record)
        else:
            layout = detect_layout(record, options)
            contents = read_contents(record, layout, options.template)
            if not options.text_field and Threads.fits(record, layout):
                if thread := threads.read(record):
                    layout, contents = Layout("tree", layout.fields), [thread]
                else:
                    source.note("Replies that do not follow their parent's row were read alone.")
        if ledger:
            held = list(map(held_by, contents))
            if description:
                ledger.check(record, held, reason="dataset_info.json", kept=description.columns)
            else:
                _account(ledger, record, layout, held, options)
            ledger.also_aside |= dict.fromkeys(_turns_set_aside(contents, options))
        yield whole, layout, contents
    if layout is None:
        raise InputError(f"{source.name}: there are no records. Check that it is the right data.")
    if ledger:
        ledger.also_unread |= dict.fromkeys(source.unread)
        ledger.also_aside |= dict.fromkeys(source.set_aside)
        used = source.used_globs | ledger.used_globs
        for number, entry in enumerate(options.ignore, 1):
            if entry not in used:
                source.note(f"Entry {number} of --ignore names nothing in {source.name}.")


def _why_others_are_aside(options: DataOptions) -> str:
    if options.finetuned:
        return _SAVED
    return "--text-field" if options.text_field else "--template" if named_fields(options) else ""


def _account(
    ledger: Ledger, record: Fields, layout: Layout, held: Any, options: DataOptions
) -> None:
    if layout.kind == "token-ids":  # a trainer's rows keep the columns that they were made from
        ledger.check(record, held, reason="the token ids beside them")
    elif reason := _why_others_are_aside(options):
        is_exact = options.finetuned or layout.kind == "task"
        ledger.check(record, held, reason=reason, kept=() if is_exact else layout.fields)
    else:
        kept = [name for name in record.names if name.lower() not in layout.passed_over]
        ledger.check(record, held, reason="--template" if layout.passed_over else "", kept=kept)


def _turns_set_aside(contents: list[Content], options: DataOptions) -> Iterator[str]:
    only_answers = options.supervise == "answers"
    turns = [
        t for content in contents if isinstance(content, Pair | Chat) for t in content.messages
    ]
    by = _SAVED if options.finetuned else "--supervise answers"
    has_prompt = (
        any(turn.role != "assistant" for turn in turns) or format_fields(options.template)[1:]
    )
    if only_answers and has_prompt:
        yield f"Set aside by {by}: prompts, and turns other than the assistant's."
    if options.finetuned and not all(turn.has_weight for turn in turns):
        yield f"Set aside by {by}: turns with a weight of 0."
    if turns and not options.instruction:
        yield "Set aside by --no-instruction: instructions, prompts and system turns."


def _example(row: TokenRow, source: Source, max_length: int | None, **more: Any) -> Example:
    supervised = row.supervised.copy()
    end = max_length or len(row.ids)
    supervised[:1] = False  # nothing comes before the first token to predict it from
    return Example(
        source,
        row.ids[:end].copy(),  # a view would keep what was cut in memory
        supervised[:end].copy(),
        cut_tokens=int(supervised[end:].sum()),
        turns=tuple(
            turn._replace(span=Span(turn.span.start, min(turn.span.stop, end)))
            for turn in row.turns
            if turn.span.start < end
        ),
        **more,
    )


@dataclass(frozen=True)
class Survey:
    records: int
    largest_id: int
    largest_id_source: Source | None
    # Of all tokens and sources. Unkeyed: it must never leave memory.
    digest: bytes
    # None if they would take too much memory.
    examples: list[Example] | None = field(repr=False)


class Corpus:
    """A record gives several examples, told apart by `Source.part`, where it is packed, is a
    preference pair or a tree, or has more than one rendering.

    `known_fields` are those that the caller reads itself, such as ids and marked secrets.
    """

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
        self._renderer = Renderer(tokenizer, options)
        self.tokenizer, self.options = tokenizer, replace(options, date=self._renderer.chats.date)
        self.layouts: set[str] = set()
        self.fields: set[str] = set()
        self.templates: set[str] = set()
        self._known_fields = [name for name in known_fields if name]
        self._ledger: Ledger | None = None

    @property
    def unread(self) -> list[str]:
        """Sentences that name the text which no example holds, each with its remedy."""
        return self._whole_ledger().unread

    @property
    def set_aside(self) -> list[str]:
        """Sentences that name the text which the user, or training's options, set aside."""
        return self._whole_ledger().set_aside

    def _whole_ledger(self) -> Ledger:
        while self._ledger is None:
            deque(self.read(), maxlen=0)
        return self._ledger

    def __iter__(self) -> Iterator[Example]:
        """The examples that the survey saw: those that it kept, or else read again."""
        kept = self.survey.examples
        return self.read() if kept is None else iter(kept)

    def read(self) -> Iterator[Example]:
        return (example for _, _, example in self.with_records())

    def with_records(self) -> Iterator[tuple[Fields, Layout, Example]]:
        """After the survey, the examples must still be those that it saw."""
        surveyed, digest = vars(self).get("survey"), hashlib.sha256()
        for record, layout, example in self._with_records():
            digest.update(_signature(example) if surveyed else b"")
            yield record, layout, example
        if surveyed and digest.digest() != surveyed.digest:
            raise InputError(
                f"{self.source.name} changed while being read. Use a copy that stays as it is, "
                "without shuffling or random transforms."
            )

    def _with_records(self) -> Iterator[tuple[Fields, Layout, Example]]:
        # The first reading that reaches the end keeps the accounts.
        ledger = None if self._ledger else Ledger(self.options, self._known_fields)
        for record, layout, contents in parse(self.source, self.options, ledger):
            self.layouts.add(layout.kind)
            self.fields.update(layout.printable_fields(self.options))
            rows = [row for content in contents for row in self._rows(record, content, ledger)]
            for part, (row, more) in enumerate(rows):
                more["is_alternative"] = len(rows) > 1 and not isinstance(contents[0], TokenRow)
                source = record.source if len(rows) == 1 else replace(record.source, part=part)
                yield record, layout, _example(row, source, self.options.max_length, **more)
        self._ledger = self._ledger or ledger

    def _rows(
        self, record: Fields, content: Content, ledger: Ledger | None
    ) -> Iterator[tuple[TokenRow, dict[str, Any]]]:
        if isinstance(content, TokenRow):
            self.templates.add("token ids as given")
            yield without_filler(content, self.tokenizer), {}
            return
        if self.tokenizer is None:
            raise record.error("text needs a tokenizer", "Pass the model's tokenizer")
        is_known = self.options.finetuned
        for rendered in self._renderer.render(content, record.source):
            self.templates.add(rendered.template)
            try:
                row = tokenize(self.tokenizer, rendered)
            except (TypeError, UnicodeError):
                raise record.error("the tokenizer cannot read this text") from None
            if ledger and rendered.dropped:
                lost = {piece.text: piece.path for piece in rendered.dropped}
                ledger.dropped(record, lost, reason=_SAVED * is_known)
            yield (
                row,
                {
                    "unrendered_turns": 0 if is_known else len({d.turn for d in rendered.dropped}),
                    "preferred": content.preferred,
                },
            )

    @cached_property
    def survey(self) -> Survey:
        """Reads every record, so bad input is found before the model runs."""
        digest = hashlib.sha256()
        records = largest_id = size = 0
        kept: list[Example] = []
        largest_id_source = None
        with progress_bar("Reading", None) as advance:
            for example in self.read():
                records += 1
                digest.update(_signature(example))
                if (top := int(example.ids.max(initial=0))) > largest_id:
                    largest_id, largest_id_source = top, example.source
                kept.append(example)
                if (size := size + _bytes_of(example)) > _KEPT_BYTES:
                    kept.clear()
                advance(1)
        return Survey(records, largest_id, largest_id_source, digest.digest(), kept or None)


def _bytes_of(example: Example) -> int:
    """With about what Python's objects take."""
    return example.ids.nbytes + example.supervised.nbytes + 200 * (len(example.turns) + 3)


def _signature(example: Example) -> bytes:
    return ascii(example.source).encode() + example.content()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_hash(source: RecordSource) -> str | None:
    """What `sha256sum` prints for one file. Never one for each of several: each may be a record.

    None for a single record, whose hash would let a reader confirm a guess at it.
    """

    def as_json(record: object) -> bytes:
        return json.dumps(record, default=lambda value: repr(plain(value))).encode()

    records = (as_json(record) for _, record in source.whole())
    first = next(records, b"")
    if all(record == first for record in records):
        return None
    if len(source.files) == 1 and not source.descriptions:
        return file_hash(*source.files.values())
    digest = hashlib.sha256()
    for place, record in source.whole():
        # A report names records by their file, so it fits no data that is divided otherwise.
        digest.update(as_json([place.file, record]) + b"\n")
    return digest.hexdigest()
