"""A whole text, pair or chat to the ids that the model is given, and the tokens to pool."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probes._common.errors import InputError, at_line
from probes.corpus import Chat, Corpus, Sentence, Span, Splits, joined
from probes.features.alignment import check_ids, needs_prefix_space, start_token
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.features.templates import ChatTemplate, Rendered, Stretch

Mask = NDArray[np.bool_]
_FIELDS = ("input_ids", "offset_mapping", "special_tokens_mask")
_ROLES = ("system", "user", "assistant", "tool")
_NOTES = {
    "templated": "are already templated, and reach the model unchanged",
    "turnless": (
        "have turns that cannot be found: a mean reads the template's words too, and a role nothing"
    ),
    "transcript": 'are chats, and the model has no chat template: it reads "User: ..." lines',
    "dropped": "have text that the chat template leaves out, such as earlier reasoning",
    "role": "have a role that is not system, user, assistant or tool, which the model may not know",
}


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: NDArray[np.int32]
    pooled: Mask  # the tokens that the probe reads
    second: int | None = None  # where a pair's second text starts, for a model that is told


@dataclass(frozen=True)
class Spelt:
    """With what a page needs to show the tokens."""

    encoded: Encoded
    text: str
    offsets: list[Span]
    said: Mask  # the tokens that are not the template's or the tokenizer's own


class TextEncoder:
    """`options` must have their pooling resolved. `template` replaces the tokenizer's."""

    def __init__(
        self,
        model: TextModel,
        options: FeatureSettings,
        template: str | Mapping[str, str] | None = None,
    ) -> None:
        self._model, self._options, self._tokenizer = model, options, model.tokenizer
        self.template = ChatTemplate(model.tokenizer, template or model.tokenizer.chat_template)
        self._prefix = " " * (options.feed == "words" and needs_prefix_space(model.tokenizer))
        self._start = start_token(model) if model.is_causal else None
        added = model.tokenizer.added_tokens_decoder
        unknown = {model.tokenizer.unk_token_id} - {model.tokenizer.eos_token_id}
        self.special = sorted({number for number in added if added[number].special} - unknown)
        self._seen = Counter[str]()

    def splits(
        self, corpora: Splits[Corpus]
    ) -> tuple[Splits[Corpus], Splits[list[Encoded]], list[str]]:
        kept, encoded, notes = zip(*map(self.corpus, corpora), strict=True)
        return Splits(*kept), Splits(*encoded), [note for own in notes for note in own]

    def corpus(self, corpus: Corpus) -> tuple[Corpus, list[Encoded], list[str]]:
        """The rows that fit the model, their tokens, and notes. Nothing is ever truncated."""
        found = [(own, self.fitting(own, corpus.path)) for own in corpus.sentences]
        kept = [(sentence, encoded) for sentence, encoded in found if encoded]
        if not kept:
            raise InputError(f"{corpus.path}: every row is too long for {self._model.name}.")
        skipped = [sentence.line for sentence, encoded in found if not encoded]
        notes = self.notes(corpus.title, len(found), skipped)
        sentences, encoded = zip(*kept, strict=True)
        return dataclasses.replace(corpus, sentences=sentences), list(encoded), notes

    def fitting(self, sentence: Sentence, path: Path) -> Encoded | None:
        """None for a row that is too long, if those may be skipped."""
        encoded, limit = self.spell(sentence, path).encoded, self._model.max_tokens
        if limit is None or len(encoded.ids) <= limit:
            return encoded
        if self._options.skip_long:
            return None
        problem = f"this row has {len(encoded.ids):,} tokens, and {self._model.name} takes"
        raise at_line(path, sentence.line, f"{problem} {limit:,}. Split it, or pass --skip-long.")

    def notes(self, name: str, count: int, skipped: list[int]) -> list[str]:
        """On the `count` rows since the last call."""
        notes = [f"{n:,} of {count:,} rows {_NOTES[kind]}." for kind, n in self._seen.items()]
        if skipped:
            notes.append(
                f"{len(skipped):,} of {count:,} rows exceed {self._model.max_tokens:,} tokens and "
                f"are skipped, from line {skipped[0]}."
            )
        self._seen.clear()
        return [f"{name}: {note}" for note in notes]

    def spell(self, sentence: Sentence, path: Path) -> Spelt:
        try:
            spelt = self._spell(sentence)
        except InputError as error:
            raise at_line(path, sentence.line, str(error)) from error
        check_ids(self._model, int(spelt.encoded.ids.max()))
        return spelt

    def pooled_in_prompt(self, ids: NDArray[Any]) -> Mask:
        """Of a prompt that the user encoded: the tokens that are pooled along with its reply."""
        pooling, said = self._options.pooling, ~np.isin(ids, self.special)
        if pooling == "last-turn":
            return np.zeros_like(said)
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        rendered = self.template.turns_in(text) if found["input_ids"] == ids.tolist() else None
        if rendered:
            chosen = (own for own in rendered.stretches if pooling in ("mean", own.role))
            return _within(found["offset_mapping"], chosen)
        self._seen["turnless"] += 1
        return said & (pooling == "mean")

    def _spell(self, sentence: Sentence) -> Spelt:
        given = sentence.given or sentence.text
        if isinstance(given, Chat) and self.template.opens(given.written):
            given = given.written
        if isinstance(given, Chat):
            rendered = self.template.render(given)
            is_templated = bool(self.template.source)
            self._seen.update(["transcript"] * (not is_templated) + ["dropped"] * rendered.dropped)
            self._seen.update(["role"] * any(own.role not in _ROLES for own in rendered.stretches))
        elif isinstance(given, tuple):
            first, second = given
            stop = len(first) + 1 + len(second)
            turns = Stretch(0, len(first), 0, "user"), Stretch(len(first) + 1, stop, 1, "assistant")
            rendered, is_templated = Rendered("\n".join(given), list(turns), 1), False
            if not self._model.is_causal:
                return self._pair(rendered, first, second)
        elif is_templated := self.template.opens(given):
            self._seen["templated"] += 1
            rendered = self.template.turns_in(given) or Rendered(given, [], 0)
            if self.template.source and self._options.pooling == "mean" and not rendered.stretches:
                self._seen["turnless"] += 1
        elif self._options.feed == "words":
            rendered = Rendered(self._prefix + joined(sentence.words)[0], [], 0)
        else:  # spaces at its ends come of the file's layout, and a line break may be meant
            rendered = Rendered(given.strip(" \t"), [], 0)
        # Plain text may hold "[SEP]" as a word. A template has added every special token itself.
        found = self._tokenize(rendered.text, is_templated=is_templated)
        ids, offsets, added = (found[key] for key in _FIELDS)
        if not is_templated and self._start is not None and added[:1] != [1]:
            ids, offsets, added = [self._start, *ids], [(0, 0), *offsets], [1, *added]
        elif not ids:
            ids, offsets, added = [self._tokenizer.unk_token_id or 0], [(0, 0)], [0]
        is_own = np.isin(ids, self.special) if is_templated else np.array(added, bool)
        return self._pooled(rendered, ids, offsets, is_own)

    def _pair(self, rendered: Rendered, first: str, second: str) -> Spelt:
        """As an encoder was trained: with its separator, and a type for each token."""
        found = self._tokenize(first, second, is_templated=False)
        ids, offsets, added = (found[key] for key in _FIELDS)
        shifts = [(len(first) + 1) * (side == 1) for side in found.sequence_ids()]
        offsets = [(a + shift, b + shift) for (a, b), shift in zip(offsets, shifts, strict=True)]
        types = found.get("token_type_ids", [])
        second_at = types.index(1) if 1 in types else None
        return self._pooled(rendered, ids, offsets, np.array(added, bool), second_at)

    def _tokenize(self, *texts: str, is_templated: bool) -> Any:
        return self._tokenizer(
            *texts,
            add_special_tokens=not is_templated,
            split_special_tokens=not is_templated,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            verbose=False,
        )

    def _pooled(
        self,
        rendered: Rendered,
        ids: list[int],
        offsets: list[Span],
        is_added: Mask,
        second: int | None = None,
    ) -> Spelt:
        pooling, stretches = self._options.pooling, rendered.stretches
        said = (_within(offsets, stretches) if stretches else True) & ~is_added
        if pooling in ("first", "last"):  # special ones too: that is where models sum a text up
            pooled = np.arange(len(ids)) == (0 if pooling == "first" else len(ids) - 1)
        elif pooling == "mean":
            pooled = said if said.any() else np.ones_like(said)
        else:
            is_last = pooling == "last-turn"
            chosen = [
                own
                for own in stretches
                if (own.turn == rendered.last_turn if is_last else own.role == pooling)
            ]
            if not (pooled := _within(offsets, chosen) & said).any():
                what = "its last turn" if is_last else f"a turn of the {pooling}"
                raise InputError(
                    f"the probe reads {what}, and this row has no text there. "
                    "Give a chat that has, or train with another --pooling."
                )
        return Spelt(Encoded(np.array(ids, np.int32), pooled, second), rendered.text, offsets, said)


def _within(offsets: list[Span], stretches: Iterable[Stretch]) -> Mask:
    """The tokens that overlap any stretch."""
    starts, stops = np.array(offsets).T
    # Some tokenizers give a token of white space no width.
    stops = np.where(starts > 0, np.maximum(stops, starts + 1), stops)
    inside = np.zeros(max(stops) + 1, bool)
    for own in stretches:
        inside[own.start : own.stop] = True
    before = np.concatenate([[0], inside.cumsum()])
    return np.asarray(before[stops] > before[starts])
