import numpy as np
import pytest
import torch
from memguard_kit import VOCABULARY, make_model, mostly_slow

from memguard.attacks.language_model import evaluating
from memguard.attacks.ranks import ending_log_probs, rank, tail_chance
from memguard.repairing.judging import FALSE_ALARMS, ranked, spread, verdict
from memguard.repairing.sampled_softmax import Columns, SampledModel

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 16,
}


@torch.no_grad()
def alone(model, prompt, ending):
    logits = model(torch.tensor([[*prompt, *ending[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(ending)), ending].numpy()


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    mostly_slow(
        [
            ("llama", {}),
            ("gpt2", {}),
            ("bloom", {}),
            ("mamba", {}),
            ("mistral", {"sliding_window": 6}),
            ("gemma2", {"head_dim": 16, "final_logit_softcapping": 0.3}),
            ("llama", {"rope_parameters": LONG_ROPE}),
        ]
    ),
)
def test_endings_score_as_each_does_alone(architecture, overrides):
    model = make_model(architecture, initializer_range=0.2, **overrides).eval()
    rng = np.random.default_rng(0)
    # From few tokens, so that many begin alike.
    endings = [rng.integers(5, 8, rng.integers(1, 9)) for _ in range(24)]
    for prompt in (rng.integers(1, VOCABULARY, length) for length in (1, 12)):
        with evaluating(model) as reader:
            found = ending_log_probs(reader, prompt, endings, batch_tokens=160)
        for scores, ending in zip(found, endings, strict=True):
            assert scores == pytest.approx(alone(model, prompt, ending), abs=2e-4)


def test_the_prompt_is_read_once_and_equal_beginnings_share_their_logits(counted):
    model = make_model("llama")
    endings = [np.array([5, 6, 7, last]) for last in range(10, 40)]
    with evaluating(model) as reader:
        read = counted(model.get_input_embeddings(), "forward", torch.numel)
        made = counted(model.get_output_embeddings(), "forward", lambda x: x[..., 0].numel())
        ending_log_probs(reader, np.arange(1, 101), endings, batch_tokens=4096)
    assert (sum(read), sum(made)) == (99 + 30 * 4, 1 + 4)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_sample_of_the_vocabulary_stands_for_the_rest(is_wrapped):
    model = make_model("llama", vocab_size=6000, initializer_range=0.1).eval()
    if is_wrapped:  # as accelerate's hooks do
        model.lm_head.forward = model.lm_head.forward
    prompt, ending = np.arange(1, 9), np.arange(5000, 5012)
    columns = Columns(ending, 6000, seed=0)
    assert len(columns.tokens) < 1100
    (scores,) = SampledModel(model, columns).scores(prompt, [ending])
    assert scores == pytest.approx(alone(model, prompt, ending), abs=0.1)


def test_a_rank_counts_from_the_likeliest_and_splits_ties():
    rivals = np.array([3.0, 2, 2, 1])
    assert [rank(score, rivals) for score in (4, 2, 0)] == [1, 3, 5]
    assert tail_chance(2, rivals) == 4 / 5


@pytest.mark.parametrize("law", ["normal", "exponential"])
def test_the_chance_beyond_the_best_rival_is_not_understated(law):
    draws = getattr(np.random.default_rng(0), law)(size=(6000, 64))
    chances = np.array([tail_chance(row[0], row[1:]) for row in draws])
    assert (chances <= 1 / 64).mean() == pytest.approx(1 / 64, abs=0.004)
    assert (chances < 0.002).mean() < 0.0035
    assert tail_chance(40, draws[0]) < 1e-4


def judged(rng, secrets, lead=0.0, only=slice(None), base_lead=0.0, evened=0.0, controls=0):
    """The verdict on secrets whose gains lead their look-alikes' by `lead` deviations."""

    def spreads(count):
        base, gains = rng.normal(size=(2, count, 256))
        base[:, 0] += base_lead
        gains[only, 0] += lead
        scores = (1 - evened) * base + gains
        found = spread([ranked(*pair, count) for pair in zip(scores, base, strict=True)])
        return {"own": found}

    return verdict(spreads(secrets), spreads(controls))


@pytest.mark.parametrize(("secrets", "runs"), mostly_slow([(600, 1), (3, 500), (300, 20)]))
def test_untrained_secrets_raise_no_alarm_however_many(secrets, runs):
    rng = np.random.default_rng(0)
    alarms = sum(judged(rng, secrets) != ([], []) for _ in range(runs))
    assert alarms <= FALSE_ALARMS * runs


@pytest.mark.parametrize("base_lead", [6, -6])
def test_a_secret_that_the_base_model_singles_out_is_at_chance(base_lead):
    rng = np.random.default_rng(0)
    assert judged(rng, 40, base_lead=base_lead, evened=0.6) == ([], [])
    assert judged(rng, 40, lead=np.sign(base_lead) * 3, base_lead=base_lead)[0]


@pytest.mark.parametrize("sign", [1, -1])
def test_either_tail_fails_by_one_secret_or_by_a_crowd(sign):
    rng = np.random.default_rng(1)
    (failure,), _ = judged(rng, 200, lead=sign * 12, only=slice(1))
    assert "stand out" in failure
    assert "1 of 200" in failure
    (failure,), _ = judged(rng, 100, lead=sign * 1.2)
    assert ("top" if sign > 0 else "bottom") in failure


def test_what_held_out_secrets_do_too_is_a_doubt():
    failures, (doubt,) = judged(np.random.default_rng(0), 30, lead=12, only=slice(2), controls=30)
    assert not failures
    assert "held-out" in doubt
