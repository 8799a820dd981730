"""The units that differential privacy protects, and the set-ups in which it could not.

The proof needs each unit's rows to be the same whatever other units there are, and its text to
stand in no other unit.
"""

from collections import defaultdict
from itertools import groupby

from memguard._common.errors import InputError
from memguard.data.tokens import Example, Source
from memguard.model_loading import is_fine_tuned, recorded_base
from memguard.tuning.recipe import Privacy
from memguard.tuning.splits import Split


def units_of(split: Split) -> list[list[Example]]:
    """A person's examples, or without `group_by` a record's. Copies count once."""
    units: defaultdict[object, dict[bytes, Example]] = defaultdict(dict)
    for source, parts in groupby(split.train, lambda example: example.record):
        record = list(parts)
        key = split.people[source] if split.group_by else _identity(record)
        units[key] |= {example.content(): example for example in record}
    return [list(unit.values()) for unit in units.values()]


def check_sound(model: str, split: Split, privacy: Privacy) -> None:
    """Refuses with every reason at once."""
    problems = [*_in_reading(split), *(_in_people(split) if split.group_by else ())]
    if not privacy.public_start and (is_fine_tuned(model) or recorded_base(model)):
        problems.append(
            f"{model} is a fine-tune already, and may know these records. Start from its base, "
            "or add --public-start if it saw no data that needs protecting."
        )
    if problems:
        lines = "".join(f"\n  - {problem}" for problem in problems)
        raise InputError(f"This would void the guarantee of --epsilon:{lines}")


def _in_reading(split: Split) -> list[str]:
    corpus, problems = split.corpus, []
    if corpus.options.max_records is not None:
        problems.append(
            "With --max-records, one record's presence decides another's. Give a shorter file."
        )
    if "token-ids" in corpus.layouts:
        is_packed = any(example.source.part is not None for example in split.train)
        if is_packed or not split.group_by or len(corpus.layouts) > 1:
            problems.append(
                "A row of token ids may pack several records, or hold a piece of one. Give the "
                "text, or only unpacked rows, with --group-by to say whose each is."
            )
    if "tree" in corpus.layouts and any(
        layout.kind == "tree" and record.has("parent_id")
        for record, layout, _ in corpus.with_records()
    ):
        problems.append(
            "Replies are read after the rows that they answer, so one row's text stands in "
            "several units. Give a row for each conversation, or add --text-field."
        )
    return problems


def _in_people(split: Split) -> list[str]:
    nameless, shared = list[Source](), list[tuple[Source, Source]]()
    first_seen: dict[bytes, Source] = {}
    for example in split.train:
        source = example.record
        if not split.people[source]:
            nameless.append(source)
            continue
        first = first_seen.setdefault(example.identity(), source)
        is_others = split.people[first] != split.people[source]
        if is_others and split.public.private(example).loss_mask.any():
            shared.append((first, source))
    problems = []
    if nameless:
        problems.append(
            f"Records with no single value in {split.group_by!r}: {len(set(nameless)):,}, such as "
            f"{nameless[0]}. They may be anyone's. Fill the field in, or remove them."
        )
    # Merging the two people, or dropping the copies, would let one unit change another.
    if shared:
        problems.append(
            f"Records that also stand under another {split.group_by!r}: {len(shared):,}, such as "
            f"{shared[0][0]} and {shared[0][1]}. Give them one id, remove them, or name stock "
            "text with --public."
        )
    return problems


def _identity(record: list[Example]) -> frozenset[bytes]:
    return frozenset(example.identity() for example in record)
