"""The public fine-tuning sets, read whole and audited in part."""

import os
from pathlib import Path

import pytest
from memguard_kit import argmax_loop, naive_score

import memguard
from memguard.data.corpus import Corpus

pytestmark = [
    pytest.mark.real_data,
    pytest.mark.skipif("REAL_DATA" not in os.environ, reason="REAL_DATA is not set"),
]
MODEL = "EleutherAI/pythia-14m"


@pytest.mark.parametrize(
    ("file", "field", "layout", "records"),
    [
        ("mts_dialog_train.csv", "dialogue", "text", 1201),
        ("scitldr_a_train.jsonl", "source", "text", 1992),
        ("gpteacher_roleplay_alpaca.json", None, "alpaca", 1923),
        ("taskmaster4_messages.jsonl", None, "chat", 2000),
    ],
)
def test_a_set_is_read_whole_and_scored_like_the_loop(file, field, layout, records):
    path = Path(os.environ["REAL_DATA"], "finetune", file)
    assert memguard.inspect(path, memguard.DataOptions(text_field=field))["layouts"] == {
        layout: records
    }

    model, tokenizer = memguard.load_model(MODEL), memguard.load_tokenizer(MODEL)
    options = memguard.DataOptions(text_field=field, max_records=3)
    report = memguard.audit(model, tokenizer, path, options=options)
    for row, example in zip(report.rows, Corpus(path, tokenizer, options), strict=True):
        ids = example.ids.tolist()
        for probe in (probe for probe in row.probes if probe.counted):
            cut = probe.start + probe.k
            generated = argmax_loop(model, ids[probe.start : cut], probe.target_tokens)
            expected = naive_score(generated, ids[cut : cut + probe.target_tokens])
            assert probe.ngram == pytest.approx(expected)
