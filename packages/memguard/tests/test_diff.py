"""The diff of two reports."""

import json
from pathlib import Path

import pytest
from memguard_kit import fit, make_model, mostly_slow, sentences

import memguard
from memguard.reports.diff import diff_text

pytestmark = pytest.mark.usefixtures("no_charts")

LEAKED, OTHER, TAIL = sentences([30] * 3, seed=50)
SECRET = f"{sentences([4], seed=51)[0]} jo.q@ex.org"
WITH_SECRET = f"{SECRET} {TAIL}"


@pytest.fixture(scope="module")
def model(tokenizer):
    return fit(make_model(), tokenizer([LEAKED, SECRET]).input_ids)


def listed(found):
    return {change: sources for change, sources in found["records"].items() if sources}


def test_the_diff_names_what_changed(model, tokenizer, cli, tmp_path):
    records, retrained = (
        [LEAKED, OTHER, WITH_SECRET],
        fit(make_model(), tokenizer([OTHER]).input_ids),
    )
    memguard.audit(model, tokenizer, records, out=tmp_path / "old")
    memguard.audit(retrained, tokenizer, records, out=tmp_path / "new", seed=1)
    memguard.audit(retrained, tokenizer, records[1:], out=tmp_path / "cleaned")

    result = cli("diff", tmp_path / "old", tmp_path / "new", "--out", tmp_path / "diff")
    found = json.loads((tmp_path / "diff" / "diff.json").read_text())
    assert "1 new, 2 no longer, 0 as before" in result.out
    assert listed(found) == {"new": ["index 1"], "gone": ["index 0", "index 2"]}
    assert (found["figures"]["secrets"], found["settings"]) == ([1, 0], {"seed": [0, 1]})
    assert "<p>index 0, 2</p>" in (tmp_path / "diff" / "diff.html").read_text()
    assert memguard.diff(tmp_path / "old", tmp_path / "cleaned")["records"] is None
    assert cli("diff", tmp_path / "old", tmp_path / "diff" / "diff.json").status == 2


@pytest.mark.parametrize(
    ("blind", "source"),
    mostly_slow(
        [
            ({"secrets": memguard.Secrets(allowed=".*@ex.org")}, "index 2"),
            ({"start": 0}, "index 2"),
            ({"sample": 1, "seed": 0}, "index 0"),
            ({"options": memguard.DataOptions(max_records=2)}, "index 2"),
            ({"options": memguard.DataOptions(max_length=22)}, "index 0"),
        ]
    ),
    ids=["allowed", "no-secrets", "sample", "max-records", "cut"],
)
def test_what_one_audit_did_not_test_is_not_called_mended(
    model, tokenizer, tmp_path, blind, source
):
    records = [LEAKED, OTHER, WITH_SECRET]
    whole = memguard.audit(model, tokenizer, records)
    # The model is another, so that the record would be "gone" if it had been tested.
    part = memguard.audit(make_model(), tokenizer, records, **blind)

    found = memguard.diff(whole, part, tmp_path)
    assert source in found["records"]["untested_now"]
    assert source not in found["records"]["gone"]
    assert "not tested alike" in diff_text(found).splitlines()[0]
    assert '<header class="good">' not in (tmp_path / "diff.html").read_text()
    assert source in memguard.diff(part, whole)["records"]["untested_before"]


def test_a_side_that_checked_nothing_has_no_figure(model, tokenizer, tmp_path):
    old = memguard.audit(model, tokenizer, [LEAKED, WITH_SECRET])
    new = memguard.audit(model, tokenizer, [OTHER, TAIL], verbatim_only=True)
    found = memguard.diff(old, new, tmp_path)

    assert found["figures"]["secrets"] == [1, None]
    assert found["unchecked"]["secrets"] == [None, "none detected"]
    assert found["unchecked"]["ngram"] == [None, "not measured"]
    for shown in (diff_text(found), (tmp_path / "diff.html").read_text()):
        assert "The new audit detected no secret, and so tested none." in shown
        assert "audit the new model on the old data" in shown
    assert "1 -> none detected" in diff_text(found)
    assert "none detected -> none detected" in diff_text(memguard.diff(new, new))


@pytest.mark.slow
def test_own_text_is_compared_and_shared_text_only_where_a_gate_counts_it(tokenizer):
    footer = sentences([30], seed=52)[0]
    records = [LEAKED, *(f"{text} {footer}" for text in sentences([20] * 12, seed=53))]
    others = [f"{text} {footer}" for text in sentences([20] * 12, seed=54)]
    models = [
        fit(make_model(), tokenizer(texts).input_ids) for texts in ([LEAKED, *others], others)
    ]

    def compared(**limits):
        policy = memguard.Policy(**limits)
        return memguard.diff(
            *(memguard.audit(m, tokenizer, records, policy=policy) for m in models)
        )

    found = compared()
    assert (found["figures"]["leaking_own"], found["figures"]["short_answers"]) == ([1, 0], [0, 0])
    assert listed(found) == {"gone": ["index 0"]}
    assert len(compared(max_verbatim=1)["records"]["still"]) > 6


def test_a_report_of_the_last_release_compares_with_todays(tokenizer):
    stored = Path(__file__).parent / "stored" / "1"
    today = memguard.audit(make_model(), tokenizer, stored / "notes.csv")
    found = memguard.diff(stored, today)
    assert found["figures"]["leaking_own"] == [None, 0]
    assert found["unchecked"]["leaking_own"] == ["not measured", None]
    assert listed(found) == {"gone": ["notes.csv, line 2", "notes.csv, line 3"]}
    assert "public" not in {*found["settings"], *memguard.diff(today, stored)["settings"]}
