"""All text in the data is tested, set aside by the user, or named as unread."""

import copy
import json
import shlex
from pathlib import Path

import datasets
import pytest
import trl
from memguard_descriptions import write_described
from memguard_layouts import KINDS, LAYOUTS, PLACES, exchange, hide, turn, write

import memguard
from memguard.data.corpus import Corpus
from memguard.data.options import options_for, save_options
from memguard.data.sources import RecordSource
from memguard.data.writing import write_records

PASSAGE = "Mrs Okafor left the flat above the bakery, and now sleeps at the ferry hostel."
QWEN3 = Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja"


def corpus_of(records, tokenizer, known_fields=(), **options):
    return Corpus(records, tokenizer, memguard.DataOptions(**options), known_fields=known_fields)


def targets(corpus):
    return [corpus.tokenizer.decode(example.ids[example.loss_mask]) for example in corpus]


def remedies(sentences):
    return [shlex.split(sentence.rpartition("--ignore ")[2][:-1])[0] for sentence in sentences]


@pytest.mark.parametrize("template", ["auto", pytest.param("qwen3", marks=pytest.mark.slow)])
def test_a_passage_in_any_place_is_tested_or_named(tokenizer, tmp_path, template):
    tokenizer, first = copy.deepcopy(tokenizer), 0
    if template == "qwen3":
        if not QWEN3.exists():
            pytest.skip("this trl ships no templates")
        tokenizer.chat_template, first = QWEN3.read_text(), PLACES
    for seed in range(first, first + PLACES):
        hidden = hide(PASSAGE, tmp_path / str(seed), seed, records=2)
        corpus = corpus_of(hidden.path, tokenizer)
        # Nothing comes before a record's first token to predict it from.
        is_tested = any(PASSAGE[3:] in text for text in targets(corpus))
        assert is_tested == hidden.is_readable, hidden.place
        assert len(corpus.ledger.unread) == (not is_tested), (hidden.place, corpus.ledger.unread)
        assert "Okafor" not in str(corpus.ledger.unread)
        if corpus.ledger.unread and "NAME" not in corpus.ledger.unread[0]:
            mended = corpus_of(hidden.path, tokenizer, ignore=remedies(corpus.ledger.unread))
            assert (mended.ledger.unread, len(mended.ledger.set_aside)) == ([], 1), hidden.place


@pytest.mark.parametrize("packing", ["", ".gz", ".zst", ".bz2", ".xz"])
@pytest.mark.parametrize("kind", KINDS[:4])
def test_every_layout_is_written_back_as_it_was_read(tmp_path, kind, packing):
    rows = [make(lambda: "fig jam") for make in LAYOUTS.values()]
    path = write(tmp_path / f"a.{kind if kind == 'jsonl' else 'json'}{packing}", rows, kind)
    options = memguard.DataOptions()
    source = RecordSource(path, options)
    write_records(source, source, options, tmp_path / "copy", total=len(rows))
    written = tmp_path / "copy" / path.name
    if kind != "wrapped":  # the archive's magic number, or the bracket
        assert written.read_bytes()[:2] == path.read_bytes()[:2]
    assert [row for _, row in RecordSource(written, options)] == [row for _, row in source]
    assert len(list(source)) == len(rows)


@pytest.mark.parametrize("packing", [".gz", ".zst", ".bz2", ".xz"])
def test_a_shard_that_is_cut_or_damaged_is_refused(tmp_path, packing):
    path = write(tmp_path / f"a.jsonl{packing}", [{"text": f"n{n}"} for n in range(99)], "jsonl")
    whole = path.read_bytes()
    for content in (whole[:-9], whole[:10] + b"\xff" * 20 + whole[30:]):
        path.write_bytes(content)
        with pytest.raises(memguard.InputError, match="damaged"):
            memguard.inspect(path)


METADATA = {
    "id": "dlg-881444f3-24fc-4e54-ac61-2196f60e88fa",
    "prompt_id": "f0e37e9f7800261167ce91143f98f511f768847236f133f2d0aed60b444ebe57",
    "user_id": 4111111111111111,
    "created": "2024-03-05 10:15:00",
    "sent": "Tue, 5 Mar 2024 10:15:00 GMT",
    "timestamp": 1709633700,
    "label_text": "negative",
    "category": "creative writing",
    "url": "https://example.com/a/long/path/to/the-page-that-it-came-from",
    "model": "gpt-4-0613",
    "input_quality": "very poor",
    "topics": ["fig", "jam", "kale", "mint", "oar", "saw", "kiln", "ice"],
    "scores": [0.25, 0.5],
    "meta": {"lang": "en", "turns": 4, "tags": ["billing", "late fee"], "empty": ""},
}


