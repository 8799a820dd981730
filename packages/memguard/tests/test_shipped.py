"""Auditing the model in the form that it ships in."""

import copy
import json

import peft
import pytest
import torch
import transformers
from memguard_kit import argmax_loop, fit, make_model

import memguard
from memguard import Form

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def saved(tokenizer, texts, tmp_path_factory):
    """A base, an adapter that names a base which is gone, and the two merged."""
    root, base = tmp_path_factory.mktemp("shipped"), make_model("llama")
    base.save_pretrained(root / "base")
    tokenizer.save_pretrained(root / "base")
    config = peft.LoraConfig(r=16, target_modules="all-linear", modules_to_save=["lm_head"])
    adapted = fit(peft.get_peft_model(copy.deepcopy(base), config), tokenizer(texts[:8]).input_ids)
    adapted.peft_config["default"].base_model_name_or_path = str(root / "gone")
    adapted.save_pretrained(root / "adapter", save_embedding_layers=False)
    adapted.merge_and_unload().save_pretrained(root / "merged")
    tokenizer.save_pretrained(root / "merged")
    return root


@pytest.fixture
def audit(cli, saved, data_file, tmp_path):
    def run(model, *flags):
        out = ["--out", tmp_path / "out", "--overwrite", "--verbatim-only", "--max-verbatim", 0]
        result = cli("audit", saved / model, data_file, *out, *flags)
        assert result.status == 1, result.err
        report = json.loads((tmp_path / "out" / "report.json").read_text())
        assert report["model"]["form"] in result.out
        assert report["model"]["form"] in (tmp_path / "out" / "report.html").read_text()
        return report["model"], [row["loss"] for row in report["records"]]

    return run


@pytest.mark.slow
def test_an_adapter_on_a_chosen_base_attached_or_merged(audit, cli, saved, data_file, tmp_path):
    lost = cli("audit", saved / "adapter", data_file, "--out", tmp_path / "lost")
    assert (lost.status, "--adapter-base" in lost.err) == (2, True)

    _, expected = audit("merged")
    for flags, form in (([], "attached"), (["--merge"], "merged")):
        about, losses = audit("adapter", "--adapter-base", saved / "base", *flags)
        assert about["form"] == f"float32, adapter {form}"
        assert list(about["files"]) == ["adapter_model.safetensors", "base/model.safetensors"]
        assert losses == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_quantised_audit_is_of_the_quantised_weights(audit, saved, tokenizer, texts, kind):
    pytest.importorskip("bitsandbytes")
    about, losses = audit("merged", "--quantize", kind)
    assert about["form"] == f"float32, quantised to {kind}"
    assert losses != pytest.approx(audit("merged")[1], abs=1e-3)

    adapter = ["adapter", "--adapter-base", saved / "base", "--quantize", kind]
    about, merged_first = audit(*adapter, "--merge")
    assert about["form"] == f"float32, adapter merged, quantised to {kind}"
    assert merged_first == pytest.approx(losses, abs=1e-3)
    assert audit(*adapter)[1] != pytest.approx(losses, abs=1e-3)


@pytest.mark.slow
def test_nf4_equals_transformers_own_loading(saved, tokenizer, texts):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        saved / "merged", quantization_config=config, device_map="cpu"
    )
    ours = memguard.load_model(saved / "merged", form=Form(quantize="nf4"))
    ids = tokenizer(texts[0]).input_ids
    (row,) = memguard.audit(ours, None, [ids]).rows
    batch = torch.tensor([ids])
    assert row.loss == pytest.approx(theirs(batch, labels=batch).loss.item(), abs=2e-3)
    with torch.no_grad():  # on some CPUs this repacks the weights, which an audit must not harm
        theirs(batch)
    assert memguard.audit(theirs, None, [ids]).rows[0].loss == pytest.approx(row.loss, abs=2e-3)
    assert row.verbatim == (argmax_loop(theirs, ids[:12], 20) == ids[12:32])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["merged", "adapter"])
def test_a_model_spread_over_memory_and_disk_gives_the_same_audit(audit, saved, model):
    flags = ["--adapter-base", saved / "base", "--merge"] if model == "adapter" else []
    whole, expected = audit(model, *flags)
    spread, losses = audit(model, *flags, "--device-map", "auto", "--max-memory", "cpu=400KB")
    assert spread["device"] == "cpu, disk"
    assert spread["weights_sha256"] == whole["weights_sha256"]
    assert losses == pytest.approx(expected, abs=1e-5)


def test_an_adapter_on_offloaded_layers_is_refused_with_the_remedy(saved):
    form = Form(adapter_base=str(saved / "base"), device_map="auto", max_memory={"cpu": "400KB"})
    with pytest.raises(memguard.InputError, match="--merge"):
        memguard.load_model(saved / "adapter", form=form)
