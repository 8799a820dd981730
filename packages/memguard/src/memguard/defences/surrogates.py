"""Surrogates for a trainer's batches, which hold token ids and no text."""

import contextlib
import hashlib
import itertools
import re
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
from memguard.data.tokens import Ids, Mask, Source, Span, mask_of, runs
from memguard.defences.batches import Batch, bare_example, special_ids, wrapped_width
from memguard.defences.splicing import Decoded, Splice, Splicer, spliced
from memguard.distributed import Ranks
from memguard.pii.detectors import UNCERTAIN, Match, find_pii
from memguard.surrogates import Replacer, Surrogates, Text

# Characters on each side of the place where packing cut a text. A secret's cue is within half.
_SEAM = 400


class _Document(NamedTuple):
    row: int
    start: int
    ids: Ids
    is_target: Mask

    def key(self) -> bytes:
        """Unkeyed: it must never leave memory."""
        return hashlib.blake2b(self.ids.tobytes(), digest_size=16).digest()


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
        marks: Iterable[Sequence[str]] | None = None,
    ) -> None:
        self._settings, self._public, self._context = settings, public, context_length(config)
        self._special = special_ids(tokenizer, config)
        self._splicer, self._replacer = Splicer(tokenizer, self._special), Replacer(settings)
        self._largest_id, self._end = max(tokenizer.get_vocab().values()), tokenizer.eos_token
        self._padding = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
        self._openers = _turn_openers(tokenizer)
        self._full = wrapped_width(rows)
        if marks is None and settings.field and isinstance(rows, CollatedRows):
            marks = _marks(rows, settings.field)
        self._replacer.survey(self._records(rows, marks or ()))

        self._copies: dict[bytes, _Copies] = {}
        number = -1
        for number, (document, decoded, found) in enumerate(self._with_seams(rows)):
            copies = self._copies.setdefault(document.key(), _Copies(number, []))
            if splices := self._draw(document, decoded, number, found):
                copies.splices.append(splices)
        self.counts, self.summary = self._replacer.counts.copy(), self._replacer.summary
        # How often each repeated document has been served, by its number, and how many new ones.
        self._turns: dict[str, int] = {"new": number + 1}

    def __call__(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        batch, ranks = Batch.of(inputs), Ranks.current()
        splices: list[list[Splice]] = [[] for _ in batch.ids]
        for document in self._documents(batch):
            copies = self._copies.get(document.key())
            if copies is None:
                decoded = self._splicer.decode(document.ids, document.is_target)
                own = self._draw(document, decoded, self._turn("new", ranks))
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

    def _draw(
        self, document: _Document, decoded: Decoded, number: int, found: Sequence[Match] = ()
    ) -> list[Splice]:
        text = Text(decoded.text, public=self._public_spans(document, decoded), found=found)
        return self._splicer.splices(decoded, self._replacer.edits([text], number)[0])

    def _documents(self, batch: Batch) -> Iterator[_Document]:
        ids, depth, targets = (t.cpu().numpy() for t in (batch.ids, batch.depth, batch.loss_mask))
        # Padding is not always masked, and must leave a document the same.
        is_content = targets | ~np.isin(ids, [0, *self._special])
        for row in range(len(ids)):
            for start, stop in runs(depth[row] > 0):
                size = len(np.trim_zeros(is_content[row, start:stop], "b"))
                span = slice(start - 1, start + size)
                yield _Document(row, start - 1, ids[row, span].astype(np.int64), targets[row, span])

    def _records(
        self, rows: Iterable[Mapping[str, Any]], marks: Iterable[Sequence[str]]
    ) -> Iterator[tuple[str, list[Text], Sequence[str]]]:
        marked = zip(rows, itertools.chain(marks, itertools.repeat(())), strict=False)
        with progress_bar("Looking for secrets", None, shown=Ranks.current().is_main) as advance:
            for index, (row, own) in enumerate(marked):
                for document in self._documents(batch := Batch.of(row)):
                    if document.ids.max() > self._largest_id:
                        raise InputError(
                            f"Row {index} has a token that the tokenizer lacks, so its secrets "
                            "cannot be found. Pass the tokenizer that made the data."
                        )
                    for text in self._texts(document, is_full=batch.width == self._full):
                        yield f"row {index}", [text], own
                advance(1)

    def _texts(self, document: _Document, *, is_full: bool) -> Iterator[Text]:
        """The document. If it is several records run together, each whole one too."""
        decoded = self._splicer.decode(document.ids, document.is_target)
        text, public = decoded.text, self._public_spans(document, decoded)
        turns = list(self._openers.finditer(text)) if self._openers else []
        # Many trainers put a loss on the prompts too, so labels alone do not tell.
        is_answer = mask_of(_characters(decoded, document.is_target), len(text))
        is_answer[: turns[0].start() if turns else 0] = False
        for turn, after in itertools.pairwise([*turns, None]):
            is_answer[turn.start() : after and after.start()] &= turn["answer"] is not None
        starts = [turn.start() for turn in turns if turn["answer"] is None]
        if not turns and self._end:
            starts = [end.end() for end in re.finditer(re.escape(self._end), text)]
        if not (is_full and len(starts) > 1):
            yield Text(text, runs(is_answer), public)
            return
        # Copies of a record would otherwise pass for different ones, by their neighbours.
        yield Text(text, (), public)
        is_public = mask_of(public, len(text))
        for part in itertools.starmap(slice, itertools.pairwise(starts)):
            yield Text(text[part], runs(is_answer[part]), runs(is_public[part]))

    def _with_seams(
        self, rows: Iterable[Mapping[str, Any]]
    ) -> Iterator[tuple[_Document, Decoded, list[Match]]]:
        """Each document, with the secrets that show only if its row is read with the next one."""
        last: tuple[_Document, Decoded, list[Match]] | None = None
        is_cut = False
        for row in rows:
            for document in self._documents(Batch.of(row)):
                decoded, found = self._splicer.decode(document.ids, document.is_target), []
                if last and is_cut and not decoded.is_special[0]:
                    before, found = _across(last[1].text, decoded.text, self._settings.patterns)
                    last[2].extend(before)
                yield from [last] if last else ()
                last = document, decoded, found
                reaches_end = document.start + len(document.ids) == self._full
                is_cut = reaches_end and not decoded.is_special[-1]
        yield from [last] if last else ()

    def _public_spans(self, document: _Document, decoded: Decoded) -> list[Span]:
        if not self._public:
            return []
        return _characters(decoded, self._public.mask(bare_example(document.ids)))


def _characters(decoded: Decoded, tokens: Mask) -> list[Span]:
    return [Span(decoded.starts[start], decoded.stops[stop - 1]) for start, stop in runs(tokens)]


def _across(first: str, second: str, patterns: Sequence[str]) -> tuple[list[Match], list[Match]]:
    """In each text, the parts of secrets that run from one to the other, or follow their cue."""
    tail = first[-_SEAM:]
    before, after = [], []
    # Any word may lengthen an e-mail address. One that is whole already loses nothing by the cut.
    whole = {match.start - len(tail) for match in find_pii(tail) if match.kind == "email"}
    for kind, start, stop in find_pii(tail + second[:_SEAM], patterns):
        start, stop = start - len(tail), stop - len(tail)
        if kind in UNCERTAIN or stop <= 0 or start > _SEAM // 2 or start in whole:
            continue
        if start < 0:
            before.append(Match("part", len(first) + start, len(first)))
        after.append(Match("part" if start < 0 else kind, max(start, 0), stop))
    return before, after


def _turn_openers(tokenizer: Any) -> re.Pattern[str] | None:
    """What the chat template writes before a prompt, or before an `answer`."""
    roles, between = ("user", "assistant", "user"), []
    chat = [{"role": role, "content": "\ue000"} for role in roles]
    # With no template, or one that refuses this chat, the labels alone say what is an answer.
    with contextlib.suppress(Exception):
        between = tokenizer.apply_chat_template(chat, tokenize=False).split("\ue000")[1:3]
    if len(between) < 2 or between[0] == between[1] or not all(map(str.strip, between)):
        return None
    answer, prompt = (r"\s*".join(map(re.escape, text.split())) for text in between)
    return re.compile(f"(?P<answer>{answer})|{prompt}")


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
