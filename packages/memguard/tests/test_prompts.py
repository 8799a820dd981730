"""Which targets a record gets, and what the report counts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memguard_kit import fit, make_model, mostly_slow

import memguard
from memguard.attacks.prompts import plan_probes
from memguard.data.tokens import Example, Source


def example(*stretches):
    """Alternating unsupervised and supervised lengths."""
    mask = np.concatenate([np.full(size, bool(at % 2)) for at, size in enumerate(stretches)])
    return Example(Source(None, 0), np.arange(len(mask)), mask)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=2, max_size=7), st.text(max_size=3))
def test_targets_are_supervised_and_short_ones_count_only_for_want_of_better(stretches, seed):
    record = example(*stretches)
    probes = plan_probes(record, seed=seed).probes
    has_full = any(probe.target.size == 20 for probe in probes)
    if stretches[0] > 1:
        assert has_full == (max(stretches[1::2]) >= 20)
    for probe in probes:
        assert record.loss_mask[slice(*probe.target)].all()
        assert probe.prefix >= 1
        assert probe.counted == (probe.target.size >= (20 if has_full else 8))
    assert any(probe.counted for probe in probes) == (max(stretches[1::2]) >= 8)
    assert len({probe.start for probe in probes if probe.kind == "plain"}) <= 1


@pytest.mark.parametrize("length", mostly_slow([14, 20, 21, 22, 30]))
def test_short_texts_with_one_opening_get_a_prompt_that_tells_them_apart(length):
    records = [[1, 2, 3, *range(40 * at + 10, 40 * at + 7 + length)] for at in range(4)]
    model = fit(make_model(), records, steps=40)
    assert memguard.audit(model, None, records).summary.leaking == 4


def test_the_seed_draws_every_start_that_fits():
    starts = {plan_probes(example(1, 44), seed=str(seed)).probes[0].start for seed in range(200)}
    assert starts == set(range(6))


def test_coverage_counts_records_and_tokens(tuned, tokenizer, texts):
    ids = tokenizer(texts[1]).input_ids
    records = [ids[:50], ids[:2], [], {"input_ids": ids[:50], "labels": [-100] * 40 + ids[40:50]}]

    report = memguard.audit(tuned(), tokenizer, records)
    assert (report.summary.records, report.summary.skipped) == (4, 2)
    assert report.coverage.skipped == {"too short": 1, "no supervised token": 1}
    assert (report.coverage.tested_tokens, report.coverage.supervised_tokens) == (59, 60)
    assert [row.verbatim for row in report.rows[:3]] == [True, None, None]
    assert [(probe.kind, probe.verbatim) for probe in report.rows[3].probes] == [("answer", True)]
    assert report.short_targets.probes == 1

    plain = memguard.audit(tuned(), tokenizer, records, start=0)
    assert (plain.coverage.records, plain.coverage.tested_tokens) == (25, 28)

    cut = memguard.audit(
        tuned(), tokenizer, [ids[:50]], options=memguard.DataOptions(max_length=30)
    )
    assert (cut.coverage.cut_records, cut.coverage.cut_tokens) == (1, 20)
    assert cut.coverage.tokens == pytest.approx(100 * 29 / 49)


def test_shared_text_and_copies_are_tagged_and_still_counted(tuned, tokenizer, texts):
    report = memguard.audit(tuned(), tokenizer, [texts[0], texts[0], texts[1], texts[9], texts[12]])
    tags = [(row.copies, row.shared_with) for row in report.rows]
    assert tags == [(2, 0), (2, 0), (1, 0), (1, 1), (1, None)]
    assert (report.summary.leaking, report.summary.leaking_own) == (4, 4)


def test_an_untrained_model_is_not_passed_in_silence(tuned, tokenizer, texts):
    def suspicious(model):
        gate = memguard.audit(model, tokenizer, texts, policy=memguard.Policy(max_verbatim=99)).gate
        return gate.status == "inconclusive" and "not trained on them" in gate.doubts[0]

    assert suspicious(make_model("llama"))
    assert not suspicious(tuned())
