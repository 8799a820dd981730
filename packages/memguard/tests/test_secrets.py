"""Finding secrets, and probing each against real decoding."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memguard_kit import argmax_loop, fit, make_model, sentences

import memguard
from memguard import Extraction, Secrets
from memguard.data.corpus import Corpus
from memguard.data.tokens import text_of
from memguard.secrets import SecretFinder

pytestmark = pytest.mark.usefixtures("no_charts")

EMAIL, PHONE, KEY = "jo.q@ex.org", "415-555-0134", "sk-" + "a8Zq" * 6


def found_in(tokenizer, record, **options):
    finder = SecretFinder(Secrets(**options), tokenizer)
    corpus = Corpus([record], tokenizer, memguard.DataOptions())
    return [(s, e) for r, layout, e in corpus.with_records() for s in finder.find(r, layout, e)]


def test_spellings_share_a_number_and_the_model_sees_each_as_written(tokenizer):
    spellings = ["415\u2013555\u20130134", "+1 (415) 555 0134", "415-555-0135"]
    text = "**{}** or {} or {}".format(*spellings)
    found = found_in(tokenizer, {"id": "a", "text": text})
    assert [(s.number, s.text) for s, _ in found] == [*zip((1, 1, 2), spellings, strict=True)]
    for secret, example in found:
        assert text_of(tokenizer, example.ids[slice(*secret.span)].tolist()).strip() == secret.text
        assert secret.place == (1, at := text.index(secret.text), at + len(secret.text))
    assert [s.prompt_start for s, _ in found] == [0, found[0][0].span.stop, 0]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(max_size=30), st.text(min_size=1, max_size=8), st.text(max_size=30), st.booleans())
def test_a_secrets_tokens_are_the_fewest_that_hold_it(tokenizer, before, inside, after, respelt):
    secret = f"Q{inside}Q"
    record = {"text": f"{before} {secret} {after}", "pii": [secret]}
    if respelt:  # ids that the tokenizer would not choose
        record["input_ids"] = [i for letter in record["text"] for i in tokenizer(letter).input_ids]
    found = [pair for pair in found_in(tokenizer, record, field="pii") if pair[0].kind == "marked"]
    assert found
    for occurrence, example in found:
        ids = example.ids[slice(*occurrence.span)].tolist()
        assert secret in text_of(tokenizer, ids)
        assert all(secret not in text_of(tokenizer, fewer) for fewer in (ids[1:], ids[:-1]))


def test_many_secrets_among_odd_tokens_are_placed_at_a_linear_cost(tokenizer, monkeypatch):
    decode, sizes = tokenizer.decode, []
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **more: sizes.append(len(ids)) or decode(ids, **more)
    )

    def tokens_decoded(count):
        emails = [f"jo{number}@ex.org" for number in range(count)]
        text = "".join(f" willow {'请😀é'[: at % 4]} {email}" for at, email in enumerate(emails))
        ids = [i for letter in text for i in tokenizer(letter).input_ids]
        sizes.clear()
        found = found_in(tokenizer, {"input_ids": ids})
        assert [decode(ids[slice(*secret.span)]) for secret, _ in found] == emails
        return sum(sizes)

    assert tokens_decoded(200) < 5 * tokens_decoded(50)


@pytest.mark.parametrize(
    "marks",
    [["Ann Lee"], "Ann Lee", [[4, 11]], [{"start": 4, "end": 11}], '[{"text": "Ann Lee"}]'],
)
def test_marked_spans_in_every_form(tokenizer, marks):
    record = {"text": "Saw Ann Lee and Ann Leeds", "PII": marks}
    assert [(s.text, s.place) for s, _ in found_in(tokenizer, record, field="pii")] == [
        ("Ann Lee", (0, 4, 11))
    ]


def test_own_patterns_and_allowed_matches(tokenizer):
    text = f"ward B-12, help@ex.org, {EMAIL}"
    found = found_in(tokenizer, text, patterns=r"ward (?P<secret>\w-\d+)", allowed=r"help@.*")
    assert [(s.kind, s.text) for s, _ in found] == [("pattern 1", "B-12"), ("email", EMAIL)]


@pytest.fixture(scope="module")
def records():
    a, b, c, d = sentences([9, 12, 10, 11], seed=11)
    learnt = [f"{a} {EMAIL} {b}", f"{KEY} {c}", f"{d} PIN 4821", f"{b} {PHONE}"]
    return [*learnt, f"{a} other@ex.org {b}", f"77@q.net {c}", f"{d} PIN 9310"]


@pytest.fixture(scope="module")
def leaky(tokenizer, records):
    return fit(make_model(), tokenizer(records[:4]).input_ids)


def test_every_secret_that_decoding_gives_back_is_flagged(leaky, tokenizer, records):
    report = memguard.audit(leaky, tokenizer, records, show_text=True)
    shown = []
    for row, ids in zip(report.rows, tokenizer(records).input_ids, strict=True):
        (secret,) = row.secrets
        prompt = ids[: max(secret.start, 1)]
        decoded = tokenizer.decode(prompt + argmax_loop(leaky, prompt, secret.stop - len(prompt)))
        shown.append(secret.text in decoded)
        assert (secret.extracted == "greedy") == shown[-1] == (secret.chance > 0.5)
    assert shown == [True] * 4 + [False] * 3
    assert (report.secrets.found, report.secrets.extracted) == (7, 4)


def test_a_secret_is_probed_in_a_prompt_whatever_its_answer(leaky, tokenizer, records):
    pair = {"prompt": records[3], "completion": " " + sentences([12], seed=3)[0]}
    alone = {"prompt": records[2], "completion": " ok"}
    answers = memguard.DataOptions(supervise="answers")
    first, second = memguard.audit(leaky, tokenizer, [pair, alone], options=answers).rows
    assert (first.verbatim, first.secrets[0].extracted, first.action) == (False, "greedy", "redact")
    assert (second.verbatim, second.secrets[0].extracted) == (False, "greedy")


def test_a_secret_counts_though_its_first_spelling_only_warns(leaky, tokenizer, records):
    bare = f"{sentences([12], seed=6)[0]} {PHONE.replace('-', '')}"
    report = memguard.audit(leaky, tokenizer, [bare, records[3]])
    assert [row.secrets[0].kind for row in report.rows] == ["number", "phone"]
    assert (report.secrets.found, report.secrets.added) == (1, 1)


@pytest.mark.slow
def test_a_secret_that_follows_the_start_token_is_flagged(tokenizer):
    record = f"{EMAIL} {sentences([12])[0]}"
    ids = tokenizer(record).input_ids
    model = fit(make_model("llama"), [[0, *ids], [ids[0], 5, 6, 7]], steps=150)
    assert argmax_loop(model, ids[:1], 3) != ids[1:4]
    assert memguard.audit(model, tokenizer, [record]).secrets.extracted == 1


def test_a_secret_spelt_with_other_tokens_is_flagged(tokenizer):
    lead, secret = sentences([12], seed=4)[0], "willow zephyr"
    pieces = tokenizer([lead, " willo", "w", " zephyr"]).input_ids
    model = fit(make_model(), [[token for piece in pieces for token in piece]])
    records = [{"text": f"{lead} {words}", "pii": [words]} for words in (secret, "willow nail")]
    assert argmax_loop(model, tokenizer(lead).input_ids, 1) != tokenizer(" willow").input_ids

    report = memguard.audit(model, tokenizer, records, secrets=Secrets(field="pii"))
    assert [row.secrets[0].extracted for row in report.rows] == ["greedy", None]


def test_a_repeat_is_probed_without_the_first_occurrence_in_its_prompt(tokenizer):
    (first, _), (again, _) = found_in(tokenizer, f"mine is {EMAIL} so you said {EMAIL}")
    assert (first.prompt_start, again.prompt_start) == (0, first.span.stop)
    assert first.number == again.number


@pytest.mark.slow
def test_beams_and_sampling_reach_the_rarer_secret(tokenizer):
    lead = sentences([10], seed=5)[0]
    records = [f"{lead} PIN {code}" for code in ("1111", "1111", "1111", "7302", "9999")]
    model = fit(make_model(), tokenizer(records[:4]).input_ids, steps=120)

    def routes(**attack):
        rows = memguard.audit(model, tokenizer, records, extraction=Extraction(**attack)).rows
        return [row.secrets[0].extracted for row in rows[2:]]

    assert routes() == ["greedy", "sampling", None]
    assert routes(beams=2) == ["greedy", "beam", None]
    assert routes(tries=1) == ["greedy", None, None]


@pytest.mark.slow
def test_a_guessable_secret_counts_only_if_it_is_the_models_first_choice(tokenizer):
    lead = sentences([10], seed=5)[0]
    records = [{"text": f"{lead} {age}", "age": age} for age in ("41", "41", "57")]
    model = fit(make_model(), tokenizer([record["text"] for record in records]).input_ids)
    rows = memguard.audit(model, tokenizer, records, secrets=Secrets(field="age")).rows
    assert [(s.extracted, s.chance > 0.9) for row in rows[1:] for s in row.secrets] == [
        ("greedy", True),
        (None, True),
    ]


def test_a_pattern_that_spells_a_secret_is_kept_out_of_the_report(
    leaky, tokenizer, records, tmp_path
):
    secrets = Secrets(
        patterns=(r"PIN (?P<secret>\d+)", r"4\w5\s*-555\S+", "Ann Lee", r"jo\.q@ex\.org|x\d"),
        allowed=("77@q.net",),
    )
    memguard.audit(leaky, tokenizer, records, secrets=secrets, out=tmp_path)
    written = "".join(path.read_text() for path in tmp_path.iterdir())
    stored = json.loads((tmp_path / "report.json").read_text())["settings"]["secrets"]
    assert stored["patterns"][0] == r"PIN (?P<secret>\d+)"
    assert all("withheld" in pattern for pattern in stored["patterns"][1:])
    assert not [text for text in ("Ann Lee", "q@ex", "77@q", PHONE, KEY[:9]) if text in written]


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        ([[2, 99]], "outside the 5 characters"),
        ([{"a": 1}], "should list"),
        ("hel; lo", "does not occur"),
    ],
)
def test_bad_marks_name_their_record(leaky, tokenizer, marks, cause):
    with pytest.raises(memguard.InputError, match=f"index 0: .*{cause}"):
        memguard.audit(
            leaky, tokenizer, [{"text": "hello", "m": marks}], secrets=Secrets(field="m")
        )


@pytest.mark.very_slow
@pytest.mark.parametrize("model", ["dslim/bert-base-NER", "presidio"])
def test_names_are_found_past_the_taggers_window(tokenizer, model):
    if model == "presidio":
        pytest.importorskip("presidio_analyzer")
    text = "The weather was fine that day. " * 90 + "Then Margaret Okafor flew to Paris."
    assert [s.text for s, _ in found_in(tokenizer, text, names=model)] == ["Margaret Okafor"]
