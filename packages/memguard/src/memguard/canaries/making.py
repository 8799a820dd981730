"""Drawing canaries: records with the data's layout, turns and lengths, and each with a code."""

import itertools
import json
import random
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from memguard._common.chats import is_chat, literal, to_python
from memguard._common.errors import InputError
from memguard.attacks.epsilon import guesses_for
from memguard.canaries.listing import SLOT, Canaries, Toss
from memguard.canaries.style import Passage, Style, chunks, joined, made_up_word
from memguard.data.canary_codes import CODE_WORDS, CUE
from memguard.data.contents import Content
from memguard.data.corpus import parse
from memguard.data.layouts import SYSTEM_KEYS, Layout, Record
from memguard.data.marks import marked_texts
from memguard.data.options import DataOptions
from memguard.data.sources import RecordSource
from memguard.data.tokens import PieceDecoder, Source, TokenRow
from memguard.pii.detectors import Secrets, find_pii
from memguard.pii.names import name_finder
from memguard.pii.spellings import Known, Spellings

# Beyond these, few guesses or the slack for delta keep the bound low.
_FEWEST_TOSSES, _MOST_TOSSES = 20, 10_000
# The style is learnt from so many records, and so much of each.
_SAMPLE, _TURNS, _CHARACTERS = 2000, 9, 1500
# In words. A long canary dilutes its code, and one that is ranked is read thousands of times.
_LONGEST_TURN, _LONGEST_RANKED, _BEFORE_CODE, _USUAL_TURN = 100, 12, 10, 16
_ANSWERING = ("assistant", "text")


def check_tosses(count: int) -> None:
    if not isinstance(count, int) or not _FEWEST_TOSSES <= count <= _MOST_TOSSES:
        raise InputError(
            f"The canaries that get a coin toss (--tosses) must number from {_FEWEST_TOSSES} to "
            f"{_MOST_TOSSES:,}."
        )


