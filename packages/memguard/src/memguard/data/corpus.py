"""A data set as examples, tokenised once."""

import hashlib
import itertools
import json
from array import array
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from memguard._common.chats import to_python
from memguard._common.errors import InputError
from memguard._common.progress import progress_bar
from memguard._common.stored import FORMAT_VERSION
from memguard.data.accounting import Ledger
from memguard.data.contents import Chat, Content, Pair, Texts, Threads, held_by, read_contents
from memguard.data.layouts import Layout, Record, detect_layout, printable_names, texts_in
from memguard.data.options import DataOptions, for_data, format_fields, named_fields
from memguard.data.rendering import Renderer, tokenize
from memguard.data.sources import Records, RecordSource
from memguard.data.spool import Spool
from memguard.data.tokens import Example, Ids, Source, Span, TokenRow, without_padding_loss

_SAVED = "the options of training"


def parse(
    source: RecordSource, options: DataOptions, ledger: Ledger | None = None
) -> Iterator[tuple[Record, Layout, list[Content]]]:
    """Every record, checked, in a layout of its own. What is left out is entered in `ledger`."""
    layout, reason = None, _why_others_are_aside(options)
    pruner, threads = ledger or Ledger(options), Threads()
    for place, raw in source.read(partial(ledger.outside, reason=reason) if ledger else None):
        whole = Record(raw, place)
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
    ledger: Ledger, record: Record, layout: Layout, held: Any, options: DataOptions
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
    supervised = row.loss_mask.copy()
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


@dataclass(repr=False)
class Survey:
    """What the one reading that tokenises has found."""

    records: int = 0
    largest_id: int = 0
    largest_id_source: Source | None = None
    # Of all tokens and sources. Unkeyed: it must never leave memory.
    digest: bytes = b""
    # An audit reads them about ten times.
    examples: Spool[Example] = field(default_factory=Spool)
    # For each record as it was parsed: a hash of its contents, and its number of examples.
    hashes: "array[int]" = field(default_factory=lambda: array("q"))
    parts: "array[int]" = field(default_factory=lambda: array("q"))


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
        self._known_fields = known_fields
        self._ledger: Ledger | None = None

    @property
    def ledger(self) -> Ledger:
        """It names the text that no example holds: `unread`, or else `set_aside`."""
        while self._ledger is None:
            deque(self.read(), maxlen=0)
        return self._ledger

    def __iter__(self) -> Iterator[Example]:
        """The first call tokenises every record, and later ones none."""
        return iter(self.survey.examples)

    def record_numbers(self) -> Ids:
        """For each example, a number that it shares only with its record's other alternatives."""
        opens = (not (example.is_alternative and example.source.part) for example in self)
        return np.fromiter(opens, bool).cumsum()

    def read(self) -> Iterator[Example]:
        """For a caller that reads once: tokenises as it goes, and keeps nothing."""
        return (example for _, examples in self._tokenised() for example in examples)

    def with_records(self) -> Iterator[tuple[Record, Layout, Example]]:
        """Parses the records again, which must still be those that were tokenised."""
        examples, known = iter(self), zip(self.survey.hashes, self.survey.parts, strict=True)
        for now, before in itertools.zip_longest(parse(self.source, self.options), known):
            if not (now and before and _content_hash(now[0], now[2]) == before[0]):
                raise InputError(
                    f"{self.source.name} changed while being read. Use a copy that stays as it "
                    "is, without shuffling or random transforms."
                )
            yield from ((now[0], now[1], one) for one in itertools.islice(examples, before[1]))

    def _tokenised(self) -> Iterator[tuple[int, list[Example]]]:
        """Each record's hash, and its examples."""
        # The first reading that reaches the end keeps the accounts.
        ledger = None if self._ledger else Ledger(self.options, self._known_fields)
        for record, layout, contents in parse(self.source, self.options, ledger):
            self.layouts.add(layout.kind)
            self.fields.update(layout.printable_fields(self.options))
            known_as, examples = _content_hash(record, contents), []
            rows = [row for content in contents for row in self._rows(record, content, ledger)]
            for part, (row, more) in enumerate(rows):
                more["is_alternative"] = len(rows) > 1 and not isinstance(contents[0], TokenRow)
                source = record.source if len(rows) == 1 else replace(record.source, part=part)
                examples.append(_example(row, source, self.options.max_length, **more))
            yield known_as, examples
        self._ledger = self._ledger or ledger

    def _rows(
        self, record: Record, content: Content, ledger: Ledger | None
    ) -> Iterator[tuple[TokenRow, dict[str, Any]]]:
        if isinstance(content, TokenRow):
            self.templates.add("token ids as given")
            yield without_padding_loss(content, self.tokenizer), {}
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
            unrendered = 0 if is_known else len({piece.turn for piece in rendered.dropped})
            yield row, {"unrendered_turns": unrendered, "preferred": content.preferred}

    @cached_property
    def survey(self) -> Survey:
        """Reads every record, so bad input is found before the model runs."""
        survey, digest = Survey(), hashlib.sha256()
        with progress_bar("Reading", None) as advance:
            for known_as, examples in self._tokenised():
                survey.hashes.append(known_as)
                survey.parts.append(len(examples))
                for example in examples:
                    objects = 200 * (len(example.turns) + 3)
                    survey.examples.append(example, example.ids.nbytes + len(example) + objects)
                    digest.update(ascii(example.source).encode() + example.content())
                    if (top := int(example.ids.max(initial=0))) > survey.largest_id:
                        survey.largest_id, survey.largest_id_source = top, example.source
                advance(len(examples))
        survey.records, survey.digest = sum(survey.parts), digest.digest()
        return survey


