"""Statistics of the records (secrets, copies, people), gathered before any model loads."""

import hashlib
import itertools
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memguard._common.errors import InputError
from memguard._common.progress import progress_bar
from memguard.attacks.duplicates import Sketch, clusters, sketch
from memguard.attacks.own_text import Owners
from memguard.attacks.prompts import MIN_TARGET_TOKENS, has_target
from memguard.attacks.secrets import Secret
from memguard.attacks.short_answers import Patterns, ShortAnswers
from memguard.auditing.manifest import KnownSurrogates
from memguard.auditing.report import DataInfo
from memguard.auditing.settings import Settings
from memguard.data.corpus import Corpus, data_hash
from memguard.data.layouts import Record
from memguard.data.public import Public
from memguard.data.tokens import WORD, Example, Ids, Mask, Span, mask_of, text_of
from memguard.secrets import SecretFinder

# A system prompt is nobody's own once most records, and this many owners, have it.
_PROMPT_OWNERS = 5
_TEMPLATE_RECORDS = 3


class Dataset:
    """The training records, each known by its index in the corpus. Hashes stay in memory."""

    def __init__(self, corpus: Corpus, settings: Settings) -> None:
        self.corpus, self._settings = corpus, settings
        # The data is hashed between two readings that must agree, so the hash is of what is tested.
        self.info = _describe(corpus)
        canaries = _canary_identities(corpus, settings)
        self.finder = _finder(corpus, settings)
        self.public = Public(corpus.options.public, corpus.tokenizer, corpus.options)
        self.surrogates = KnownSurrogates(corpus)
        self.owners = Owners(corpus.tokenizer)
        self.secrets: dict[int, list[Secret]] = {}
        self.public_secrets: set[int] = set()
        self.group_numbers: dict[str, int] = {}
        self.groups: list[int | None] = []
        self._prompts: list[tuple[int, ...]] = []
        self._shared_opening: Ids | None = None
        # For each example, the index of its record's first one.
        self._records: list[int] = []
        self._read()
        corpus.ledger.also_aside |= dict.fromkeys(self.surrogates.set_aside)

        self.shared_prompts = self._shared_prompts()
        self._names = list(map(_words_of, ["", *self.group_numbers]))
        self._patterns = Patterns()
        for index, example in chosen(corpus, self.owners.first_copies):
            self._patterns.add(self.short_answers(example, index).patterns())
        self.cluster_sizes = np.bincount(self.owners.clusters)
        is_record = np.array([identity not in canaries for identity in self.owners.identities])
        firsts = np.unique(self._records)
        self.population = int(is_record[firsts].sum())
        self.info.canary_records = len(firsts) - self.population
        self.info.shared_prompts = len(self.shared_prompts)
        if settings.group_by:
            self.info.groups = len(self.group_numbers)
        self.in_sample = np.isin(self._records, self._draw(firsts[is_record[firsts]].tolist()))
        # A sample bounds a rate, but says nothing about a secret outside it.
        self.audited = self.in_sample.copy()
        self.audited[list(self.secrets)] = is_record[list(self.secrets)]
        self.check_targets(corpus, self.in_sample)

    @property
    def is_partial(self) -> bool:
        """Whether `max_records` left records unread."""
        if (most := self.corpus.options.max_records) is None:
            return False
        try:
            return next(itertools.islice(self.corpus.source.whole(), most, None), None) is not None
        except InputError:
            return True

    def private(self, example: Example) -> Example:
        """With no public text, surrogate or shared system prompt as a target."""
        prompts = [span for key, span in _prompts(example) if key in self.shared_prompts]
        aside = self.public.mask(example) | mask_of(prompts, len(example))
        aside |= self.surrogates.mask(example)
        return replace(example, loss_mask=example.loss_mask & ~aside)

    def short_answers(self, example: Example, index: int | None = None) -> ShortAnswers:
        """Of a training record by its index, or of a held-out one."""
        person = 0 if index is None else self.groups[index] or 0
        vocabulary, names = self.owners.vocabulary, self._names[person]
        return ShortAnswers(self.private(example), vocabulary, self._patterns, names)

    def digest(self) -> bytes:
        secrets = [(at, [(s, s.text) for s in found]) for at, found in self.secrets.items()]
        parts = [self.corpus.survey.digest, self.audited.tobytes(), ascii(secrets).encode()]
        parts.append(self.surrogates.digest)
        if self.public:
            parts += (np.packbits(self.public.mask(example)).tobytes() for example in self.corpus)
        return hashlib.sha256(b"".join(parts)).digest()

    def check_targets(self, corpus: Corpus, mask: Mask) -> None:
        if (start := self._settings.start) is None:
            records = (self.short_answers(example) for _, example in chosen(corpus, mask))
            if any(has_target(record.example) or record.is_tested for record in records):
                return
        elif any(has_target(example, start) for _, example in chosen(corpus, mask)):
            return
        wanted = (
            f"{MIN_TARGET_TOKENS} supervised tokens in a row after --start {start} and a prompt"
        )
        raise InputError(
            f"{corpus.source.name}: nothing to probe: none of the {mask.sum():,} records has "
            f"{'a few words that are not public' if start is None else wanted}. "
            "Check with `memguard inspect` that the right field is read."
        )

    def _read(self) -> None:
        corpus, leads, last, first = self.corpus, {}, None, 0
        with progress_bar("Looking for secrets", corpus.survey.records) as advance:
            for index, (record, layout, example) in enumerate(corpus.with_records()):
                if example.record != last:
                    last, first = example.record, index
                self._records.append(first)
                self.groups.append(self._group(record))
                self._prompts.append(tuple(key for key, _ in _prompts(example)))
                self._narrow_opening(example.ids)
                self.surrogates.add(record, example)
                found = self.finder.find(record, layout, example) if self.finder else []
                if found := self._not_public(found, example):
                    self.secrets[index], leads[index] = found, _lead(example)
                self.owners.add(example, self.groups[-1], (secret.number for secret in found))
                advance(1)
        shared = 0 if self._shared_opening is None else len(self._shared_opening)
        for index, found in self.secrets.items():
            opening = min(shared, leads[index])
            self.secrets[index] = [replace(s, opens=s.span.start <= opening) for s in found]
        settings = self._settings
        if settings.group_by and not self.group_numbers:
            raise _no_field(corpus, "--group-by", settings.group_by)
        if settings.secrets.field and self.finder and not self.finder.has_marks:
            raise _no_field(corpus, "--secret-field", settings.secrets.field)

    def _not_public(self, found: list[Secret], example: Example) -> list[Secret]:
        if not found:
            return []
        public = self.public.mask(example)
        self.public_secrets |= {s.number for s in found if public[slice(*s.span)].all()}
        aside = public | self.surrogates.mask(example)
        return [secret for secret in found if not aside[slice(*secret.span)].all()]

    def _shared_prompts(self) -> set[int]:
        distinct = self.owners.first_copies
        holders = Counter(
            key for keys in itertools.compress(self._prompts, distinct) for key in set(keys)
        )
        half = distinct.sum() / 2
        return {
            key
            for key, records in holders.items()
            if records > half
            and len(set(self.owners.numbers[[key in keys for keys in self._prompts]]))
            >= _PROMPT_OWNERS
        }

    def _narrow_opening(self, ids: Ids) -> None:
        if len(ids):
            shared = ids if self._shared_opening is None else self._shared_opening[: len(ids)]
            differs = np.append(shared != ids[: len(shared)], True)
            self._shared_opening = shared[: differs.argmax()]

    def _group(self, record: Record) -> int | None:
        name = self.person(record)
        return self.group_numbers.setdefault(name, len(self.group_numbers) + 1) if name else None

    def person(self, record: Record) -> str:
        value = record.get(self._settings.group_by) if self._settings.group_by else None
        if isinstance(value, float) and value.is_integer():  # a column of ids with a gap in it
            value = int(value)
        return "" if value is None else str(value).strip()

    def _draw(self, records: list[int]) -> list[int]:
        size = min(self._settings.sample or len(records), len(records))
        return random.Random(self._settings.seed).sample(records, size)


