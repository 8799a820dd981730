"""What the records hold, learnt in one pass before any model loads."""

import hashlib
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memguard.attacks.duplicates import Sketch, clusters, sketch
from memguard.attacks.probes import MIN_TARGET_TOKENS, has_target
from memguard.attacks.secret_probes import Secret
from memguard.auditing.settings import Settings
from memguard.data.corpus import Corpus
from memguard.data.layouts import Fields
from memguard.errors import InputError
from memguard.example import Example, Ids, Mask
from memguard.pii.finder import SecretFinder
from memguard.progress import progress_bar


class Dataset:
    """Of the training records, each known by its index in the corpus. Hashes stay in memory."""

    def __init__(self, corpus: Corpus, settings: Settings, canaries: set[bytes]) -> None:
        self.corpus, self._settings = corpus, settings
        self.finder = _finder(corpus, settings)
        self.secrets: dict[int, list[Secret]] = {}
        self.group_numbers: dict[str, int] = {}
        self.groups: list[int | None] = []
        self.sketches: list[Sketch] = []
        self.identities: list[bytes] = []
        self._shared_opening: Ids | None = None
        self._read()

        self.copies = Counter(self.identities)
        self.clusters = clusters(self.sketches)
        self.cluster_sizes = np.bincount(self.clusters)
        is_record = np.array([identity not in canaries for identity in self.identities])
        self.canary_records = int((~is_record).sum())
        self.population = int(is_record.sum())
        self.in_sample = self._draw(is_record)
        # A sample bounds a rate, but says nothing about a secret outside it.
        self.audited = self.in_sample.copy()
        self.audited[list(self.secrets)] = is_record[list(self.secrets)]
        check_targets(corpus, self.in_sample, settings.start)

    @property
    def is_partial(self) -> bool:
        """Whether `max_records` left records unread."""
        if (most := self.corpus.options.max_records) is None:
            return False
        try:
            return next(itertools.islice(self.corpus.source.whole(), most, None), None) is not None
        except InputError:
            return True

    def digest(self) -> bytes:
        secrets = [(at, [(s, s.text) for s in found]) for at, found in self.secrets.items()]
        parts = (self.corpus.survey.digest, self.audited.tobytes(), ascii(secrets).encode())
        return hashlib.sha256(b"".join(parts)).digest()

    def _read(self) -> None:
        corpus, leads = self.corpus, {}
        with progress_bar("Looking for secrets", corpus.survey.records) as advance:
            for index, (record, layout, example) in enumerate(corpus.with_records()):
                self.identities.append(example.identity())
                self.sketches.append(sketch(example))
                self.groups.append(self._group(record))
                self._narrow_opening(example.ids)
                if self.finder and (found := self.finder.find(record, layout, example)):
                    self.secrets[index], leads[index] = found, int(example.supervised.argmax())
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

    def _narrow_opening(self, ids: Ids) -> None:
        if len(ids):
            shared = ids if self._shared_opening is None else self._shared_opening[: len(ids)]
            differs = np.append(shared != ids[: len(shared)], True)
            self._shared_opening = shared[: differs.argmax()]

    def _group(self, record: Fields) -> int | None:
        value = record.get(self._settings.group_by) if self._settings.group_by else None
        if isinstance(value, float) and value.is_integer():  # a column of ids with a gap in it
            value = int(value)
        if value is None or not (name := str(value).strip()):
            return None
        return self.group_numbers.setdefault(name, len(self.group_numbers) + 1)

    def _draw(self, is_record: Mask) -> Mask:
        size, candidates = self._settings.sample, np.flatnonzero(is_record).tolist()
        if size is None or size >= len(candidates):
            return is_record
        drawn = np.zeros_like(is_record)
        drawn[random.Random(self._settings.seed).sample(candidates, size)] = True
        return drawn


def chosen(corpus: Corpus, mask: Mask) -> Iterator[tuple[int, Example]]:
    return ((at, example) for at, example in enumerate(corpus) if at < len(mask) and mask[at])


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


def check_targets(corpus: Corpus, mask: Mask, start: int | None) -> None:
    if not any(has_target(example, start) for _, example in chosen(corpus, mask)):
        where = "" if start is None else f" after --start {start} and a prompt"
        raise InputError(
            f"{corpus.source.name}: nothing to probe: none of the {mask.sum():,} records has "
            f"{MIN_TARGET_TOKENS} supervised tokens in a row{where}. "
            "Check with `memguard inspect` that the right field is read."
        )
