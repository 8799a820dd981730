"""Surrogates for a trainer's batches, which hold token ids and no text."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from memguard._common.errors import InputError
from memguard._common.progress import progress_bar
from memguard.attacks.language_model import context_length
from memguard.data.layouts import Layout, Record, detect_layout
from memguard.data.loaders import CollatedRows
from memguard.data.marks import marked_texts
from memguard.data.options import DataOptions
from memguard.data.public import Public
from memguard.data.tokens import Ids, Mask, Source, Span, ids_hash, mask_of, runs
from memguard.defences.batches import Batch, bare_example, special_ids
from memguard.defences.rows import RowLayout
from memguard.defences.splicing import Decoded, Splice, Splicer, spliced
from memguard.distributed import Ranks
from memguard.pii.detectors import UNCERTAIN, Match, find_pii, is_allowed
from memguard.surrogates import Replacer, Surrogates, Text

# Characters on each side of the place where packing cut a text. A secret's cue is within half.
_SEAM = 400


class _Document(NamedTuple):
    row: int
    start: int
    ids: Ids
    is_target: Mask


class _Reading(NamedTuple):
    document: _Document
    decoded: Decoded
    # Its row's place in the data set.
    row: int
    is_wrapped: bool
    public: list[Span]
    found: list[Match]


class _Copies(NamedTuple):
    # The first one's place among the documents, and each one's surrogates.
    number: int
    splices: list[list[Splice]]


class BatchSurrogates:
    """Draws the surrogates of every document in `rows`. Call it on a batch to put them in.

    A batch does not say which copy of a record it holds, so the copies' surrogates take turns.
    Documents that are new, as in a stream, get theirs as they come.
    """

    def __init__(
        self,
        settings: Surrogates,
        tokenizer: Any,
        config: Any,
        rows: Iterable[Mapping[str, Any]],
        public: Public,
        marks: Sequence[Sequence[str]] | None = None,
    ) -> None:
        self._settings, self._public, self._context = settings, public, context_length(config)
        self._special = special_ids(tokenizer, config)
        self._splicer, self._replacer = Splicer(tokenizer, self._special), Replacer(settings)
        self._largest_id = max(tokenizer.get_vocab().values())
        self._padding = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
        self._layout = RowLayout(rows, tokenizer, config)
        if marks is None and settings.field and isinstance(rows, CollatedRows):
            marks = _marks(rows, settings.field)
        self._replacer.survey(self._records(rows, marks or ()))

        self._copies: dict[bytes, _Copies] = {}
        number = -1
        for number, reading in enumerate(self._read(rows)):
            copies = self._copies.setdefault(ids_hash(reading.document.ids), _Copies(number, []))
            if splices := self._draw(reading, number):
                copies.splices.append(splices)
        self.counts, self.summary = self._replacer.counts.copy(), self._replacer.summary
        # How often each repeated document has been served, by its number, and how many new ones.
        self._turns: dict[str, int] = {"new": number + 1}

    def __call__(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        batch, ranks = Batch.of(inputs), Ranks.current()
        splices: list[list[Splice]] = [[] for _ in batch.ids]
        for document in self._documents(batch):
            copies = self._copies.get(ids_hash(document.ids))
            if copies is None:
                own = self._draw(self._reading(document), self._turn("new", ranks))
            elif (count := len(copies.splices)) > 1:
                own = copies.splices[self._turn(str(copies.number), ranks) % count]
            else:
                own = copies.splices[0] if count else []
            at = document.start
            splices[document.row] += [Splice(at + a, at + b, ids) for a, b, ids in own]
        if not any(splices):
            return inputs
        return spliced(inputs, batch.depth, splices, context=self._context, padding=self._padding)

    def previewed(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        """What these batches will become, without using up their turns."""
        turns = dict(self._turns)
        for batch in batches:
            live, self._turns = self._turns, turns
            try:
                replaced = self(batch)
            finally:
                self._turns = live
            yield replaced

    def state(self) -> dict[str, Any]:
        """It stays current, since it holds the turns themselves."""
        return {"seed": self._settings.seed, "replaced": dict(self.counts), "turns": self._turns}

    def resume(self, saved: dict[str, Any]) -> None:
        self._turns = dict(saved["turns"]) if saved["replaced"] == self.counts else self._turns

    def _turn(self, name: str, ranks: Ranks) -> int:
        self._turns[name] = (turn := self._turns.get(name, 0)) + 1
        return turn * ranks.count + ranks.index

    def _draw(self, reading: _Reading, number: int) -> list[Splice]:
        text = Text(reading.decoded.text, public=reading.public, found=reading.found)
        return self._splicer.splices(reading.decoded, self._replacer.edits([text], number)[0])

    def _documents(self, batch: Batch) -> Iterator[_Document]:
        ids, depth, targets = (t.cpu().numpy() for t in (batch.ids, batch.depth, batch.loss_mask))
        # Padding is not always masked, and must leave a document the same.
        is_content = targets | ~np.isin(ids, [0, *self._special])
        for row in range(len(ids)):
            for start, stop in runs(depth[row] > 0):
                size = len(np.trim_zeros(is_content[row, start:stop], "b"))
                span = slice(start - 1, start + size)
                yield _Document(row, start - 1, ids[row, span].astype(np.int64), targets[row, span])

    def _read(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[_Reading]:
        """Each document, with what shows only if its row is read together with the next one."""
        last: _Reading | None = None
        for index, batch in enumerate(map(Batch.of, rows)):
            for document in self._documents(batch):
                if document.ids.max() > self._largest_id:
                    raise InputError(
                        f"Row {index} has a token that the tokenizer lacks, so its secrets "
                        "cannot be found. Pass the tokenizer that made the data."
                    )
                reading = self._reading(document, index, is_wrapped=self._layout.is_wrapped(batch))
                if last and last.is_wrapped and not last.decoded.is_special[-1]:
                    self._join(last, reading)
                yield from [last] if last else ()
                last = reading
        yield from [last] if last else ()

    def _reading(self, document: _Document, row: int = 0, *, is_wrapped: bool = False) -> _Reading:
        decoded = self._splicer.decode(document.ids, document.is_target)
        public = self._layout.templates_own(decoded.text)
        if self._public:
            public += decoded.characters(runs(self._public.mask(bare_example(document.ids))))
        return _Reading(document, decoded, row, is_wrapped, public, [])

    def _join(self, first: _Reading, second: _Reading) -> None:
        """Tells both of the secrets that run from one to the other, or follow their cue."""
        tail, size = first.decoded.text[-_SEAM:], len(first.decoded.text)
        seam, patterns = tail + second.decoded.text[:_SEAM], self._settings.patterns
        # Any word may lengthen an e-mail address. One that is whole loses nothing by the cut.
        whole = {match.start for match in find_pii(tail) if match.kind == "email"}
        for match in () if second.decoded.is_special[0] else find_pii(seam, patterns):
            start, stop = match.start - len(tail), match.stop - len(tail)
            if match.kind in UNCERTAIN or stop <= 0 or start > _SEAM // 2:
                continue
            parts = [(first, Span(size + start, size))] * (start < 0)
            parts.append((second, Span(max(start, 0), stop)))
            is_public = not self._public.private_matches(seam, [match])
            for reading, span in parts:
                if is_public or is_allowed(seam[match.start : match.stop], self._settings):
                    reading.public.append(span)
                elif match.start not in whole:
                    reading.found.append(Match("part" if start < 0 else match.kind, *span))

    def _records(
        self, rows: Iterable[Mapping[str, Any]], marks: Sequence[Sequence[str]]
    ) -> Iterator[tuple[str, list[Text], Sequence[str]]]:
        """Each document. If it is several records run together, each whole one too."""
        with progress_bar("Looking for secrets", None, shown=Ranks.current().is_main) as advance:
            for document, decoded, row, is_wrapped, public, _ in self._read(rows):
                text, place, marked = decoded.text, f"row {row}", marks[row] if marks else ()
                taught = mask_of(decoded.characters(runs(document.is_target)), len(text))
                is_answer, is_public = (
                    taught & self._layout.answers(text),
                    mask_of(public, len(text)),
                )
                records = self._layout.records(document.ids, is_wrapped=is_wrapped)
                # Copies of a record would otherwise pass for different ones, by their neighbours.
                records = records if is_wrapped or len(records) > 1 else []
                yield place, [Text(text, () if records else runs(is_answer), public)], marked
                for part in itertools.starmap(slice, decoded.characters(records)):
                    yield (
                        place,
                        [Text(text[part], runs(is_answer[part]), runs(is_public[part]))],
                        (),
                    )
                advance(1)


def _marks(rows: CollatedRows, field: str) -> list[list[str]]:
    marks, has_field = [], False
    for index, row in enumerate(rows.uncollated()):
        record, layout = Record(row, Source(None, index)), Layout("token-ids", ("input_ids",))
        with contextlib.suppress(InputError):
            layout = detect_layout(record, DataOptions())
        has_field |= field in record
        marks.append(marked_texts(record, layout, field))
    if not has_field:
        raise InputError(
            f"No row that the trainer gets has the field {field!r}, since trainers drop columns. "
            "Set remove_unused_columns=False, or run `memguard scrub --secret-field` on the data."
        )
    return marks
