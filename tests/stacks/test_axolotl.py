"""The plugin, through `axolotl train` on a YAML file."""

import json

import pytest
import torch
from safetensors.torch import load_file

import memguard

COMMAND = "axolotl.cli.main train config.yaml --launcher python"
FORMAT = {"field_instruction": "ask", "field_output": "reply", "format": "{instruction}:"}
CONFIG = {
    "base_model": "model",
    "datasets": [{"path": "records.json", "type": FORMAT | {"no_input_format": "{instruction}:"}}],
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
    "seed": 1,  # without one, each run draws another adapter
    "sequence_len": 128,
    "micro_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "learning_rate": 4e-3,
    "lr_scheduler": "constant",
    "optimizer": "adamw_torch",
    "warmup_steps": 0,
    "num_epochs": 100,
    "logging_steps": 1,
    "save_steps": 10,
    "bf16": False,
    "fp16": False,
    "attn_implementation": "sdpa",
    "output_dir": "out",
    "plugins": ["memguard.integrations.axolotl.MemGuardPlugin"],
}
QLORA = {
    "adapter": "qlora",
    "load_in_4bit": True,
    "lora_r": 32,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "lora_target_linear": True,
    "learning_rate": 1e-2,
    # Axolotl's own LoRA kernels need a GPU.
    **dict.fromkeys(["lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"], False),
}
PACKED = {"sample_packing": True, "micro_batch_size": 2, "sequence_len": 192}
HELD_OUT = {
    "test_datasets": [CONFIG["datasets"][0] | {"path": "held_out.json", "split": "train"}],
    "eval_steps": 10,
}


def train(job, **config):
    status, printed = job.run(COMMAND, CONFIG | config)
    assert status == 0, printed
    return printed


@pytest.mark.parametrize(
    ("setup", "weights"),
    [({}, "model.safetensors"), (QLORA | PACKED | HELD_OUT, "adapter_model.safetensors")],
    ids=["full", "qlora-packed"],
)
def test_a_leaking_run_is_stopped_and_the_last_weights_that_passed_are_saved(job, setup, weights):
    printed = train(job, memguard={"monitor": {"every": 10}}, **setup)

    out = job.folder / "out"
    summary = json.loads((out / "_memguard" / "monitor.json").read_text())
    outcome = summary["outcome"]
    assert ("held_out_ngram" in summary["history"][0]["metrics"]) == bool(setup)
    assert 0 < outcome["step"] == outcome["stopped_at"] - 10 < 150
    assert f"Outcome: {outcome['message']}" in printed
    saved, passed, failed = (
        load_file(out / folder / weights)
        for folder in (".", f"checkpoint-{outcome['step']}", f"checkpoint-{outcome['stopped_at']}")
    )
    assert all(torch.equal(saved[name], passed[name]) for name in passed)
    assert not all(torch.equal(saved[name], failed[name]) for name in failed)


def test_each_defence_changes_the_loss(job):
    def logs(name, **block):
        steps = {"max_steps": 3, "save_steps": 3, "output_dir": name}
        train(job, memguard={"monitor": False} | block, **QLORA | PACKED | steps)
        state = job.folder / name / "checkpoint-3" / "trainer_state.json"
        return json.loads(state.read_text())["log_history"]

    stock = logs("stock")
    # Two-sided, so that any token whose base probability is wrong shows in the first step.
    strong = {"sizes": [3], "threshold": "1e-5", "strength": 5, "two_sided": True}
    first, second, _ = logs("regularised", regulariser=strong)
    assert first["memguard/penalty"] < 1e-6 < 0.01 < second["memguard/penalty"]
    assert second["loss"] - second["memguard/penalty"] == pytest.approx(stock[1]["loss"], abs=1e-3)

    first = logs("goldfish", goldfish={"k": 2})[0]
    assert 30 < first["memguard/goldfish_dropped"] < 60
    assert abs(first["loss"] - stock[0]["loss"]) > 1e-3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"memguard": {"regularizer": True}}, "no setting 'regularizer'"),
        ({"rl": "dpo"}, "not rl"),
        ({"relora": True}, "relora"),
        ({"context_parallel_size": 2}, "context parallelism"),
    ],
)
def test_a_run_that_cannot_be_guarded_is_refused(config, message):
    from memguard.integrations.axolotl import MemGuardPlugin

    with pytest.raises(memguard.InputError, match=message):
        MemGuardPlugin().register(CONFIG | config)
    MemGuardPlugin().register({"rl": "dpo"})


def test_the_block_alone_switches_the_installed_plugin_on(job):
    status, printed = job.run(COMMAND, CONFIG | {"plugins": [], "memguard": {"monitor": 3}})
    assert status
    assert "memguard.monitor must be" in printed