def _content_hash(record: Record, contents: list[Content]) -> int:
    """It tells whether a record has changed, within this process."""

    def held(content: Content) -> Iterable[bytes | str]:
        if isinstance(content, TokenRow):
            return content.ids.tobytes(), content.loss_mask.tobytes()
        turns = () if isinstance(content, Texts) else content.messages
        return *texts_in(held_by(content)), *(turn.role for turn in turns if not turn.is_repeat)

    return hash((record.source, *(tuple(held(content)) for content in contents)))


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_hash(source: RecordSource, *, as_if_in_memory: bool = False) -> str | None:
    """What `sha256sum` prints for one file. Never one for each of several: each may be a record.

    None for a single record, whose hash would let a reader confirm a guess at it.
    """

    def as_json(record: object) -> bytes:
        return json.dumps(record, default=lambda value: repr(to_python(value))).encode()

    records = (as_json(record) for _, record in source.whole())
    first = next(records, b"")
    if all(record == first for record in records):
        return None
    if len(source.files) == 1 and not (source.descriptions or as_if_in_memory):
        return file_hash(*source.files.values())
    digest = hashlib.sha256()
    for place, record in source.whole():
        # A report names records by their file, so it fits no data that is divided otherwise.
        digest.update(as_json([None if as_if_in_memory else place.file, record]) + b"\n")
    return digest.hexdigest()


def inspect(records: Records, options: DataOptions | None = None) -> dict[str, Any]:
    """Check every record as an audit would read it, without a model. No record is quoted.

    Args:
        records: A file, a folder, a hub data set's name, a `datasets` data set or a collection.
        options: How to read them.

    Returns:
        What `memguard inspect --json` prints: the counts of `records`, `empty` ones, `files` and
        `layouts`; the `fields` that are read and the `other_fields`; the `lengths`; and sentences
        on text that is `unread` or `set_aside`, with other `notes`.

    Raises:
        InputError: If a file or a record cannot be read.
    """
    options = for_data(options or DataOptions(), records)
    source = RecordSource(records, options)
    layouts: Counter[str] = Counter()
    used: dict[str, None] = {}
    present: dict[str, None] = {}
    lengths: dict[str, Counter[int]] = {}
    ledger, seen = Ledger(options), set()
    for record, layout, contents in parse(source, options, ledger):
        if (record.source.file, layout) not in seen:
            seen.add((record.source.file, layout))
            absent = {name for name in layout.fields if name not in record}
            used |= dict.fromkeys(n for n in layout.printable_fields(options) if n not in absent)
            if len(record.names) > 1:
                present |= dict.fromkeys(printable_names(record.names) or ())
        for content in contents:
            unit = "tokens" if isinstance(content, TokenRow) else "characters"
            layouts[layout.kind] += 1
            lengths.setdefault(unit, Counter())[_length(content)] += 1
    return {
        "format_version": FORMAT_VERSION,
        "records": layouts.total(),
        "empty": sum(counts[0] for counts in lengths.values()),
        "files": len(source.files),
        "layouts": dict(layouts),
        "fields": list(used),
        "other_fields": [name for name in present if name.lower() not in map(str.lower, used)],
        "lengths": {unit: _spread(counts) for unit, counts in lengths.items()},
        "unread": ledger.unread,
        "set_aside": ledger.set_aside,
        "notes": source.notes,
    }


def _length(content: Content) -> int:
    if isinstance(content, TokenRow):
        return len(content.ids)
    return sum(len(turn.reasoning) + len(turn.content) for turn in content.messages)


def _spread(counts: Counter[int]) -> dict[str, int]:
    lengths = sorted(counts)
    median = lengths[np.cumsum([counts[n] for n in lengths]).searchsorted(counts.total() / 2)]
    total = sum(length * count for length, count in counts.items())
    return {"min": min(counts), "median": median, "max": max(counts), "total": total}