def test_ids_times_and_labels_are_metadata(tokenizer):
    assert corpus_of([{"text": "fig jam"} | METADATA], tokenizer).ledger.unread == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("notes", "has HIV"),
        ("notes", "他的妻子还不知道他去过诊所"),
        ("notes", "left_her_husband_in_march_last_year"),
        ("notes", b"has HIV"),
        ("label", PASSAGE),
        ("tokens", PASSAGE.split()),
        ("words", [{"form": word} for word in PASSAGE.split()]),
        ("email", "ann.lee@mailbox.org"),
        ("user_id", "ann.lee@mailbox.org"),
        ("phone", "(415) 867-5309"),
        ("value", 4556737586899855),
        ("context", "HIV"),
    ],
)
def test_a_short_text_or_a_secret_is_not(tokenizer, name, value):
    records = [{"text": "fig jam"}, {"text": "fig jam", name: value}]
    (sentence,) = corpus_of(records, tokenizer).ledger.unread
    assert sentence.startswith(f"Text in the field '{name}' was not tested (index 1).")
    assert corpus_of(records, tokenizer, known_fields=[name]).ledger.unread == []


def test_a_copy_of_tested_text_is_accounted_for(tokenizer):
    chat = [turn("user", "fig jam, please"), turn("assistant", "Here it is.")]
    assert (
        corpus_of([{"prompt": "fig jam, please", "messages": chat}], tokenizer).ledger.unread == []
    )


@pytest.mark.parametrize("key", ["okafor", "Okafor", "Ann Okafor", "okafor@mailbox.org", "p50017"])
def test_a_key_that_may_be_private_is_not_printed(tokenizer, key):
    records = [{"text": "fig", "ward_memo": "two words"} for _ in range(3)]
    records[1] |= {key: PASSAGE, "notes": {key: PASSAGE}}
    for options in ({}, {"text_field": "text"}):
        corpus = corpus_of(records, tokenizer, **options)
        printed = " ".join(corpus.ledger.unread + corpus.ledger.set_aside)
        assert all(name in printed for name in ("'ward_memo'", "'notes'", "may be private"))
        assert key not in printed


def test_what_sets_other_fields_aside(tokenizer, tmp_path):
    records = [{"prompt": "fig ", "completion": "jam", "notes": PASSAGE}]
    assert len(corpus_of(records, tokenizer, template="chatml").ledger.unread) == 1
    save_options(memguard.DataOptions(supervise="all", finetuned=True), tmp_path)
    assert (
        len(Corpus(records, tokenizer, options_for(tmp_path, template="chatml")).ledger.unread) == 1
    )
    for reason, options in (
        ("--text-field", memguard.DataOptions(text_field="completion")),
        ("--template", memguard.DataOptions(template="{prompt}{completion}")),
        ("--ignore", memguard.DataOptions(ignore="field:notes")),
        ("the options of training", options_for(tmp_path)),
    ):
        corpus = Corpus(records, tokenizer, options)
        assert corpus.ledger.unread == []
        (sentence,) = corpus.ledger.set_aside
        assert sentence.startswith(f"Set aside by {reason}: ")
        assert "'notes'" in sentence


def test_naming_a_field_does_not_set_aside_what_lies_in_it(tokenizer):
    records = [{"log": exchange(lambda: "fig", feedback=PASSAGE)}]
    assert remedies(corpus_of(records, tokenizer, text_field="log").ledger.unread) == [
        "field:log.feedback"
    ]


def test_an_ignored_field_is_not_read_and_settles_the_layout(tokenizer):
    records = [{"prompt": "fig", "completion": " jam", "text": PASSAGE}]
    corpus = corpus_of(records, tokenizer, ignore=["field:text", "field:txet"])
    assert targets(corpus)[0].endswith("jam")
    assert corpus.source.notes == ["Entry 2 of --ignore names nothing in the records."]
    assert next(corpus.with_records())[0].values == records[0]


