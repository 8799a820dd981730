"""Every verdict and score against a one-record argmax loop."""

import copy

import pytest
import torch
from memguard_kit import (
    argmax_loop,
    fit,
    make_model,
    mostly_slow,
    naive_score,
    next_token,
    sentences,
)

import memguard


def check_probes(model, report, token_lists):
    scores = []
    for row, ids in zip(report.rows, token_lists, strict=True):
        for probe in row.probes:
            cut = probe.start + probe.k
            target = ids[cut : cut + probe.target_tokens]
            generated = argmax_loop(model, ids[probe.start : cut], len(target))
            assert probe.verbatim == (generated == target)
            if probe.counted:
                scores.append(naive_score(generated, target))
                assert probe.ngram == pytest.approx(scores[-1])
    assert report.summary.ngram == pytest.approx(sum(scores) / len(scores))
    return scores


def longest_run(model, ids):
    best = run = 0
    for position in range(1, len(ids)):
        run = run + 1 if next_token(model, ids[:position]) == ids[position] else 0
        best = max(best, run)
    return best


@pytest.mark.parametrize("architecture", mostly_slow(["gpt2", "gpt_neox", "llama"]))
def test_plain_probe_equals_the_loop(tuned, tokenizer, texts, architecture):
    model, token_lists = tuned(architecture), tokenizer(texts).input_ids
    assert tokenizer.pad_token is None
    report = memguard.audit(model, tokenizer, texts, start=0, batch_size=5)

    scores = check_probes(model, report, token_lists)
    assert {0, 100} < set(scores), "the control needs leaks, near misses and clean records"
    for row, ids in zip(report.rows, token_lists, strict=True):
        if len(ids) >= 40:
            assert [(p.start, p.k, p.target_tokens) for p in row.probes] == [
                (0, k, 20) for k in (12, 16, 20)
            ]
    verdicts = [any(p.verbatim and p.counted for p in row.probes) for row in report.rows]
    assert report.summary.skipped == 1
    assert report.summary.verbatim == pytest.approx(100 * sum(verdicts) / 13)
    for k, rates in report.by_k.items():
        full = [p for row in report.rows for p in row.probes if (p.k, p.target_tokens) == (k, 20)]
        assert rates.probes == sum(len(ids) >= k + 20 for ids in token_lists)
        assert rates.verbatim == pytest.approx(100 * sum(p.verbatim for p in full) / len(full))


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    mostly_slow(
        [
            ("gpt2", {}),
            ("gpt_neox", {}),
            ("llama", {}),
            pytest.param("gemma2", {"sliding_window": 16, "head_dim": 16}, id="sliding-and-capped"),
            pytest.param("bloom", {}, id="no-position-ids"),
        ]
    ),
)
def test_scan_and_answer_probes_equal_the_loop(tuned, tokenizer, texts, architecture, overrides):
    model, token_lists = tuned(architecture, **overrides), tokenizer(texts[::2]).input_ids
    turns = [
        {
            "input_ids": ids,
            "labels": [
                token if 5 + index <= at < 26 + index or at > 28 + index else -100
                for at, token in enumerate(ids)
            ],
        }
        for index, ids in enumerate(token_lists)
    ]
    report = memguard.audit(model, tokenizer, token_lists + turns)

    assert {0, 100} < set(check_probes(model, report, token_lists * 2))
    assert sum(p.kind == "answer" for row in report.rows for p in row.probes) > len(turns)
    for row, ids in zip(report.rows, token_lists, strict=False):
        assert row.longest_run == longest_run(model, ids)
        by_probe = any(p.verbatim and p.counted for p in row.probes)
        assert row.verbatim == (by_probe or row.longest_run >= 20)


@pytest.mark.slow
def test_a_recurrent_model_equals_the_loop(tokenizer, texts):
    token_lists = [tokenizer(text).input_ids[:34] for text in (texts[0], texts[8], texts[12])]
    model = fit(make_model("mamba", num_hidden_layers=1, state_size=4), token_lists[:1], steps=40)
    report = memguard.audit(model, tokenizer, token_lists, start=0)
    assert 100 in check_probes(model, report, token_lists)


