"""What memguard makes of a data set, without a model."""

from collections import Counter
from typing import Any

from memguard._common.stored import FORMAT_VERSION
from memguard.data.accounting import Ledger
from memguard.data.contents import Content
from memguard.data.corpus import parse
from memguard.data.layouts import printable_names
from memguard.data.options import DataOptions, for_data
from memguard.data.sources import Records, RecordSource
from memguard.data.tokens import TokenRow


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
    remaining = counts.total() / 2
    for median in sorted(counts):
        remaining -= counts[median]
        if remaining <= 0:
            break
    total = sum(length * count for length, count in counts.items())
    return {"min": min(counts), "median": median, "max": max(counts), "total": total}