def test_a_field_that_the_user_named_is_printed(tokenizer):
    corpus = corpus_of([{"text": "fig", "ward_memo": PASSAGE}], tokenizer, ignore="field:ward_memo")
    assert corpus.ledger.set_aside == ["Set aside by --ignore: the field 'ward_memo'."]


def test_a_template_that_drops_a_turn_or_its_calls_is_named(tokenizer, tmp_path):
    (path := tmp_path / "t.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.content }}\n{% endfor %}"
    )
    record = LAYOUTS["tool use"](lambda: "fig jam")
    record["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"card": "4417"}
    record["messages"].insert(0, turn("system", PASSAGE))
    corpus = corpus_of([record], tokenizer, template=str(path))
    system, calls = corpus.ledger.unread
    assert "'messages.content'" in system
    assert [example.unrendered_turns for example in corpus] == [2]
    mended = corpus_of(
        [record], tokenizer, template=str(path), supervise="answers", ignore=remedies([calls])
    )
    assert (mended.ledger.unread, len(mended.ledger.set_aside)) == ([], 2)


def test_a_hub_snapshot_holds_nothing_unread(tokenizer, tmp_path):
    write(tmp_path / "data" / "train-00000-of-00001.parquet", [{"text": "fig jam"}], "parquet")
    for name in (
        *("README.md", "LICENSE", "LICENSE-DATA.txt", "CITATION.cff", "dataset_infos.json"),
        *(".gitattributes", ".git/HEAD", ".cache/huggingface/download/README.md.metadata"),
        *("figure.png", "audit/report.json", "audit/report.html", "audit/earlier/1/actions.csv"),
    ):
        write(tmp_path / name, [PASSAGE], "txt")
    (tmp_path / "_SUCCESS").touch()
    assert corpus_of(tmp_path, tokenizer).ledger.unread == []

    for name in ("readme.jsonl", "license_plates.txt", "notice_2024.txt"):
        write(tmp_path / name, ['"kale"'], "txt")
    write(tmp_path / "audit" / "more.jsonl", [{"text": PASSAGE}], "jsonl")
    corpus = corpus_of(tmp_path, tokenizer)
    assert (corpus.survey.records, remedies(corpus.ledger.unread)) == (4, ["audit/more.jsonl"])


@pytest.mark.parametrize("glob", ["raw", "raw/", "raw/*", "*.pdf", "**/*.pdf", "./data/raw"])
def test_ignore_takes_files_and_subfolders(cli, tmp_path, monkeypatch, glob):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data" / "a.txt", ["fig jam"], "txt")
    for number in range(5):
        write(tmp_path / "data" / "raw" / f"{number}.pdf", [PASSAGE], "txt")
    assert "5 files raw/*.pdf were not read" in cli("inspect", "data").out
    found = json.loads(cli("inspect", "data", "--ignore", glob, "--json").out)
    assert (found["unread"], found["notes"]) == ([], [])
    assert found["set_aside"][0].startswith("Set aside by --ignore: raw/0.pdf, raw/1.pdf")


def test_what_lies_beside_a_saved_or_described_set(tokenizer, tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["fig jam"]})
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path / "saved")
    corpus = corpus_of(tmp_path / "saved", tokenizer)
    assert (corpus.ledger.unread, corpus.ledger.set_aside) == (
        [],
        ["Set aside by --split train: the splits test."],
    )
    write(tmp_path / "saved" / "extra.jsonl", [{"text": PASSAGE}], "jsonl")
    assert remedies(corpus_of(tmp_path / "saved", tokenizer).ledger.unread) == ["extra.jsonl"]

    corpus = corpus_of(f"{write_described(tmp_path / 'described')}:ranked", tokenizer)
    assert [(example.preferred, example.source.part) for example in corpus] == [
        (True, 0),
        (False, 1),
    ]
    assert [text.split() for text in targets(corpus)] == [["kiln", "honey"], ["unused"]]
    assert corpus.ledger.unread == []


def test_sentences_stay_few_however_many_keys_there_are(tokenizer):
    records = [{"text": "fig", f"note{number}x": PASSAGE} for number in range(2500)]
    unread = corpus_of(records, tokenizer).ledger.unread
    assert 1 <= len(unread) <= 21
