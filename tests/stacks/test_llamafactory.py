"""The launcher on a YAML file, and data descriptions against LLaMA-Factory's own reading."""

import json
import runpy

import pytest
import torch
from memguard_descriptions import write_described
from memguard_kit import same_weights
from safetensors.torch import load_file

import memguard
from memguard.data.corpus import Corpus

COMMAND = "memguard.integrations.llamafactory config.yaml"
CONFIG = {
    "model_name_or_path": "model",
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "full",
    "dataset": "private",
    "dataset_dir": ".",
    "template": "default",
    "cutoff_len": 192,
    "per_device_train_batch_size": 8,
    "learning_rate": 4e-3,
    "lr_scheduler_type": "constant",
    "max_steps": 200,
    "logging_steps": 1,
    "save_steps": 10,
    "report_to": "none",
    "output_dir": "out",
}
QLORA = {
    "finetuning_type": "lora",
    "quantization_bit": 4,
    "lora_rank": 32,
    "lora_alpha": 32,
    "learning_rate": 1e-2,
}
PACKED = {"neat_packing": True, "per_device_train_batch_size": 3}


def train(job, *overrides, expected=0, **config):
    entry = {"file_name": "records.json", "columns": {"prompt": "ask", "response": "reply"}}
    entries = {
        "private": entry,
        "held_out": entry | {"file_name": "held_out.json"},
        **{f"phones_{n}": entry | {"file_name": f"phones_{n}.json"} for n in (415, 212)},
        "texts": entry | {"columns": {"prompt": "reply"}},
    }
    (job.folder / "dataset_info.json").write_text(json.dumps(entries))
    status, printed = job.run(" ".join([COMMAND, *overrides]), CONFIG | config)
    assert status == expected, printed
    return printed


@pytest.mark.parametrize(
    ("setup", "weights"),
    [
        ({}, "model.safetensors"),
        (QLORA | PACKED | {"eval_dataset": "held_out"}, "adapter_model.safetensors"),
        ({"stage": "pt", "dataset": "texts", "cutoff_len": 64}, "model.safetensors"),
    ],
    ids=["full", "qlora-packed", "pretraining"],
)
def test_a_leaking_run_is_stopped_and_the_last_weights_that_passed_are_saved(job, setup, weights):
    printed = train(job, "memguard.monitor.every=10", **setup)

    out = job.folder / "out"
    summary = json.loads((out / "_memguard" / "monitor.json").read_text())
    outcome = summary["outcome"]
    assert ("held_out_ngram" in summary["history"][0]["metrics"]) == ("eval_dataset" in setup)
    assert 0 < outcome["step"] == outcome["stopped_at"] - 10 < 150
    assert f"Outcome: {outcome['message']}" in printed
    assert "too short to probe" not in printed
    saved, passed = (
        load_file(out / name / weights) for name in (".", f"checkpoint-{outcome['step']}")
    )
    assert all(torch.equal(saved[name], passed[name]) for name in passed)
    assert not (out / f"checkpoint-{outcome['stopped_at']}").exists()


def test_a_run_with_no_weights_that_passed_saves_none_and_exits_with_4(job):
    rarely = {"memguard": {"monitor": {"every": 80}}, "save_steps": 80}
    assert "No check passed" in train(job, expected=4, **rarely)
    out = job.folder / "out"
    assert {path.parent.name for path in out.rglob("*.safetensors")} == {"_memguard"}


def test_an_audit_by_the_description_finds_what_an_unstopped_run_leaks(job):
    train(job, memguard={"monitor": {"stop": False, "every": 100}}, max_steps=100, save_steps=100)
    status, printed = job.run("memguard audit out dataset_info.json:private --out audit", {})
    assert status == 1, printed
    report = json.loads((job.folder / "audit" / "report.json").read_text())
    assert [row["verbatim"] for row in report["records"]] == [True] * 16


def test_with_surrogates_the_weights_do_not_depend_on_the_secrets(job):
    def weights(area, **block):
        run = {"dataset": f"phones_{area}", "max_steps": 3, "output_dir": f"out{area}{len(block)}"}
        train(job, memguard={"monitor": False, "regulariser": True} | block, **PACKED | run)
        return load_file(job.folder / run["output_dir"] / "model.safetensors")

    first = weights(415)
    assert same_weights(first, weights(212))
    assert not same_weights(first, weights(415, surrogates=False))


def test_each_defence_changes_the_loss(job):
    def logs(name, **block):
        steps = {"max_steps": 3, "output_dir": name, "gradient_accumulation_steps": 2}
        train(job, memguard={"monitor": False} | block, **QLORA | PACKED | steps)
        return json.loads((job.folder / name / "trainer_state.json").read_text())["log_history"]

    stock = logs("stock")
    # Two-sided, so that any token whose base probability is wrong shows in the first step.
    strong = {"sizes": [3], "threshold": 1e-5, "strength": 5, "two_sided": True}
    first, second, *_ = logs("regularised", regulariser=strong)
    assert first["memguard/penalty"] < 1e-6 < 0.01 < second["memguard/penalty"]
    assert second["loss"] - second["memguard/penalty"] == pytest.approx(stock[1]["loss"], abs=0.01)

    first = logs("goldfish", goldfish={"k": 2})[0]
    assert 30 < first["memguard/goldfish_dropped"] < 60
    assert abs(first["loss"] - stock[0]["loss"]) > 1e-3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stage: dpo", "needs stage: sft or pt"),
        ("use_badam: true", "use_badam"),
        ("{packing: true, memguard: {regulariser: true}}", "neat_packing"),
        ("memguard: {regularizer: true}", "no setting 'regularizer'"),
        ("memguard: {monitor", "not valid YAML"),
    ],
)
def test_a_run_that_cannot_be_guarded_is_refused(tmp_path, monkeypatch, capsys, text, message):
    (tmp_path / "config.yaml").write_text(text)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "config.yaml")])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("memguard.integrations.llamafactory", run_name="__main__")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["alpaca", "renamed", "sharegpt", "tagged", "openai"])
def test_a_description_gives_the_token_ids_that_training_gets(job, name):
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer

    folder = write_described(job.folder / "data")
    paths = {
        "model_name_or_path": job.folder / "model",
        "dataset_dir": folder,
        "output_dir": job.folder / "out",
        "cache_dir": job.folder / "cache",
    }
    config = CONFIG | {key: str(path) for key, path in paths.items()}
    model, data, training, *_ = get_train_args(config | {"dataset": name, "template": "chatml"})
    tokenizer = load_tokenizer(model)["tokenizer"]
    template = get_template_and_fix_tokenizer(tokenizer, data)
    theirs = get_dataset(template, model, data, training, "sft", tokenizer)["train_dataset"]

    ours = list(Corpus(f"{folder}:{name}", tokenizer, memguard.DataOptions()))
    assert [example.ids.tolist() for example in ours] == list(theirs["input_ids"])
    for example, labels in zip(ours, theirs["labels"], strict=True):
        taught = torch.tensor(labels).numpy() != -100
        assert example.loss_mask.any()
        assert not (example.loss_mask & ~taught).any()
