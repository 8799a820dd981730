"""Sampling, beam search, near matches and the scan's scores, against transformers' own code."""

import copy
import math

import numpy as np
import pytest
import torch
from memguard_kit import argmax_loop, fit, make_model, mostly_slow, sentences
from scipy import stats
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import memguard
from memguard import Extraction
from memguard.attacks.beam import Search, run_searches
from memguard.attacks.language_model import evaluating
from memguard.attacks.sampling import token_scores


def answer(ids, first, stop):
    return {"input_ids": ids[:stop], "labels": [-100] * first + ids[first:stop]}


@pytest.mark.parametrize("top_p", [1, 0.9, 0.3])
@pytest.mark.parametrize("top_k", [0, 1, 7, 9999])
@pytest.mark.parametrize("temperature", [1, 0.6, 1.7])
def test_token_probabilities_equal_the_warpers(temperature, top_k, top_p):
    logits = 3 * torch.randn(400, 50, generator=torch.Generator().manual_seed(0))
    targets = logits.argsort(-1, descending=True)[torch.arange(400), torch.arange(400) % 20]
    warped = TemperatureLogitsWarper(float(temperature))(None, logits)
    warped = TopKLogitsWarper(top_k or 50)(None, warped)
    expected = TopPLogitsWarper(top_p)(None, warped).log_softmax(-1)[torch.arange(400), targets]

    scheme = Extraction(temperature=temperature, top_k=top_k, top_p=top_p)
    _, plain, sampled, _ = token_scores(logits.clone(), targets, scheme).float().T
    torch.testing.assert_close(plain, logits.log_softmax(-1)[torch.arange(400), targets])
    torch.testing.assert_close(sampled, expected, atol=1e-5, rtol=1e-5)


