"""The models that people train load with peft's own logits, and only with their own tokenizer."""

import copy

import peft
import pytest
import torch
import transformers
from memguard_kit import VOCABULARY, argmax_loop, fit, make_model, make_tokenizer
from memguard_wrappers import WRAPPERS, make_wrapper

import memguard
from memguard.adapters import has_switchable_adapter, without_adapter

ADDED = [VOCABULARY, VOCABULARY + 1]
IDS = torch.tensor([[5, 9, 200, 7, 31]])
WITH_ADDED = torch.tensor([[5, ADDED[0], 200, ADDED[1], 31]])
NEW_TOKENS = [
    {},
    {"modules_to_save": ["embed_tokens", "lm_head"]},
    {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    {"modules_to_save": ["lm_head"]},
    {"trainable_token_indices": ADDED},
    {"trainable_token_indices": {"embed_tokens": ADDED}},
    {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def quick(cases, *kept):
    """Only the cases at these places run by default."""
    return [
        pytest.param(case, marks=() if at in kept else pytest.mark.slow)
        for at, case in enumerate(cases)
    ]


def tokenizer_of(size):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<added {number}>" for number in range(size - len(tokenizer))])
    return tokenizer


def saved_base(model, folder):
    model.save_pretrained(folder / "base")
    tokenizer_of(VOCABULARY).save_pretrained(folder / "base")
    return type(model).from_pretrained(folder / "base")


def trained(base, rows=None, **settings):
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | settings
    model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def assert_same_logits(folder, model, ids=IDS):
    merged = copy.deepcopy(model).merge_and_unload()
    for form in ({}, {"merge": True}, {"merge": True, "device_map": "auto"}):
        loaded = memguard.load_model(folder, device="cpu", form=memguard.Form(**form))
        expected = (merged if form else model)(input_ids=ids).logits
        torch.testing.assert_close(loaded(input_ids=ids).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("settings", quick(NEW_TOKENS, 1, 4))
def test_an_adapter_that_added_tokens(settings, is_tied, tmp_path):
    start = make_model("llama", tie_word_embeddings=is_tied).eval()
    model = trained(saved_base(start, tmp_path), VOCABULARY + 2, **settings)
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(tmp_path / "adapter", model, WITH_ADDED)

    loaded = memguard.load_model(tmp_path / "adapter")
    assert has_switchable_adapter(loaded)
    with without_adapter(loaded):
        torch.testing.assert_close(loaded(IDS).logits[..., :VOCABULARY], start(IDS).logits)


def test_trained_tokens_saved_without_their_table(tmp_path):
    base = saved_base(make_model("llama", tie_word_embeddings=True), tmp_path)
    model = trained(base, VOCABULARY + 2, trainable_token_indices=ADDED)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_same_logits(tmp_path / "adapter", model, WITH_ADDED)


@pytest.mark.parametrize("settings", quick(NEW_TOKENS[:2] + NEW_TOKENS[4:5], 0))
def test_a_tokenizer_without_the_added_tokens_is_refused(settings, cli, data_file, tmp_path):
    base, adapter = saved_base(make_model("llama"), tmp_path), tmp_path / "adapter"
    trained(base, VOCABULARY + 2, **settings).save_pretrained(adapter)
    tokenizer_of(VOCABULARY + 2).save_pretrained(tmp_path / "own")
    cause = "trained with 562 tokens, and the tokenizer has only 560"

    def audit(*flags):
        out = ["--out", tmp_path / "out", "--overwrite", "--verbatim-only"]
        return cli("audit", adapter, data_file, *out, *flags)

    for flags in ([], *(["--tokenizer", tmp_path / "base", *more] for more in ([], ["--merge"]))):
        result = audit(*flags)
        assert (result.status, cause in " ".join(result.err.split())) == (2, True)
    with pytest.raises(memguard.InputError, match=cause):
        memguard.audit(memguard.load_model(adapter), tokenizer_of(VOCABULARY), data_file)
    audit("--tokenizer", tmp_path / "own")
    assert (tmp_path / "out" / "report.json").exists()


def test_trained_tokens_in_spare_rows_need_their_tokenizer_too(texts, tmp_path):
    base = saved_base(make_model("llama", vocab_size=VOCABULARY + 16), tmp_path)
    model = trained(base, trainable_token_indices=ADDED)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(memguard.InputError, match="trained with 562 tokens"):
        memguard.load_tokenizer(tmp_path / "adapter")
    with pytest.raises(memguard.InputError, match="trained with 562 tokens"):
        memguard.audit(model, tokenizer_of(VOCABULARY), texts[:1])
    assert len(memguard.audit(model, tokenizer_of(VOCABULARY + 2), texts[:1]).rows) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "tokens"), [(VOCABULARY, VOCABULARY), (640, VOCABULARY + 2)])
def test_a_table_that_was_cut_or_padded_to_fit(rows, tokens, texts, tmp_path):
    base, adapter = saved_base(make_model("llama", vocab_size=600), tmp_path), tmp_path / "adapter"
    model = trained(base, rows)
    model.save_pretrained(adapter)
    if tokens > VOCABULARY:
        tokenizer_of(tokens).save_pretrained(adapter)
    assert_same_logits(adapter, model)
    loaded, tokenizer = memguard.load_model(adapter), memguard.load_tokenizer(adapter)
    assert has_switchable_adapter(loaded)
    assert len(memguard.audit(loaded, tokenizer, texts[:1]).rows) == 1


@pytest.mark.parametrize("architecture", quick(WRAPPERS, 0))
def test_a_multimodal_model_and_its_adapters(architecture, tmp_path):
    whole = make_wrapper(architecture)
    base = saved_base(whole, tmp_path)
    loaded = memguard.load_model(tmp_path / "base")
    torch.testing.assert_close(loaded(input_ids=IDS).logits, whole(input_ids=IDS).logits)

    retrained = {"modules_to_save": ["embed_tokens", "lm_head"]}
    models = {
        "whole": trained(copy.deepcopy(base)),
        "added tokens": trained(base, VOCABULARY + 2, **retrained),
    }
    if architecture in ("qwen3_5", "llama4"):
        text_side = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        models["text side"] = trained(text_side)
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        assert_same_logits(tmp_path / name, model)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", WRAPPERS)
def test_the_audit_of_a_multimodal_model(architecture, tokenizer, texts):
    rows = tokenizer(texts[:3] + texts[-2:]).input_ids
    config = peft.LoraConfig(r=16, target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(fit(make_wrapper(architecture), rows[:3], steps=120), config).eval()
    report = memguard.audit(model, tokenizer, rows, start=0, show_text=True)
    expected = [argmax_loop(model, ids[:12], 20) == ids[12:32] for ids in rows[:4]]
    assert [row.verbatim for row in report.rows][:4] == expected == [True, True, True, False]
    report = memguard.audit(model, tokenizer, rows, extraction=memguard.Extraction(beams=2))
    for ids, row in zip(rows, report.rows, strict=True):
        ids = torch.tensor(ids)
        loss = torch.nn.functional.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:])
        assert row.loss == pytest.approx(loss.item(), abs=1e-3)
