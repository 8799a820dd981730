"""Watching and steering `generate`, against whole passes over what it wrote."""

import dataclasses

import numpy as np
import pytest
import torch
from probes_chats import chat_model, hooked, labelled, turns
from probes_kit import save, tiny
from transformers import AutoModelForSequenceClassification

import probes
from probes.saved.steering import class_towards

PROMPTS = [turns("the film"), turns("who is the critic", "good", "the plot was dull")]
REPLIES = ["the cast was good", "dull plot"]


def with_pooling(probe, pooling):
    settings = dataclasses.replace(probe._stored.settings, pooling=pooling)
    return probes.Probe(dataclasses.replace(probe._stored, settings=settings), None, "float32")


def generate(model, tokenizer, **options):
    """Has it write REPLIES, of which one ends early, after prompts that are padded."""
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(
        PROMPTS, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    script = [[*ids, *[3] * 20] for ids in tokenizer(REPLIES, add_special_tokens=False).input_ids]
    start = inputs["input_ids"].shape[1]
    options["prefix_allowed_tokens_fn"] = lambda row, ids: [script[row][len(ids) - start]]
    return model.generate(**inputs, max_new_tokens=12, **options)[:, start:]


@pytest.mark.parametrize(
    ("pooling", "options"),
    [
        ("mean", {}),
        ("mean", {"use_cache": False}),
        ("mean", {"cache_implementation": "static"}),
        ("assistant", {}),
        ("last-turn", {}),
        ("user", {}),
    ],
)
def test_a_watched_reply_scores_as_the_finished_chat_does(pooling, options, kept):
    probe, (model, tokenizer) = with_pooling(kept[0].probe, pooling), chat_model()
    with probe.watch(model) as watch:
        generate(model, tokenizer)  # an earlier one leaves no trace
        written = generate(model, tokenizer, **options)
    assert tokenizer.batch_decode(written, skip_special_tokens=True) == REPLIES
    chats = [
        [*p, {"role": "assistant", "content": r}] for p, r in zip(PROMPTS, REPLIES, strict=True)
    ]
    assert watch.scores == pytest.approx(probe.score(chats), abs=1e-4)
    assert np.isfinite(watch.token_scores).sum(1).tolist() == (written > 3).sum(1).tolist()
    assert not any(own._forward_pre_hooks or own._forward_hooks for own in model.modules())


def test_a_watch_stops_only_the_replies_that_pass_its_threshold(kept):
    probe, (model, tokenizer) = with_pooling(kept[0].probe, "last-turn"), chat_model()
    with probe.watch(model) as watch:
        whole = generate(model, tokenizer)
        firsts = watch.token_scores[:, 0]
        assert firsts[0] > firsts[1]
        limit = max(firsts[0] - 1e-4, 0)
        written = generate(model, tokenizer, stopping_criteria=watch.stop_above(limit))
        assert (written > 3).sum(1).tolist() == [2, (whole[1] > 3).sum()]
        assert watch.scores[0] == pytest.approx(firsts[0], abs=1e-5)
        with pytest.raises(probes.InputError, match="cannot follow beam search"):
            model.generate(torch.tensor([[2, 50]]), num_beams=2, max_new_tokens=3)
    with pytest.raises(probes.InputError, match="other weights"):
        probe.watch(chat_model(seed=1)[0])


def test_steering_adds_the_difference_of_means_or_removes_it(kept):
    probe, model, ids = kept[0].probe, chat_model()[0], [2, 50, 90, 70]
    direction = probe._stored.directions[probe.classes.index("good")]

    def given_to_block(**options):
        found = []
        with (
            model.model.layers[1].input_layernorm.register_forward_pre_hook(
                lambda _, x: found.append(x[0][0])
            ),
            probe.steer(model, **options),
        ):
            model(torch.tensor([ids]))
        return found[0].detach()

    plain = hooked(model, ids, 1)
    torch.testing.assert_close(given_to_block(strength=3), plain + 3 * direction)
    torch.testing.assert_close(given_to_block(strength=3, towards="dull"), plain - 3 * direction)
    along = given_to_block(remove=True) @ direction
    assert along.std() < 1e-4 * (plain @ direction).std()
    other = (given_to_block(strength=1, random=1) - plain)[0]
    assert float(other.norm()) == pytest.approx(float(direction.norm()), rel=1e-3)
    assert abs(torch.cosine_similarity(other, direction, 0)) < 0.8
    torch.testing.assert_close(given_to_block(), plain)
    sink = torch.tensor([[100.0], [1], [1], [1]])
    model.model.layers[0].register_forward_hook(lambda _, __, out: out * sink)
    is_kept = (given_to_block(remove=True) == plain * sink).all(1)
    assert is_kept.tolist() == [True, False, False, False]


@pytest.mark.slow
def test_steer_finds_a_direction_that_the_model_uses_and_not_one_that_it_ignores(tmp_path, run):
    model, tokenizer = chat_model(hidden_size=64, tie_word_embeddings=True)
    for block in model.model.layers:  # so that it says again whatever its stream holds
        block.mlp.down_proj.weight.data *= 0
        block.self_attn.o_proj.weight.data *= 0
    model.model.norm.weight.data *= 0.1
    probes.classify((model, tokenizer), labelled(), layers=[1], positive="good", out=tmp_path / "a")
    options = {"model": (model, tokenizer), "strengths": [-12, 12], "new_tokens": 3}
    with pytest.raises(probes.InputError, match="need a judge"):
        probes.steer(tmp_path / "a", **options)
    result = probes.steer(tmp_path / "a", data=labelled(), out=tmp_path / "b", **options)
    assert "good" in result.details["replies"]["12"][0]
    assert "dull" in result.details["replies"]["-12"][0]
    assert result.details["verdict"]["tone"] == "good"
    assert "random 3" in (tmp_path / "b/figures/effect.svg").read_text()
    noise = [row | {"label": ("good", "dull")[n // 2 % 2]} for n, row in enumerate(labelled())]
    blind = probes.steer(tmp_path / "a", data=noise, **options).details["verdict"]
    assert (blind["tone"], "no better than chance" in blind["evidence"]) == ("unsure", True)
    deaf = probes.steer(tmp_path / "a", judge=lambda texts: [0.5] * len(texts), **options)
    assert deaf.details["verdict"]["tone"] == "bad"


@pytest.mark.slow
def test_the_command_steers_with_a_classifier_for_its_judge(kept, run, tmp_path):
    labels = {"id2label": {0: "BAD", 1: "FINE"}, "max_position_embeddings": 64}
    judge = save(tiny("bert", AutoModelForSequenceClassification, **labels), tmp_path / "judge")
    flags = ["--strengths=-1,1", "--new-tokens=2", "--random-directions=1", "--out", tmp_path / "a"]
    code, _, error = run("steer", kept[1], *flags, "--judge", judge)
    assert (code, "--judge-class: bad, fine" in error) == (2, True)
    code, printed, _ = run("steer", kept[1], *flags, "--judge", judge, "--judge-class", "fine")
    assert (code, "removed" in printed) == (0, True)
    assert run("steer", kept[1], *flags, "--overwrite")[0] == 0
    assert probes.load_result(tmp_path / "a").settings["judge"] == "TF-IDF fitted to chats.jsonl"


def test_scoring_inside_a_watch_leaves_it_as_it_was(kept):
    model, tokenizer = chat_model()
    probe = probes.load_probe(kept[1], model=(model, tokenizer))
    with probe.watch(model) as watch:
        generate(model, tokenizer)
        before = watch.scores
        probe.score(["the plot"])
    assert watch.scores.tolist() == before.tolist()


def test_a_watch_says_once_that_it_cannot_find_a_prompts_turns(kept, caplog):
    model, tokenizer = chat_model()
    with kept[0].probe.watch(model):
        generate(model, tokenizer)
        assert not caplog.messages
        for _ in range(2):
            model.generate(torch.tensor([[2, 50]]), max_new_tokens=2)
    assert sum("turns that cannot be found" in own for own in caplog.messages) == 1


def test_a_class_may_be_named_as_its_label_was_given(kept):
    for classes, towards in ((["0", "1"], 0), (["false", "true"], False)):
        stored = kept[0].probe._stored
        settings = dataclasses.replace(stored.settings, classes=classes, positive=classes[1])
        assert class_towards(dataclasses.replace(stored, settings=settings), towards) == 0
