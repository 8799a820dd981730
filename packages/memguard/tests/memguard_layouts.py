"""Small data sets with a given passage in any place of any layout.

    hidden = hide(passage, folder, seed)   # then read or audit hidden.path

The seed picks the layout, the turn or field, the kind of file, its compression, its subfolder and
the record's position. Seeds 0 to `PLACES - 1` take each turn, field and stray place once.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import HealthCheck, settings
from memguard_kit import WORDS

# The same examples on every run, however slow the machine is.
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)


class Hidden(NamedTuple):
    path: Path
    # For a failing test's message.
    place: str
    # False where no trainer's layout reads the place, so that the passage can only be named.
    is_readable: bool


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(say, **more):
    return [turn("user", say()), turn("assistant", say(), **more)]


def sharegpt(say, *roles):
    return [{"from": role, "value": say()} for role in roles]


def reply(say, role, *replies):
    return {"message_id": "m1", "role": role, "text": say(), "replies": list(replies)}


def call(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "find", "arguments": arguments}}


def thinking(key):
    return lambda say: {
        "messages": [*exchange(say, **{key: say()}), *exchange(say, **{key: say()})]
    }


def anthropic(say):
    answer = [
        {"type": "thinking", "thinking": say(), "signature": "RXVZQkNrWUlC"},
        {"type": "text", "text": say()},
        {"type": "tool_use", "id": "t1", "name": "find", "input": {"query": say()}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "t1", "content": say()}]
    turns = [turn("user", say()), turn("assistant", answer), turn("user", result)]
    return {"system": say(), "messages": [*turns, turn("assistant", say())]}


def bedrock(say):
    answer = [
        {"reasoningContent": {"reasoningText": {"text": say()}}},
        {"toolUse": {"toolUseId": "t1", "name": "find", "input": {"query": say()}}},
    ]
    result = [{"toolResult": {"toolUseId": "t1", "content": [{"json": {"found": say()}}]}}]
    turns = [turn("user", [{"text": say()}]), turn("assistant", answer), turn("user", result)]
    return {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": say()}],
        "messages": [*turns, turn("assistant", [{"text": say()}])],
    }


def gemini(say):
    parts = [
        ("user", [{"text": say()}, {"text": say()}]),
        ("model", [{"functionCall": {"name": "find", "args": {"query": say()}}}]),
        ("user", [{"functionResponse": {"name": "find", "response": {"found": say()}}}]),
        ("model", [{"text": say(), "thought": True}, {"text": say()}]),
    ]
    return {
        "systemInstruction": {"role": "system", "parts": [{"text": say()}]},
        "contents": [{"role": role, "parts": some} for role, some in parts],
    }


def implicit_pair(say):
    prompt = [*exchange(say), turn("user", say())]
    return {name: [*prompt, turn("assistant", say())] for name in ("chosen", "rejected")}


def implicit_text_pair(say):
    prompt = f"\n\nHuman: {say()}\n\nAssistant: "
    return {"chosen": prompt + say(), "rejected": prompt + say()}


def tree(say):
    deep = reply(say, "prompter", reply(say, "assistant"), reply(say, "assistant"))
    return reply(say, "prompter", reply(say, "assistant", deep), reply(say, "assistant"))


# Each makes a record, and calls `say` for every text in it.
LAYOUTS = {
    "text": lambda say: {"text": say()},
    "completion": lambda say: {"prompt": say() + "\n", "completion": say()},
    "question": lambda say: {"system_prompt": say(), "question": say() + "\n", "answer": say()},
    "alpaca": lambda say: {"instruction": say(), "input": say(), "output": say()},
    "dolly": lambda say: {"instruction": say(), "context": say(), "response": say()},
    "alpaca with history": lambda say: {
        "system": say(),
        "history": [[say(), say()]],
        "instruction": say(),
        "output": say(),
    },
    "chat": lambda say: {"messages": [turn("system", say()), *exchange(say), *exchange(say)]},
    "chat completion": lambda say: {
        "prompt": [turn("user", say())],
        "completion": [turn("assistant", say())],
    },
    "sharegpt": lambda say: {"system": say(), "conversations": sharegpt(say, "human", "gpt")},
    "weights": lambda say: {"messages": [*exchange(say, weight=0), *exchange(say, weight=1)]},
    "text parts": lambda say: {
        "messages": [
            turn("user", [{"type": "text", "value": say()}]),
            turn("assistant", [{"type": "text", "text": f"{say()}\n"} for _ in range(2)]),
        ]
    },
    "tool use": lambda say: {
        "messages": [
            turn("user", say()),
            turn("assistant", None, tool_calls=[call(json.dumps({"query": say()}))]),
            turn("tool", say(), tool_call_id="c1"),
            turn("assistant", say()),
        ]
    },
    **{key: thinking(key) for key in ("reasoning_content", "reasoning", "thinking", "thought")},
    "blocks of thought": lambda say: {
        "messages": [
            *exchange(say, thinking_blocks=[{"type": "thinking", "thinking": say()}]),
            *exchange(say, reasoning_details=[{"type": "reasoning.summary", "summary": say()}]),
        ]
    },
    "think tags": lambda say: {
        "messages": [
            turn("user", say()),
            turn("assistant", f"<think>\n{say()}\n</think>\n\n{say()}"),
            *exchange(say),
        ]
    },
    "anthropic": anthropic,
    "bedrock": bedrock,
    "gemini": gemini,
    "text pair": lambda say: {"prompt": say() + "\n", "chosen": say(), "rejected": say()},
    "chat pair": lambda say: {
        "prompt": [turn("user", say())],
        **{name: [turn("assistant", say())] for name in ("chosen", "rejected")},
    },
    "implicit pair": implicit_pair,
    "implicit text pair": implicit_text_pair,
    "ranking": lambda say: {
        "conversations": sharegpt(say, "human"),
        **{name: sharegpt(say, "gpt")[0] for name in ("chosen", "rejected")},
    },
    "kto": lambda say: {"prompt": say() + "\n", "completion": say(), "label": False},
    "tree": tree,
    "whole tree": lambda say: {"message_tree_id": "t1", "prompt": tree(say)},
}

# Each puts a text beside what a layout reads.
STRAY_FIELDS = {
    "a field": lambda say, text: {"text": say(), "notes": text},
    "a nested field": lambda say, text: {"text": say(), "meta": {"history": [{"seen": text}]}},
    "a key": lambda say, text: {"text": say(), "counts": {text: 1}},
    "a second spelling": lambda say, text: {"text": say(), "Text": text},
    "a second answer": lambda say, text: {"prompt": say(), "completion": say(), "output": text},
    "a context": lambda say, text: {"context": text, "question": say(), "answer": say()},
    "a key of a turn": lambda say, text: {"messages": exchange(say, feedback=text)},
    "a key of a part": lambda say, text: {
        "messages": [turn("user", say()), turn("assistant", [{"text": say(), "citations": text}])]
    },
    "a second system prompt": lambda say, text: {
        "system": text,
        "messages": [turn("system", say()), *exchange(say)],
    },
    "a key of a reply": lambda say, text: reply(
        say, "prompter", reply(say, "assistant") | {"review": text}
    ),
}
# The name and the content of a file whose text is in no record.
STRAY_FILES = {
    "an unknown kind of file": lambda say, text: ("notes.md", text),
    "a file with no suffix": lambda say, text: ("shard-0001", json.dumps({"text": text})),
    "a hidden folder": lambda say, text: (".old/a.jsonl", json.dumps({"text": text})),
    "a wrapper": lambda say, text: (
        "b.json",
        json.dumps({"about": text, "data": [{"text": say()}]}),
    ),
    "a repeated key": lambda say, text: (
        "b.jsonl",
        f'{{"text": {json.dumps(text)}, "text": "{say()}"}}',
    ),
    "a title": lambda say, text: (
        "b.csv",
        _table([[text], ["id", "text"], [1, say()], [2, say()]]),
    ),
    "a column with no name": lambda say, text: ("b.csv", _table([["", "text"], [text, say()]])),
}
KINDS = ("jsonl", "json", "wrapped", "keyed", "csv", "parquet")


def _texts_in(layout):
    calls = []
    LAYOUTS[layout](lambda: calls.append(1) or "")
    return len(calls)


_PLACES = [
    *((layout, number) for layout in LAYOUTS for number in range(_texts_in(layout))),
    ("a line of a text file", 0),
    *((stray, None) for stray in (*STRAY_FIELDS, *STRAY_FILES)),
]
PLACES = len(_PLACES)


def hide(passage, folder, seed, *, records=4):
    """Write a data set into `folder` that holds `passage` once, among random words."""
    rng, folder = random.Random(seed), Path(folder)
    name, number = _PLACES[seed % PLACES]

    def say():
        return " ".join(rng.choices(WORDS, k=rng.randint(12, 18)))

    def others(layouts):
        return [LAYOUTS[rng.choice(layouts)](say) | {"id": f"r-{at}"} for at in range(records)]

    write(folder / "first.jsonl", others(["text", "chat"]), "jsonl")
    inner = folder / rng.choice(["", "", "more", "more/2024"])
    if name in STRAY_FILES:
        file, content = STRAY_FILES[name](say, passage)
        _save(inner / file, content.encode())
        return Hidden(folder, name, False)

    kind, position = rng.choice(KINDS), rng.randint(0, records)
    if name in LAYOUTS:
        calls = iter(range(99))
        record = LAYOUTS[name](lambda: passage if next(calls) == number else say())
    elif name in STRAY_FIELDS:
        record, kind = STRAY_FIELDS[name](say, passage), rng.choice(KINDS[:4])
    else:
        record, kind = passage, "txt"
    # Parquet wants one type a column, and a table has no cell for an object.
    is_nested = name in ("tree", "whole tree", "anthropic", "gemini", "ranking")
    kind = "jsonl" if kind in ("csv", "parquet") and is_nested else kind
    if kind == "txt":
        rows = [say() for _ in range(records)]
    else:
        layouts = list(LAYOUTS) if name in LAYOUTS else ["text"]
        rows = others([name] if kind in ("csv", "parquet") else layouts)
        record |= {"id": "r-x"}
    rows.insert(position, record)
    suffix = "json" if kind in ("wrapped", "keyed") else kind
    packing = "" if kind == "parquet" else rng.choice(["", "", ".gz", ".zst", ".bz2", ".xz"])
    path = write(inner / f"part.{suffix}{packing}", rows, kind)
    place = f"{name}, text {number}, in record {position} of {path.relative_to(folder)} ({kind})"
    return Hidden(folder, place, number is not None)


def write(path, rows, kind):
    if kind == "parquet":
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), path)
        return path
    if kind == "csv":
        cells = ([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in rows)
        text = _table([list(rows[0]), *cells])
    elif kind in ("jsonl", "txt"):
        text = "".join((row if kind == "txt" else json.dumps(row)) + "\n" for row in rows)
    else:
        keyed = {str(50_000 + at): row for at, row in enumerate(rows)}
        text = json.dumps({"json": rows, "wrapped": {"data": rows}, "keyed": keyed}[kind], indent=1)
    return _save(path, text.encode())


def _table(rows):
    file = io.StringIO()
    csv.writer(file).writerows(rows)
    return file.getvalue()


def _save(path, content):
    compress = {
        ".gz": gzip.compress,
        ".bz2": bz2.compress,
        ".xz": lzma.compress,
        ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compress.get(path.suffix, bytes)(content))
    return path