class HeldOut:
    """Held-out records, less those that the model saw after all."""

    def __init__(self, corpus: Corpus, training: Dataset) -> None:
        self.corpus, self.info = corpus, _describe(corpus)
        seen = {key for example in training.corpus for key in _keys(example, corpus)}
        self.audited = np.array([seen.isdisjoint(_keys(example, corpus)) for example in corpus])
        self.info.overlap = int((~self.audited).sum())
        sketches = [sketch(example) for example in corpus]
        variants = self.audited & _is_variant(sketches, training.owners)
        self.info.near_duplicates = int(variants.sum())
        self.audited &= ~variants
        if not self.audited.any():
            raise InputError(
                f"{corpus.source.name}: all {len(self.audited):,} held-out records also occur in "
                "the training data, or nearly. Give records that the model never saw."
            )
        training.check_targets(corpus, self.audited)
        records = corpus.with_records() if training.group_numbers else ()
        people = enumerate(training.person(record) for record, _, _ in records)
        self.of_known_people = {at for at, name in people if name in training.group_numbers}


def chosen(corpus: Corpus, mask: Mask) -> Iterator[tuple[int, Example]]:
    return ((at, example) for at, example in enumerate(corpus) if at < len(mask) and mask[at])


def _describe(corpus: Corpus) -> DataInfo:
    records = corpus.survey.records
    return DataInfo(
        name=corpus.source.name,
        sha256=data_hash(corpus.source),
        records=records,
        layouts=sorted(corpus.layouts),
        fields=sorted(corpus.fields),
        templates=sorted(corpus.templates),
    )


