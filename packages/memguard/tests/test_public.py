"""Which tokens `--public` covers."""

import json

import numpy as np
import pytest

from memguard import DataOptions, InputError
from memguard.data.corpus import Corpus
from memguard.data.public import Public
from memguard.data.saved_options import options_for, save_options
from memguard.example import runs

FAQ = (
    "# Type 2 diabetes\n\nThank you for writing to the café about your order, NAME, which we "
    "will send within five working days of payment.\nCall +44 20 7946 0958.\n"
)


def public_text(entries, record, tokenizer, **options):
    public = Public(entries, tokenizer, DataOptions(**options))
    (example,) = Corpus([record], tokenizer, DataOptions(**options)).read()
    found = runs(public.mask(example))
    return [tokenizer.decode(example.ids[slice(*run)]).strip() for run in found], public


@pytest.fixture
def faq(tmp_path):
    path = tmp_path / "faq.md"
    path.write_text(FAQ, encoding="utf-8")
    return path


def test_a_name_filled_into_public_text_stays_private(faq, tokenizer):
    record = (
        "Ann has type 2 diabetes too. THANK you for writing to the café\nabout your order, Zoë, "
        "which we will send within five working days of payment. Or ring +44 20 7946 0958 or "
        "+44 20 7946 0111"
    )
    assert public_text([faq], record, tokenizer)[0] == [
        "THANK you for writing to the café\nabout your order",
        "which we will send within five working days of payment.",
        "44 20 7946 0958",
    ]


def test_a_folder_is_read_whatever_its_layouts(faq, tokenizer):
    answer = "one two three four five six seven eight"
    (faq.parent / "more.jsonl").write_text(json.dumps({"odd": [{"deep": answer}]}))
    (faq.parent / "scan.pdf").write_bytes(b"%PDF")
    found, public = public_text(faq.parent, f"zero {answer} nine", tokenizer)
    assert found == [answer]
    assert public.notes == [f"Files of other kinds in {faq.parent}, which are not public: 1."]


def test_a_token_that_a_pattern_covers_only_in_part_stays_private(tokenizer):
    record = "amber birch cedar 東京 delta"
    assert public_text("pattern:birch ced", record, tokenizer)[0] == ["birch"]
    assert public_text("pattern:京", record, tokenizer)[0] == ["京"]


def test_entries_without_effect_are_named(faq, tokenizer):
    entries = [faq, "pattern:amber", r"pattern:[A-Z]{3}-\d+", "pattern:Ann Lee"]
    _, public = public_text(entries, "amber birch", tokenizer)
    unused = [entries[0], *entries[2:]]
    assert public.notes == [f"--public {entry} matches nothing in the data." for entry in unused]
    assert public.shown == list(map(str, entries))

    found, public = public_text(["role:user"], {"input_ids": [5, 6, 7]}, tokenizer)
    assert not found
    assert "not applied to records that are token ids" in public.notes[0]
    assert "needs the tokenizer" in Public([faq], None).notes[0]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("feild:context", "no such file or folder. Give a file, a folder, field:NAME"),
        ("Ann Lee has gout", "no such file or folder. Give"),
        ("faq.txt", "no such file or folder faq.txt"),
        ("role:asistant", "no such role"),
        ("pattern:(Ann", "not a valid regular expression"),
        ("field:", "names nothing"),
        ("@nowhere.txt", "cannot be read"),
        (7, "not a string"),
    ],
)
def test_a_mistyped_entry_is_refused(entry, cause):
    with pytest.raises(InputError, match=cause) as error:
        DataOptions(public=["role:system", entry])
    assert "Ann" not in str(error.value)


def test_a_saved_list_travels_with_the_model(faq, tmp_path, monkeypatch, tokenizer):
    (tmp_path / "list.txt").write_text("# the shop's own\nfaq.md\n\nrole:system\n")
    monkeypatch.chdir(tmp_path)
    save_options(DataOptions(public="@list.txt"), tmp_path)
    monkeypatch.chdir(tmp_path.parent)
    assert options_for(tmp_path).public == (str(faq), "role:system")
    assert options_for(tmp_path, public=["role:tool"]).public == ("role:tool",)
    assert not np.any(public_text([], FAQ, tokenizer)[0])