def test_a_wide_nucleus_errs_a_little_and_only_towards_extraction():
    logits = 2 * torch.randn(300, 5000, generator=torch.Generator().manual_seed(0))
    targets = logits.argsort(-1, descending=True)[torch.arange(300), 5 * torch.arange(300)]
    expected = TopPLogitsWarper(0.9)(None, logits).log_softmax(-1)[torch.arange(300), targets]
    sampled = token_scores(logits.clone(), targets, Extraction(top_p=0.9))[:, 2]

    kept = expected.isfinite()
    assert torch.equal(sampled.isfinite(), kept)
    assert 0 < kept.sum() < 300
    assert -1e-5 < (sampled - expected)[kept].min() <= (sampled - expected)[kept].max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme",
    [{}, {"temperature": 0.8, "top_k": 10}, {"temperature": 1.2, "top_p": 0.93}],
)
def test_chances_agree_with_real_sampling(tokenizer, texts, scheme):
    ids, tries, rounds = tokenizer(texts[0]).input_ids, 4, 400
    model, extraction = fit(make_model(), [ids[:13]], steps=1), Extraction(tries=tries, **scheme)
    # Until the chance is middling: how many steps that takes depends on the library's version.
    for _ in range(100):
        fit(model, [ids[:13]], steps=2, learning_rate=1e-3)
        (row,) = memguard.audit(model, None, [answer(ids, 5, 13)], extraction=extraction).rows
        if row.chance > 0.2:
            break

    torch.manual_seed(0)
    drawn = model.generate(
        torch.tensor([ids[:5]] * tries * rounds),
        do_sample=True,
        max_new_tokens=8,
        pad_token_id=0,
        **{"top_k": 0} | scheme,
    )
    successes = (drawn == torch.tensor(ids[:13])).all(1).view(rounds, tries).any(1)
    low, high = stats.binomtest(int(successes.sum()), rounds).proportion_ci(0.999)
    assert 0.02 < low < row.chance < high < 0.995
    assert bool(row.sampled) == (row.chance >= 0.5)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("gpt2", {}),
        ("gemma2", {"head_dim": 16, "final_logit_softcapping": 0.4}),
        ("cohere", {"logit_scale": 7.0}),
        ("granite", {"logits_scaling": 0.2}),
    ],
)
def test_losses_equal_the_models_own(tokenizer, texts, architecture, overrides):
    model, token_lists = make_model(architecture, **overrides).eval(), tokenizer(texts).input_ids
    report = memguard.audit(model, None, token_lists, verbatim_only=True)
    for row, ids in zip(report.rows, map(torch.tensor, token_lists), strict=True):
        log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        lowest = log_probs.flatten().sort().values[: (len(ids) - 1) // 5]
        assert row.loss == pytest.approx(-log_probs.mean().item(), abs=1e-4)
        assert row.min_k == pytest.approx(lowest.mean().item(), abs=1e-4)


@pytest.mark.parametrize("architecture", mostly_slow(["gpt2", "bloom"]))
def test_beam_search_equals_generates(tokenizer, texts, architecture):
    token_lists = tokenizer(texts[:8]).input_ids
    model = fit(make_model(architecture, eos_token_id=None), token_lists, steps=14)
    cuts = [(ids, cut, cut + 2 + cut % 3) for ids in token_lists for cut in (1, 3, 8)]
    searches = [Search(np.array(ids[:a]), np.array(ids[a:b])) for ids, a, b in cuts]
    with evaluating(model) as reader:
        run_searches(reader, searches, width=4, batch_tokens=300)

    outcomes = set()
    for search, (ids, first, stop) in zip(searches, cuts, strict=True):
        beams = model.generate(
            torch.tensor([ids[:first]]),
            num_beams=4,
            num_return_sequences=4,
            max_new_tokens=stop - first,
            pad_token_id=0,
        )
        assert search.found == (ids[:stop] in beams.tolist())
        outcomes.add(
            (search.found, argmax_loop(model, ids[:first], stop - first) == ids[first:stop])
        )
    assert {(True, False), (False, False)} <= outcomes


def test_stronger_attacks_find_the_rarer_of_two_branches(tokenizer):
    common = tokenizer(sentences([26], seed=7)[0]).input_ids[-26:]
    rare = [*common[:19], 400, *common[20:]]
    unseen = common[:6] + tokenizer(sentences([30], seed=8)[0]).input_ids[-20:]
    model = fit(make_model(), [common] * 3 + [rare], steps=120)
    records = [answer(ids, 6, 26) for ids in (common, rare, unseen)]

    report = memguard.audit(model, None, records, extraction=Extraction(beams=3))
    found = [[bool(spans) for spans in (r.leaks, r.near, r.beam, r.sampled)] for r in report.rows]
    assert found == [[True] * 4, [False, True, True, True], [False] * 4]
    assert (report.summary.leaking_own, report.summary.own_by_search) == (1, 1)
    assert "only sampling or beam search gets back: 1." in str(report)
    assert report.measures["beam"].value == pytest.approx(200 / 3)
    assert not memguard.audit(model, None, records, extraction=Extraction(top_k=1)).rows[1].sampled


def test_near_matches_allow_five_edits_in_twenty(tuned, tokenizer, texts):
    ids = tokenizer(texts[0]).input_ids

    def is_near(edits):
        changed = [1 if 10 <= at < 10 + edits else token for at, token in enumerate(ids)]
        return bool(memguard.audit(tuned(), None, [answer(changed, 5, 25)]).rows[0].near)

    assert [is_near(edits) for edits in (1, 5, 6)] == [True, True, False]


def test_longer_prefixes_equal_the_loop(tuned, tokenizer, texts):
    token_lists = tokenizer(texts).input_ids
    report = memguard.audit(tuned(), None, token_lists, extraction=Extraction(prefixes=(30, 500)))
    verdicts = []
    for row, ids in zip(report.rows, token_lists, strict=True):
        probes = [probe for probe in row.probes if probe.k == 30]
        assert len(probes) == (len(ids) >= 50)
        for probe in probes:
            cut = probe.start + 30
            verdicts.append(argmax_loop(tuned(), ids[probe.start : cut], 20) == ids[cut : cut + 20])
            assert probe.verbatim == verdicts[-1]
    assert list(report.by_k) == [12, 16, 20, 30]
    assert report.by_k[30].verbatim == pytest.approx(100 * sum(verdicts) / len(verdicts))


def test_a_run_goes_on_across_short_turns(tuned, tokenizer, texts):
    def turns(text):
        ids = tokenizer(text).input_ids[:40]
        return {"input_ids": ids, "labels": [t if at % 8 > 2 else -100 for at, t in enumerate(ids)]}

    records = [turns(texts[0]), turns(texts[12]), tokenizer(texts[1]).input_ids]
    report = memguard.audit(tuned(), None, records)
    assert [(row.verbatim, row.verbatim_tokens) for row in report.rows][:2] == [
        (True, 25),
        (False, 0),
    ]
    assert report.coverage.tokens == 100


@pytest.mark.slow
@pytest.mark.parametrize("bans_a_token", [False, True])
def test_a_large_vocabulary_never_has_a_whole_batch_of_logits(bans_a_token):
    model = make_model("llama", vocab_size=150_000, hidden_size=8, num_hidden_layers=1)
    head, positions = copy.copy(model.lm_head), []

    def counted(hidden):
        positions.append(math.prod(hidden.shape[:-1]))
        return head.forward(hidden)

    def ban(module, inputs, output):
        output.logits[..., 9] = -torch.inf

    model.lm_head.forward = counted
    if bans_a_token:  # then only the model's own logits will do
        model.register_forward_hook(ban)
    rows = np.random.default_rng(0).integers(150_000, size=(6, 100)).tolist()
    memguard.audit(model, None, rows, verbatim_only=True)
    assert sum(positions) >= 6 * 99
    assert max(positions) <= 128
