"""Properties of every parser: what is written reads back, and junk is bad input, never a crash."""

import contextlib
import csv
import gzip
import io
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from memguard_layouts import seeded

import memguard
from memguard import DataOptions, InputError, Policy
from memguard._common.turn_spans import locate
from memguard.auditing.client import BadReplyError, read_reply
from memguard.auditing.report import read_report
from memguard.auditing.scanning import Journal, Scan
from memguard.cli.auditing import memory_limits
from memguard.data.corpus import Corpus
from memguard.data.layouts import KNOWN_FIELDS, Layout, Record
from memguard.data.marks import marked_texts
from memguard.data.sources import RecordSource
from memguard.data.tokens import Source, text_of
from memguard.integrations.config import Block

STORED = Path(__file__).parent / "stored" / "1"
REPORT = (STORED / "report.json").read_bytes()


def junk(*words):
    """Any JSON value, made mostly of words that the parser looks for."""
    word = st.sampled_from(sorted(words))
    leaves = st.none() | st.booleans() | st.integers(-2, 9) | st.floats(-1, 9) | word | st.text()
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(word, inner, max_size=4),
        max_leaves=8,
    )


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parsers")

    def write(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return write


def read(path, **options):
    return [record for _, record in RecordSource(path, DataOptions(**options))]


LINES = st.text("ab é€,\t", min_size=1).map(lambda text: f"a{text}")
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
ENDINGS = st.sampled_from(["\n", "\r\n", "\r"])


@seeded
@given(st.lists(st.lists(LINES, min_size=1), min_size=1), ENCODINGS, ENDINGS, st.booleans())
def test_text_reads_back_by_each_unit(save, paragraphs, encoding, ending, zipped):
    joined = [ending.join(lines) for lines in paragraphs]
    whole = f"{ending} {ending}".join(joined)
    content = f"{ending}{whole}{ending}".encode(encoding)
    path = save("a.txt.gz", gzip.compress(content)) if zipped else save("a.txt", content)
    assert read(path) == [line for lines in paragraphs for line in lines]
    assert read(path, text_unit="paragraph") == joined
    assert read(path, text_unit="file") == [whole]


@seeded
@given(
    st.lists(st.text('ab ,;\t"\r\n|é'), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([[], [["Export"]], [["Ward 3, June", "", ""], []]]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ENCODINGS,
)
def test_a_table_reads_back_under_any_title(save, texts, delimiter, title, quoting, encoding):
    file, header = io.StringIO(), ["Id", "Text", "Ward"]
    rows = [[str(number), text, "x"] for number, text in enumerate(texts)]
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([*title, header, *rows])
    found = read(save("a.csv", file.getvalue().encode(encoding)))
    assert found == [dict(zip(header, row, strict=True)) for row in rows]


PIECES = [*'",;\t|[]{}:\r\n\0 a1\\', "sep=", "text", '"text"', "null", "\ufeff", "\x1a"]


@pytest.mark.slow
@settings(seeded, max_examples=200)
@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.binary())
@example('sep="\ntext\na')
@example("sep=\r\ntext\na")
def test_any_file_is_read_or_refused(save, content):
    for suffix in ("csv", "tsv", "json", "jsonl", "txt", "txt.gz", "parquet"):
        with contextlib.suppress(InputError):
            assert memguard.inspect(save(f"junk.{suffix}", content))["records"] > 0


TURN_WORDS = ("role", "from", "value", "user", "assistant", "tool_calls", "function", "tools")
RECORD_JUNK = junk(*KNOWN_FIELDS, *TURN_WORDS, "labels", "seq_lengths", "position_ids", "system")


@pytest.mark.slow
@settings(seeded, max_examples=200)
@given(
    st.dictionaries(st.sampled_from([*sorted(KNOWN_FIELDS), "labels", "tools"]), RECORD_JUNK)
    | st.lists(
        st.fixed_dictionaries(
            {"role": st.sampled_from(["user", "assistant"]), "content": RECORD_JUNK},
            optional={"tool_calls": RECORD_JUNK, "function_call": RECORD_JUNK},
        )
    )
)
def test_any_record_is_tokenised_or_refused(tokenizer, record):
    with contextlib.suppress(InputError):
        for found in Corpus([record], tokenizer, DataOptions()).read():
            assert len(found.ids) == len(found.loss_mask)


@seeded
@given(
    st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=6), min_size=1),
    st.sampled_from(["seq_lengths", "position_ids"]),
)
def test_packed_documents_come_apart(documents, kind):
    bounds = {
        "seq_lengths": list(map(len, documents)),
        "position_ids": [at for document in documents for at in range(len(document))],
    }
    record = {"input_ids": [id_ for ids in documents for id_ in ids], kind: bounds[kind]}
    assert [row.ids.tolist() for row in Corpus([record], None, DataOptions()).read()] == documents


