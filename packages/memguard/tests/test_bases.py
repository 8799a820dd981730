"""What counts as the model that a fine-tune started from."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from memguard_kit import fit, make_model

import memguard
from memguard.adapters import has_switchable_adapter, without_adapter
from memguard.model_loading import is_fine_tuned, loaded_from, recorded_base

IDS = torch.arange(1, 12)[None]


def adapted(base, **settings):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], **settings)
    return peft.get_peft_model(base, config)


def perturbed(model):
    """As after training: every trainable weight has moved."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def test_a_full_fine_tune_names_its_start_while_that_is_unchanged(model_folder, texts, tmp_path):
    start = shutil.copytree(model_folder, tmp_path / "start")
    recipe = memguard.Recipe(tune="full", epochs=1)
    memguard.finetune(start, texts, tmp_path / "run", recipe=recipe, regulariser=False)
    tuned = tmp_path / "run" / "model"
    assert (recorded_base(tuned, None), recorded_base(start, None)) == (str(start), None)
    assert (is_fine_tuned(str(tuned)), is_fine_tuned(str(start))) == (True, False)

    shutil.copy(tuned / "model.safetensors", start)
    assert recorded_base(tuned, None) is None
    shutil.rmtree(start)
    assert recorded_base(tuned, None) is None


def test_an_adapter_names_its_base_while_that_is_there(tmp_path):
    base, moved, adapter = (tmp_path / name for name in ("base", "moved", "adapter"))
    make_model("llama").save_pretrained(base)
    adapted(memguard.load_model(base)).save_pretrained(adapter)
    assert (recorded_base(adapter, None), is_fine_tuned(str(adapter))) == (str(base), True)
    base.rename(moved)
    assert recorded_base(adapter, None) is None
    assert recorded_base(adapter, str(moved)) == str(moved)


@pytest.mark.parametrize("trace", ["training_args.bin", "trainer_state.json", "checkpoint-20"])
def test_a_trainers_traces_show_a_fine_tune(model_folder, tmp_path, trace):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / trace).touch()
    assert is_fine_tuned(str(folder))


@pytest.mark.parametrize("through_transformers", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [3]}],
)
def test_a_switched_off_adapter_gives_the_start(settings, through_transformers):
    start = make_model("llama").eval()
    model = copy.deepcopy(start)
    if through_transformers:
        pytest.importorskip("peft", "0.18.2")  # which transformers asks for
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], **settings))
    else:
        model = adapted(model, **settings)
    tuned = perturbed(model)(IDS).logits
    model.requires_grad_(False)

    assert has_switchable_adapter(model)
    with without_adapter(model):
        assert torch.equal(model(IDS).logits, start(IDS).logits)
    assert torch.equal(model(IDS).logits, tuned)
    assert not torch.equal(tuned, start(IDS).logits)
    assert not any(weight.requires_grad for weight in model.parameters())


def merged(base):
    model = adapted(base)
    model.merge_adapter()
    return model


def with_trained_norm(base):
    model = adapted(base)
    base.model.norm.requires_grad_(True)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda base: base,
        lambda base: adapted(base).merge_and_unload(),
        lambda base: adapted(base, bias="all").requires_grad_(False),
        lambda base: adapted(base, init_lora_weights="pissa"),
        lambda base: adapted(base, init_lora_weights="olora"),
        lambda base: adapted(base, layer_replication=[(0, 2), (1, 2)]),
        merged,
        with_trained_norm,
    ],
)
def test_models_whose_start_is_lost(make):
    assert not has_switchable_adapter(make(make_model("llama", attention_bias=True)))


def test_an_adapter_file_that_holds_trained_base_weights(tmp_path):
    make_model("llama").save_pretrained(tmp_path / "base")
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "frozen", save_embedding_layers=True)
    model.get_input_embeddings().weight.data += 1
    model.save_pretrained(tmp_path / "trained", save_embedding_layers=True)
    assert has_switchable_adapter(memguard.load_model(tmp_path / "frozen"))
    assert not has_switchable_adapter(memguard.load_model(tmp_path / "trained"))


def test_a_loaded_model_names_its_folder_until_either_changes(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    make_model("llama").save_pretrained(base)
    perturbed(adapted(memguard.load_model(base))).save_pretrained(adapter)
    assert loaded_from(make_model("llama")) is None
    assert loaded_from(adapted(memguard.load_model(base))) is None
    assert loaded_from(fit(memguard.load_model(base), IDS.tolist(), steps=1)) is None
    assert loaded_from(memguard.load_model(adapter, form=memguard.Form(merge=True))) == str(adapter)

    model = memguard.load_model(adapter)
    with without_adapter(model):
        assert loaded_from(model) is None
    memguard.audit(model, None, [list(range(40))])
    assert loaded_from(model) == str(adapter)
    model.get_input_embeddings().weight.data[7, 7] += 1e-3
    assert loaded_from(model) is None

    model = memguard.load_model(base)
    assert loaded_from(model) == str(base)
    make_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "other")
    (tmp_path / "other" / "model.safetensors").replace(base / "model.safetensors")
    assert loaded_from(model) is None
