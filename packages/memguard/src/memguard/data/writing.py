"""Writing records back in the kind of file that they came from."""

import csv
import io
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

from memguard._common.errors import InputError, require
from memguard._common.files import OWNER_ONLY, mode_like, writing
from memguard._common.progress import progress_bar
from memguard.data.encoding import open_bytes
from memguard.data.folders import suffix_of
from memguard.data.layouts import KEY, VALUE, plain
from memguard.data.options import DataOptions
from memguard.data.sources import RecordSource
from memguard.example import Source

_FROM_MEMORY = "data.jsonl"


def check_apart(source: RecordSource, out: Path) -> None:
    """So that the original is neither moved aside nor read together with its copy."""
    target, original = out.resolve(), Path(source.name).expanduser().resolve()
    if source.descriptions:
        raise InputError(f"{source.name} only describes data. Give the data's own file.")
    if original.exists() and (
        target.is_relative_to(original) or original.is_relative_to(target / "data")
    ):
        raise InputError(f"{out} and {source.name} lie one inside the other. Choose another --out.")


def write_records(
    records: Iterable[tuple[Source, Any]],
    source: RecordSource,
    options: DataOptions,
    folder: Path,
    *,
    total: int,
) -> None:
    """Each to a file named like its own, in UTF-8. Tables get commas, or tabs if they are .tsv."""
    with writing(folder), progress_bar("Writing", total) as advance:

        def counted(placed: Iterable[tuple[Source, Any]]) -> Iterator[Any]:
            for _, record in placed:
                yield record
                advance(1)

        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
        modes = {name: mode_like(path) for name, path in source.files.items()}
        is_open = bool(modes) and OWNER_ONLY not in modes.values()
        folder.mkdir(0o777 if is_open else 0o700, parents=True)
        for name, placed in itertools.groupby(records, key=lambda item: item[0].file):
            path = folder / PurePosixPath(name or _FROM_MEMORY)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(modes.get(str(name), OWNER_ONLY))
            values, suffix = counted(placed), suffix_of(path)
            if suffix == ".parquet":
                _write_parquet(values, path, source.files[str(name)])
                continue
            # JSON may hold half of a surrogate pair, in a field that no one reads.
            with io.TextIOWrapper(open_bytes(path, "wb"), "utf-8", "backslashreplace", "") as file:
                if suffix in (".csv", ".tsv"):
                    _write_table(values, file, "\t" if suffix == ".tsv" else ",")
                elif suffix == ".txt":
                    end = "\n" if options.text_unit == "line" else "\n\n"
                    file.writelines(text + end for text in values)
                else:
                    _write_json(values, file, as_array=suffix == ".json")


def _write_table(records: Iterator[dict[str, str]], file: TextIO, delimiter: str) -> None:
    first = next(records)
    table = csv.DictWriter(file, list(first), delimiter=delimiter, extrasaction="ignore")
    table.writeheader()
    table.writerows(itertools.chain([first], records))


def _write_json(records: Iterator[Any], file: TextIO, *, as_array: bool) -> None:
    def encoded(value: Any) -> Any:
        return plain(value) if hasattr(value, "tolist") else str(value)

    def dumps(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=encoded)

    first = next(records)
    records = itertools.chain([first], records)
    lines = map(dumps, records)
    if as_array and isinstance(first, dict) and KEY in first:
        seen: Counter[str] = Counter()
        for record in records:
            key, fields = str(record[KEY]), {k: v for k, v in record.items() if k != KEY}
            file.write(",\n" if seen else "{\n")
            seen[key] += 1  # redacted keys, and those of canaries, may be alike
            key += f"-{seen[key]}" * (seen[key] > 1)
            file.write(f"{dumps(key)}: {dumps(fields.get(VALUE, fields))}")
        file.write("\n}\n")
    elif as_array:
        file.writelines((",\n" if index else "[\n") + line for index, line in enumerate(lines))
        file.write("\n]\n")
    else:
        file.writelines(line + "\n" for line in lines)


def _write_parquet(records: Iterator[Any], path: Path, original: Path) -> None:
    arrow, parquet = (require(name, "Writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    stored = parquet.read_schema(original)
    # A canary leaves the other columns empty.
    schema = arrow.schema([field.with_nullable(True) for field in stored], stored.metadata)
    with parquet.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(records, 1024)):
            writer.write_table(arrow.Table.from_pylist(batch, schema))