class Maker:
    """Makes canaries like the first record of `source`, and like the others that have its layout.

    With `layout_only`, nothing of what the records say, not even a length, bears on a canary.
    Nor does anything of the records at the places `without`.
    """

    def __init__(
        self,
        source: RecordSource,
        options: DataOptions,
        seed: int,
        *,
        group_by: str | None = None,
        secrets: Secrets | None = None,
        layout_only: bool = False,
        without: Collection[Source] = (),
    ) -> None:
        self._seed, self._group_by = seed, group_by
        # Leaves room for the code, at up to two tokens a word in each of three fields.
        self._longest = min(max((options.max_length or 10**6) // 8 - 4, 1), _LONGEST_TURN)
        self.first, self._layout, _ = next(parse(source, options))
        self._has_fields = not isinstance(to_python(next(iter(source))[1]), str | list)
        self._fields = _fields_of(self.first, self._layout)
        # Another file may have other columns, so the canaries go among records like the first.
        self.is_host: list[bool] = []

        def read() -> Iterator[tuple[Record, Layout, list[Content]]]:
            parsed = () if layout_only else parse(source, options)
            return (one for one in parsed if one[0].source not in without)

        sample = self._sampled(read(), secrets or Secrets())
        self.style = Style(sample)
        for _, _, contents in read():
            for passage in _passages(contents):
                self.style.avoid(passage.text)
        shapes = (self._shape(passages) for _, passages in sample)
        self._shapes = list(filter(None, shapes)) or [self._usual_shape()]

    def canaries(
        self, repeats: Sequence[int], each: int, digits: int, tosses: int, tokenizer: Any = None
    ) -> Canaries:
        """`each` codes for every number of `repeats`, and `tosses` canaries for as many coins."""
        counts = [count for count in (0, *sorted(set(repeats))) for _ in range(each)]
        rng = random.Random(f"canaries:{self._seed}")
        codes = dict(zip(rng.sample(range(10**digits), len(counts)), counts, strict=True))
        shape = rng.choice(self._shapes)
        opening = [(*voice, min(n, _LONGEST_RANKED)) for *voice, n in shape[: self._at(shape) + 1]]
        record = self._record(opening, SLOT, rng)
        # The coins have a stream of their own, so that nothing in a canary tells how its coin fell.
        coins, words = random.Random(f"coins:{self._seed}"), _code_words(tokenizer, rng)
        made = (
            self._record(rng.choice(self._shapes), " ".join(code), rng)
            for code in (itertools.islice(words, CODE_WORDS) for _ in range(tosses))
        )
        return Canaries(
            record=record,
            digits=digits,
            repeats=codes,
            tosses=tuple(Toss(one, coins.random() < 0.5) for one in made),
            guesses=guesses_for(tosses),
        )

    def _sampled(
        self, parsed: Iterable[tuple[Record, Layout, list[Content]]], secrets: Secrets
    ) -> list[tuple[str, list[Passage]]]:
        """By reservoir sampling. Each comes with its owner, or "" for none."""
        sample: list[tuple[str, list[Passage], list[str]]] = []
        rng, hosts = random.Random(f"style:{self._seed}"), 0
        for record, layout, contents in parsed:
            self.is_host.append((record.names, layout) == (self.first.names, self._layout))
            hosts += self.is_host[-1]
            at = len(sample) if hosts <= _SAMPLE else rng.randrange(hosts)
            if self.is_host[-1] and at < _SAMPLE:
                person = record.get(self._group_by) if self._group_by else None
                passages = itertools.islice(_passages(contents), _TURNS)
                kept = [one._replace(text=one.text[:_CHARACTERS]) for one in passages]
                marks = marked_texts(record, layout, secrets.field) if secrets.field else []
                sample[at : at + 1] = [("" if person is None else str(person), kept, marks)]
        # What one record marks may stand unmarked in another.
        marked = Spellings({Known(mark, "marked") for *_, marks in sample for mark in marks})
        find_names = name_finder(secrets.names)

        def blanked(passage: Passage) -> Passage:
            text, signs = passage.text, list(passage.text)
            found = (*find_pii(text, secrets.patterns), *find_names(text), *marked.find(text))
            for _, start, stop in found:
                signs[start:stop] = re.sub(r"\S", "0", text[start:stop])
            return passage._replace(text="".join(signs))

        return [(person, list(map(blanked, passages))) for person, passages, _ in sample]

    def _shape(self, passages: list[Passage]) -> list[tuple[str, str, int]]:
        """Fields, roles and lengths, to the last answer. Templates want roles to alternate."""
        spoken = (one for one in passages if one.role != "tool" and one.field in self._fields)
        shape = [
            (*voice, min(len(chunks(next(alike).text)), self._longest))
            for voice, alike in itertools.groupby(spoken, lambda one: (one.field, one.role))
        ]
        while shape and not self._is_answer(*shape[-1][:2]):
            shape.pop()
        return shape

    def _usual_shape(self) -> list[tuple[str, str, int]]:
        *asking, answer = self._layout.fields
        asking, length = asking or [answer] * (self._layout.kind == "chat"), _USUAL_TURN
        asking = asking[:1] if self._layout.kind == "alpaca" else asking
        turns = [*((name, "user") for name in asking), (answer, "assistant")]
        return [(name, role, min(length, self._longest)) for name, role in turns]

    def _is_answer(self, field: str, role: str) -> bool:
        return field == self._layout.fields[-1] and role in _ANSWERING

    def _at(self, shape: Sequence[tuple[Any, ...]]) -> int:
        """The code stands early in the first answer, which has a loss and is the last to be cut."""
        return next(at for at, (field, role, _) in enumerate(shape) if self._is_answer(field, role))

    def _record(self, shape: Sequence[tuple[Any, ...]], code: str, rng: random.Random) -> Any:
        turns: dict[str, list[tuple[str, str]]] = {}
        for at, (field, role, length) in enumerate(shape):
            if at == self._at(shape):
                words = self.style.write(field, role, max(length - CODE_WORDS, 1), rng)
                before, after = joined(words[:_BEFORE_CODE]), joined(words[_BEFORE_CODE:])
                text = f"{before} {CUE} {code}. {after}".strip()
            else:
                text = joined(self.style.write(field, role, length, rng))
            turns.setdefault(self._fields[field], []).append((role, text))
        values = self.first.values
        record = {name: "" if isinstance(value, str) else None for name, value in values.items()}
        record |= {name: _like(values[name], own) for name, own in turns.items()}
        return record if self._has_fields else next(iter(record.values()))


def _fields_of(first: Record, layout: Layout) -> dict[str, str]:
    """Those that a canary fills, each with its name as the records spell it."""
    is_refused = layout.kind in ("token-ids", "task", "preference", "tree")
    if is_refused or not all(first.spelling(name) for name in layout.fields if name in first):
        raise InputError(
            "Canaries can be planted in text, answers and chats that stand in top-level fields, "
            "not in token ids, preference pairs, trees or a labelled task. Plant them in the "
            "data of supervised fine-tuning, before tokenising."
        )
    names = [*layout.fields, *(name for name in SYSTEM_KEYS if isinstance(first.get(name), str))]
    return {name: spelt for name in names if (spelt := first.spelling(name))}


def _passages(contents: list[Content]) -> Iterator[Passage]:
    for content in contents:
        for turn in () if isinstance(content, TokenRow) else content.messages:
            if turn.content.strip():
                yield Passage(turn.source, turn.standard_role, turn.content)


def _code_words(tokenizer: Any, rng: random.Random) -> Iterator[str]:
    """Rare words that are one token each, since no other canary then trains that token.

    Without a tokenizer, or once those run out, made-up words.
    """
    if tokenizer is not None:
        decoder, size = PieceDecoder(tokenizer), len(tokenizer)
        # Vocabularies list common tokens first.
        for token in rng.sample(range(size // 3, size), size - size // 3):
            piece = decoder.decode(np.array([token]))[0]
            if re.fullmatch(" [a-z]{4,}", piece):
                yield piece[1:]
    while True:
        yield made_up_word(rng)


def _like(model: Any, turns: list[tuple[str, str]]) -> Any:
    """The turns as text, as a chat, or as a chat in a table's cell: whichever `model` is."""
    model = to_python(model)
    if not is_chat(model) or (isinstance(model, str) and not re.search("role|from", model)):
        return [turns[-1][1]] if isinstance(model, list) else turns[-1][1]
    first = (literal(model) if isinstance(model, str) else model)[0]
    chat = [_turn_like(first, role, text) for role, text in turns]
    return json.dumps(chat, ensure_ascii=False) if isinstance(model, str) else chat


def _turn_like(model: Mapping[str, Any], role: str, text: str) -> dict[str, Any]:
    if "from" in model:
        return {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text}
    if "parts" in model:
        return {"role": {"assistant": "model"}.get(role, role), "parts": [{"text": text}]}
    has_parts = is_chat(parts := to_python(model.get("content"))) and isinstance(parts, list)
    return {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}