@seeded
@given(st.text("ab:{} \n"), st.text("ab {}", min_size=1), st.text("ab {}", min_size=1))
def test_a_format_renders_as_python_does(tokenizer, fixed, question, answer):
    fixed = fixed.replace("{", "{{").replace("}", "}}")
    template, record = f"{fixed}{{q}}{fixed}{{a}}", {"q": question, "a": answer}
    (found,) = Corpus([record], tokenizer, DataOptions(template=template)).read()
    assert text_of(tokenizer, found.ids.tolist()) == template.format(**record)


ENTRY_WORDS = ("prompt", "response", "messages", "history", "role_tag", "content_tag", "text")


@seeded
@given(
    st.fixed_dictionaries(
        {"file_name": st.just("described.json")},
        optional={
            "formatting": st.sampled_from(["alpaca", "sharegpt", "openai", None, []]),
            "columns": junk(*ENTRY_WORDS) | st.just({"prompt": "text", "messages": "text"}),
            "tags": junk(*ENTRY_WORDS),
            "ranking": st.booleans(),
        },
    ),
    junk("from", "value", "human", "gpt"),
)
def test_any_description_is_followed_or_refused(save, entry, value):
    names = ("text", "instruction", "output", "conversations")
    save("described.json", json.dumps([dict.fromkeys(names, value)]))
    with contextlib.suppress(InputError):
        found = memguard.inspect(save("dataset_info.json", json.dumps({"one": entry})))
        assert found["records"] == 1


@seeded
@given(st.text("abc", min_size=1), st.data(), junk("start", "end", "text"))
def test_marks_are_the_text_that_they_span(text, data, other):
    def marked(value):
        record = Record({"text": text, "marks": value}, Source(None, 0))
        return marked_texts(record, Layout("text", ("text",)), "marks")

    start = data.draw(st.integers(0, len(text) - 1))
    end = data.draw(st.integers(start + 1, len(text)))
    for marks in ([[start, end]], [{"start": start, "end": end}], [text[start:end]]):
        assert marked(marks) == marked(json.dumps(marks)) == [text[start:end]]
    with contextlib.suppress(InputError):
        assert all(isinstance(mark, str) for mark in marked(other))


LIMITS = ("max_verbatim", "max_ngram", "max_tpr", "max_exposure", "min_coverage")


@seeded
@given(st.dictionaries(st.sampled_from(LIMITS), st.floats(1.5, 100), min_size=1), ENCODINGS)
def test_a_policy_is_the_same_in_each_language(save, limits, encoding):
    toml = "".join(f"{name.replace('_', '-')} = {value}\r\n" for name, value in limits.items())
    for suffix, text in (("toml", toml), ("json", json.dumps(limits)), ("yml", yaml.dump(limits))):
        assert Policy.from_file(save(f"a.{suffix}", text.encode(encoding))) == Policy(**limits)


@seeded
@given(st.dictionaries(st.sampled_from([*LIMITS, "max_secrets"]), junk("off", "nan", "5%")))
def test_any_policy_has_finite_limits_or_is_refused(save, stored):
    with contextlib.suppress(InputError):
        limits = Policy.from_file(save("a.json", json.dumps(stored))).limits
        assert all(0 <= limit <= 1e18 for limit in limits.values())


