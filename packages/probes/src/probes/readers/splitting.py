"""One labelled corpus to train, dev and test, so that nothing that is scored was trained on."""

import dataclasses
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from probes._common.errors import InputError
from probes.corpus import Corpus, Sentence, Splits, identity

SHARES = Splits(0.6, 0.2, 0.2)
_MISSING = {"n/a", "na", "<na>", "#n/a", "nan", "none", "null", "unknown", "-", "?"}


def split_corpus(
    corpus: Corpus, strata: Sequence[Hashable], seed: int
) -> tuple[Splits[Corpus], list[str]]:
    """Each split gets its share of each stratum, as nearly as whole units allow. With notes."""
    units = _units(corpus.sentences)
    random.Random(seed).shuffle(units)
    units.sort(key=len, reverse=True)  # the small ones then even out what the large ones leave
    totals = Counter(strata)
    lacking = [{stratum: share * n for stratum, n in totals.items()} for share in SHARES]
    members: Splits[list[int]] = Splits([], [], [])
    for unit in units:
        counts = Counter(strata[index] for index in unit)
        needs = [sum(n * own[s] / totals[s] ** 2 for s, n in counts.items()) for own in lacking]
        chosen = needs.index(max(needs))
        members[chosen].extend(unit)
        for stratum, count in counts.items():
            lacking[chosen][stratum] -= count
    parts = []
    for name, own in members._asdict().items():
        if len({strata[index] for index in own}) < min(2, len(totals)):
            raise InputError(
                f"{corpus.path} cannot be split so that {name} has two classes: its "
                f"{len(strata):,} rows are {len(units):,} once copies and groups are joined. "
                "Give more rows of each class, or --group-by a column with more values."
            )
        sentences = tuple(corpus.sentences[index] for index in sorted(own))
        parts.append(dataclasses.replace(corpus, sentences=sentences, part=name))
    sizes = "{:,} rows to train on, {:,} for dev and {:,} for test".format(*map(len, members))
    notes = [f"{corpus.path.name} is split into {sizes}.", *_on_groups(corpus), *_on_copies(corpus)]
    return Splits(*parts), notes


def _units(sentences: Sequence[Sentence]) -> list[list[int]]:
    """Rows that must stay together: copies, a group, and so two groups that share a text."""
    leader = list(range(len(sentences)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first: dict[Hashable, int] = {}
    for index, sentence in enumerate(sentences):
        for key in (identity(sentence), sentence.group):
            if key is not None:
                leader[find(index)] = find(first.setdefault(key, index))
    units = defaultdict(list)
    for index in range(len(sentences)):
        units[find(index)].append(index)
    return list(units.values())


def _on_groups(corpus: Corpus) -> list[str]:
    return [
        f"{count:,} rows have the group {group!r}, and stay in one split. If it marks a missing "
        "value, give each such row a group of its own."
        for group, count in Counter(own.group for own in corpus.sentences).items()
        if group and group.casefold() in _MISSING and count > 1
    ]


def _on_copies(corpus: Corpus) -> list[str]:
    first: dict[bytes, Sentence] = {}
    pairs = [(first.setdefault(identity(own), own), own) for own in corpus.sentences]
    if not (copies := len(pairs) - len(first)):
        return []
    note = f"{copies:,} rows are copies of earlier ones, and stay in the same split as those."
    if clashes := [(one, copy) for one, copy in pairs if one.label != copy.label]:
        lines = " and ".join(str(own.line) for own in clashes[0])
        note += f" {len(clashes):,} have another label than their original (lines {lines})."
    return [note]
