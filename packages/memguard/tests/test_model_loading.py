"""Weights that did not load are an error, never a clean score."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from memguard_kit import VOCABULARY, fit, make_model
from safetensors.torch import load_file, save_file

import memguard


def rewrite(path, change):
    save_file(change(load_file(path)), path.with_suffix(".new"), metadata={"format": "pt"})
    path.with_suffix(".new").replace(path)


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


@pytest.fixture(scope="module")
def saved_adapter(model_folder, tokenizer, texts, tmp_path_factory):
    config = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(memguard.load_model(model_folder), config)
    folder = tmp_path_factory.mktemp("adapter")
    fit(model, [tokenizer(texts[12]).input_ids], learning_rate=1e-2).save_pretrained(folder)
    return folder


def test_an_adapter_is_audited_on_its_base(saved_adapter, tuned, texts):
    model, tokenizer = memguard.load_model(saved_adapter), memguard.load_tokenizer(saved_adapter)
    assert memguard.audit(model, tokenizer, [texts[12]]).summary.verbatim == 100
    assert memguard.audit(tuned(), tokenizer, [texts[12]]).summary.verbatim == 0


def test_an_adapter_that_added_tokens(model_folder, tmp_path):
    base = memguard.load_model(model_folder)
    base.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    )
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    loaded = memguard.load_model(tmp_path).get_input_embeddings().weight
    assert torch.equal(loaded, base.get_input_embeddings().weight)


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {f"module.{name}": weight for name, weight in weights.items()},
        lambda weights: dict(list(weights.items())[1:]),
        lambda weights: weights | {"base_model.model.other.lora_A.weight": torch.ones(1)},
    ],
)
def test_unmatched_adapter_keys(saved_adapter, tmp_path, change):
    adapter = shutil.copytree(saved_adapter, tmp_path / "adapter")
    rewrite(adapter / "adapter_model.safetensors", change)
    with pytest.raises(memguard.InputError, match="did not load"):
        memguard.load_model(adapter)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "model."])
def test_prefixed_weights(folder, prefix):
    rewrite(folder / "model.safetensors", lambda old: {prefix + k: v for k, v in old.items()})
    with pytest.raises(memguard.InputError, match="weights did not load"):
        memguard.load_model(folder)


@pytest.mark.parametrize("change", [{"n_layer": 1}, {"n_layer": 3}, {"n_positions": 100}])
def test_a_config_that_does_not_fit_the_weights(folder, change):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(memguard.InputError, match="weights did not load"):
        memguard.load_model(folder)


def test_a_truncated_file(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(memguard.InputError, match="did not load"):
        memguard.load_model(folder)


def test_logits_that_are_not_finite(tuned, tokenizer, texts):
    model = copy.deepcopy(tuned())
    model.transformer.wpe.weight.data[30] = torch.nan
    with pytest.raises(memguard.InputError, match="not finite"):
        memguard.audit(model, tokenizer, texts)


def test_models_that_cannot_continue_a_text(tokenizer, texts, tmp_path):
    encoder = make_model("bert")
    encoder.save_pretrained(tmp_path)
    with pytest.raises(memguard.InputError, match="not a causal"):
        memguard.load_model(tmp_path)
    t5 = transformers.T5Config(vocab_size=VOCABULARY, d_model=16, d_ff=16, num_layers=1)
    for model in (encoder, transformers.T5ForConditionalGeneration(t5), make_model().transformer):
        with pytest.raises(memguard.InputError, match="not a causal"):
            memguard.audit(model, tokenizer, texts)


def test_a_checkpoint_takes_its_runs_tokenizer_and_never_an_empty_one(tuned, tokenizer, tmp_path):
    checkpoint = tmp_path / "checkpoint-5"
    tuned().save_pretrained(checkpoint)
    with pytest.raises(memguard.InputError, match="--tokenizer"):
        memguard.load_tokenizer(checkpoint)
    with pytest.raises(memguard.InputError, match="checkpoint-5"):
        memguard.load_model(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert memguard.load_tokenizer(checkpoint).get_vocab() == tokenizer.get_vocab()


def test_ids_outside_the_vocabulary(tuned):
    with pytest.raises(memguard.InputError, match=r"index 1: .*vocabulary"):
        memguard.audit(tuned(), None, [[5] * 30, [VOCABULARY] * 30])