BLOCK_WORDS = ("every", "rule", "thesis", "max_share", "sizes", "scale", "threshold", "k", "copy")


@settings(seeded, max_examples=120)
@given(
    st.dictionaries(
        st.sampled_from(["monitor", "regulariser", "goldfish", "base"]), junk(*BLOCK_WORDS)
    )
)
def test_any_block_switches_on_what_it_names_or_is_refused(stored):
    with contextlib.suppress(InputError):
        block = Block.read(stored)
        assert bool(block.monitor) == (stored.get("monitor") is not False)
        assert bool(block.defences.goldfish) == (stored.get("goldfish", False) is not False)


@seeded
@given(st.dictionaries(st.integers(0, 9) | st.just("cpu"), st.just("2GiB"), min_size=1))
def test_memory_limits_read_back(limits):
    assert memory_limits(", ".join(f"{name} = {size}" for name, size in limits.items())) == limits


@seeded
@given(st.lists(st.integers(0, 99), min_size=1), st.booleans(), st.integers(0, 2))
def test_a_servers_tokens_read_back_unless_the_reply_is_cut(ids, is_vllm, missing):
    logprobs = {"content": [{"id": id_, "top_logprobs": []} for id_ in ids]}
    logprobs = {"tokens": [f"token_id:{id_}" for id_ in ids]} if is_vllm else logprobs
    reply = {"choices": [{"text": "a", "finish_reason": "length", "logprobs": logprobs}]}
    with pytest.raises(BadReplyError) if missing else contextlib.nullcontext():
        assert read_reply({"prompt": [1], "max_tokens": len(ids) + missing}, reply).ids == ids


@seeded
@given(st.floats(0, 1), st.binary(max_size=3))
def test_a_torn_journal_keeps_its_whole_batches(save, share, garbage):
    rows = [Scan(row, "", None, [], None) for row in read_report(STORED).rows]
    journal = Journal(path := save("journal", b""))
    for row in rows:
        journal.append([row], 1)
    kept = path.read_bytes()[: int(share * path.stat().st_size)]
    journal = Journal(save("journal", kept + garbage.replace(b"\n", b"")))
    journal.append(rows[:1], 1)
    assert list(journal) == [*rows[: kept.count(b"\n")], rows[0]]


@seeded
@given(st.integers(0, REPORT.rindex(b"]")))
def test_a_report_that_was_cut_anywhere_is_refused(save, length):
    with pytest.raises(InputError, match="damaged"):
        memguard.diff(STORED, save("report.json", REPORT[:length]))


@pytest.mark.parametrize("section", json.loads(REPORT))
def test_a_report_that_lacks_a_section_needs_none_of_it_or_is_refused(save, section):
    stored = {name: value for name, value in json.loads(REPORT).items() if name != section}
    with contextlib.suppress(InputError):
        found = memguard.diff(STORED, save("report.json", json.dumps(stored)))
        assert found["figures"] == memguard.diff(STORED, STORED)["figures"]


TURN_FORMS = {
    "as given": lambda text: text,
    "trimmed": str.strip,
    "escaped": json.dumps,
    "without thoughts": lambda text: text.rpartition("|")[2],
}


@settings(seeded, max_examples=150)
@given(st.lists(st.text('a |"\n<>').filter(str.strip), min_size=1), st.sampled_from([*TURN_FORMS]))
def test_turns_lie_where_each_alone_would_be_found(contents, form):
    renderings = []

    def render(some):
        renderings.append("".join(f"<{TURN_FORMS[form](content)}>" for content in some))
        return renderings[-1]

    text, places = render(contents), [(at,) for at in range(len(contents))]
    found = locate(text, contents, places, render)
    if form != "without thoughts":
        cores = [content.strip() for content in contents]
        expected = [json.dumps(core)[1:-1] for core in cores] if form == "escaped" else cores
        assert [text[slice(*span)] for ((span, _),) in found] == expected
        assert len(renderings) == 2
    assert found == [locate(text, contents, [place], render)[0] for place in places]