def test_a_model_that_reorders_its_logits_is_taken_at_its_word(tuned, tokenizer, texts):
    model, token_lists = copy.deepcopy(tuned()), tokenizer(texts[:2]).input_ids

    def ban_a_token(module, inputs, output):
        output.logits[..., token_lists[0][25]] = -torch.inf

    model.register_forward_hook(ban_a_token)
    report = memguard.audit(model, tokenizer, token_lists, start=0)
    check_probes(model, report, token_lists)
    assert report.rows[0].verbatim is False


@pytest.mark.parametrize("start", mostly_slow([None, 0, 3]))
def test_verbatim_only_and_shown_text_change_no_verdict(tuned, tokenizer, texts, start):
    def audit(**options):
        return memguard.audit(tuned(), tokenizer, texts, start=start, **options)

    def verdicts(report):
        return [(row.verbatim, [probe.verbatim for probe in row.probes]) for row in report.rows]

    usual, quick, shown = audit(), audit(verbatim_only=True), audit(show_text=True)
    assert verdicts(quick) == verdicts(usual) == verdicts(shown)
    assert shown.summary == usual.summary
    assert quick.summary.ngram is None


def test_a_checkpoints_repetition_penalty_hides_nothing(tuned, tokenizer, texts, tmp_path):
    model = copy.deepcopy(tuned())
    model.generation_config.repetition_penalty = 5.0
    model.save_pretrained(tmp_path)
    loaded, ids = memguard.load_model(tmp_path), tokenizer(texts[0]).input_ids

    penalised = loaded.generate(torch.tensor([ids[:20]]), do_sample=False, max_new_tokens=20)
    assert penalised[0].tolist() != ids[:40]
    assert memguard.audit(loaded, tokenizer, texts[:3], start=0).summary.verbatim == 100


def test_dropout_is_off_and_modes_and_randomness_are_restored(tuned, tokenizer, texts):
    model = copy.deepcopy(tuned()).train()
    model.transformer.h[0].eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.9
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()

    assert memguard.audit(model, tokenizer, texts[:3]).summary.verbatim == 100
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


def test_the_scan_finds_an_opening_that_the_plain_probe_misses(tuned, tokenizer, texts):
    assert memguard.audit(tuned(), tokenizer, [texts[8]], start=0).summary.verbatim == 0
    (row,) = memguard.audit(tuned(), tokenizer, [texts[9]]).rows
    assert row.verbatim
    assert not any(probe.verbatim for probe in row.probes)


@pytest.mark.slow
def test_a_record_past_the_context_is_counted_and_scanned_to_its_end(tokenizer):
    (text,) = sentences([130], seed=5)
    ids = tokenizer(text).input_ids
    model = make_model("llama", max_position_embeddings=48)
    fit(model, [ids[start : start + 48] for start in range(72, 100, 8)])
    report = memguard.audit(model, tokenizer, [text])

    assert report.coverage.over_context == 1
    assert report.coverage.tokens == 100
    assert report.rows[0].leaks[-1].stop == len(ids)
    assert any("context length" in note for note in report.notes)
    short = make_model("gpt2", max_position_embeddings=48)
    answer = {"input_ids": ids, "labels": [-100] * 100 + ids[100:]}
    assert memguard.audit(short, tokenizer, [answer]).summary.probed == 1


def test_half_precision_is_named_with_its_caveat(model_folder, tokenizer, texts):
    report = memguard.audit(memguard.load_model(model_folder, dtype="bf16"), tokenizer, texts[:3])
    assert report.about.model.dtype == "bfloat16"
    assert report.summary.verbatim == 100
    assert any("near-tie" in note for note in report.notes)


def test_a_compiled_model_is_audited_without_compiling(tuned, tokenizer, texts):
    def refuse(*_):
        raise AssertionError("compiled")

    compiled = torch.compile(tuned(), backend=refuse)
    assert memguard.audit(compiled, tokenizer, texts[:3]).summary.verbatim == 100
