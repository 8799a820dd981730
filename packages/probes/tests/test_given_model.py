"""The model that is given is the one that is probed: with its hooks, edits and adapter."""

import gc
import json

import peft
import pytest
import torch
import transformers
from probes_chats import chat_model, hooked, labelled
from probes_kit import Calls, save, tiny

import probes
from probes.corpus import Splits
from probes.features.activations import load_features
from probes.features.models import TextModel
from probes.features.options import FeatureSettings

IDS = torch.tensor([[2, 50, 90, 70, 80]])


def lora(model, **more):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **more)
    config.init_lora_weights = False
    return peft.get_peft_model(model, config)


def test_a_hook_that_zeroes_the_stream_leaves_nothing_to_find(cache):
    pair, rows = chat_model(hidden_size=64), labelled(160)
    assert probes.classify(pair, rows, layers=[1]).best("label", "AUROC").value > 0.9
    pair[0](IDS, output_hidden_states=True)  # transformers' own hooks now come before the user's
    pair[0].model.layers[0].register_forward_hook(lambda _, __, out: out * 0)
    result = probes.classify(pair, rows, layers=[1, 3])
    assert [own.value for own in result.rows(metric="AUROC", condition="model")] == [0.5, 0.5]
    assert result.details["test"]["verdict"]["tone"] == "bad"
    gc.collect()
    assert not list(cache.iterdir())


def test_words_see_hooks_too_and_a_cache_key_allows_reuse(corpora, monkeypatch):
    pair, runs = tiny(), Calls(monkeypatch, TextModel, "hidden_states")
    pair[0].encoder.layer[1].register_forward_pre_hook(lambda _, given: (given[0] * 0, *given[1:]))
    few = Splits(*[corpora.dev] * 3)
    for key, runs_it in (("a", True), ("a", False), ("b", True), (None, True), (None, True)):
        before = runs.count
        features = load_features(pair, few, FeatureSettings(layers=[0, 1], cache_key=key))
        assert (runs.count > before) == runs_it
        assert (features.layer(0).dev.any(), features.layer(1).dev.any()) == (True, False)


def test_it_runs_without_dropout_in_its_own_precision_and_is_left_as_it_was():
    model, tokenizer = chat_model(attention_dropout=0.5)
    expected = hooked(model.bfloat16(), IDS[0], 2)
    model.train().model.layers[0].mlp.eval()
    modes, network = (
        [own.training for own in model.modules()],
        TextModel((model, tokenizer), "auto", "cpu"),
    )
    assert torch.equal(network.hidden_states(IDS, [2])[0][0], expected)
    assert not any(own._forward_pre_hooks or own._forward_hooks for own in model.modules())
    network.attentions(IDS)
    assert modes == [own.training for own in model.modules()]
    assert model.config._attn_implementation == "sdpa"
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.slow
def test_an_adapter_is_probed_in_memory_and_from_its_folder(chat_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(chat_folder)
    plain, tuned = hooked(base, IDS[0], 2), lora(base, task_type="CAUSAL_LM").eval()
    tuned.save_pretrained(tmp_path)
    expected = hooked(tuned, IDS[0], 2)
    assert not torch.allclose(expected, plain, atol=1e-2)
    for given in (tmp_path, (tuned, chat_model()[1])):
        found = TextModel(given, "float32", "cpu").hidden_states(IDS, [2])[0][0]
        torch.testing.assert_close(found, expected)
    digest, file = TextModel(tmp_path, "float32", "cpu").digest, tmp_path / "adapter_config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"lora_alpha": 1}))
    assert TextModel(tmp_path, "float32", "cpu").digest != digest
    for change, message in (
        ({"task_type": "FEATURE_EXTRACTION"}, "weights do not fit"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "base model .* cannot be found"),
    ):
        file.write_text(json.dumps(config | change))
        with pytest.raises(probes.InputError, match=message):
            TextModel(tmp_path, "float32", "cpu").hidden_states(IDS, [2])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["new tokens", "classifier", "no task", "prompt"])
def test_other_kinds_of_adapter(kind, chat_folder, tmp_path):
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(chat_folder),
        chat_model()[1],
    )
    ids = IDS
    if kind == "new tokens":
        tokenizer.add_tokens([f"new{n}" for n in range(200)])
        model.resize_token_embeddings(len(tokenizer))
        model, ids = lora(model, task_type="CAUSAL_LM"), torch.tensor([[2, len(tokenizer) - 1]])
    elif kind == "classifier":
        loader = transformers.AutoModelForSequenceClassification
        model = lora(loader.from_pretrained(chat_folder, num_labels=5), task_type="SEQ_CLS")
    elif kind == "prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = peft.get_peft_model(model, config)
    else:
        model = lora(model)
    expected = model.eval()(input_ids=ids, output_hidden_states=True).hidden_states[2]
    (found,) = TextModel(save((model, tokenizer), tmp_path), "float32", "cpu").hidden_states(
        ids, [2]
    )
    torch.testing.assert_close(found, expected[:, -ids.shape[1] :])


def test_auto_takes_apples_gpu(bert, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert TextModel(bert, "auto", "auto").device.type == "mps"