def _canary_identities(corpus: Corpus, settings: Settings) -> set[bytes]:
    if (canaries := settings.canaries) is None:
        return set()
    records = list(map(canaries.filled, canaries.repeats))
    planted = Corpus(records, corpus.tokenizer, replace(corpus.options, max_records=None))
    try:
        return {example.identity() for example in planted.read()}
    except InputError as error:
        raise InputError(f"The canaries were planted in data of another layout: {error}") from None


def _prompts(example: Example) -> list[tuple[int, Span]]:
    """Its system prompt and list of tools, each with a hash."""
    spans = [turn.span for turn in example.turns if turn.role in ("system", "tools")]
    return [(hash(example.ids[slice(*span)].tobytes()), span) for span in spans]


def _lead(example: Example) -> int:
    """How many tokens come before the record's own words may begin."""
    starts = (turn.span.start for turn in example.turns if turn.role not in ("system", "tools"))
    return max(next(starts, 0), int(example.loss_mask.argmax()))


def _words_of(name: str) -> set[str]:
    return {word for word in WORD.findall(name.casefold()) if len(word) > 2}


def _finder(corpus: Corpus, settings: Settings) -> SecretFinder | None:
    options = settings.secrets
    if corpus.tokenizer is not None and settings.start is None:
        return SecretFinder(options, corpus.tokenizer)
    if options.patterns or options.field or options.names:
        raise InputError("Probing secrets needs a tokenizer (--tokenizer), and no --start.")
    return None


def _no_field(corpus: Corpus, flag: str, field: str) -> InputError:
    return InputError(
        f"{corpus.source.name}: no record has a value in the field {field!r}, which {flag} names. "
        "`memguard inspect` lists the fields."
    )


def _is_variant(sketches: list[Sketch], training: Owners) -> Mask:
    """Whether each nearly equals one training record. What resembles many is a mere template."""
    known = len(training.sketches)
    leaders = clusters(training.sketches + sketches).tolist()
    distinct = Counter(leader for leader, _ in set(zip(leaders, training.identities, strict=False)))
    return np.array([0 < distinct[leader] < _TEMPLATE_RECORDS for leader in leaders[known:]])


def _keys(example: Example, corpus: Corpus) -> list[bytes]:
    """A record is the same though its case, spaces or punctuation were saved differently."""
    if corpus.tokenizer is None:
        return [example.identity()]
    words = re.sub(r"\W+", "", text_of(corpus.tokenizer, example.ids.tolist()).casefold())
    return [example.identity(), hashlib.blake2b(words.encode(), digest_size=8).digest()]
