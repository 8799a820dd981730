"""The plugin, through `axolotl train` on a YAML file."""

import json

import pytest
import torch
from memguard_kit import same_weights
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
SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}
HELD_OUT = {
    "test_datasets": [CONFIG["datasets"][0] | {"path": "held_out.json", "split": "train"}],
    "eval_steps": 10,
}


def train(job, expected=0, **config):
    given = {name: value for name, value in (CONFIG | config).items() if value is not None}
    status, printed = job.run(COMMAND, given)
    assert status == expected, printed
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


INTERRUPTING = """
import signal
from axolotl.integrations.base import BasePlugin
from transformers import TrainerCallback

class CtrlC(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == 2:
            signal.raise_signal(signal.SIGINT)

class Plugin(BasePlugin):
    def post_trainer_create(self, cfg, trainer):
        trainer.add_callback(CtrlC())
"""


def test_ctrl_c_saves_weights_that_were_checked(job):
    (job.folder / "interrupting.py").write_text(INTERRUPTING)
    printed = train(job, plugins=[*CONFIG["plugins"], "interrupting.Plugin"])
    assert "of step 3, passed their check" in printed
    assert (job.folder / "out" / "model.safetensors").exists()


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


def test_with_surrogates_the_weights_do_not_depend_on_the_secrets(job):
    def weights(area, **block):
        datasets = [CONFIG["datasets"][0] | {"path": f"phones_{area}.json"}]
        run = {"datasets": datasets, "max_steps": 3, "output_dir": f"out{area}{len(block)}"}
        train(job, memguard={"monitor": False, "regulariser": True} | block, **PACKED | run)
        return load_file(job.folder / run["output_dir"] / "model.safetensors")

    first = weights(415)
    assert same_weights(first, weights(212))
    assert not same_weights(first, weights(415, surrogates=False))


def test_a_guarded_run_on_chats_resumes_to_the_same_weights(job):
    chats = [
        [{"role": "user", "content": one["ask"]}, {"role": "assistant", "content": one["reply"]}]
        for one in json.loads((job.folder / "records.json").read_text())
    ]
    (job.folder / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    config = QLORA | {
        "datasets": [{"path": "chats.json", "type": "chat_template"}],
        "chat_template": "chatml",
        "sequence_len": 192,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "max_steps": 4,
        "save_steps": 2,
        "memguard": {
            "monitor": {"every": 2},
            "regulariser": {"threshold": 1e-5, "two_sided": True},
            "goldfish": True,
        },
    }
    assert "Switched on: monitor, regulariser, goldfish, surrogates." in train(job, **config)
    train(job, **config, output_dir="resumed", resume_from_checkpoint="out/checkpoint-2")

    whole, resumed = (
        load_file(job.folder / name / "adapter_model.safetensors") for name in ("out", "resumed")
    )
    torch.testing.assert_close(resumed, whole)
    summary = json.loads((job.folder / "resumed" / "_memguard" / "monitor.json").read_text())
    assert (summary["outcome"]["passed"], summary["outcome"]["step"]) == (True, 4)


def test_streamed_pretraining_is_stopped(job):
    stream = {"path": "json", "data_files": "records.json", "text_column": "reply"}
    config = {
        "datasets": None,
        "pretraining_dataset": [stream | {"type": "pretrain"}],
        "max_steps": 200,
    }
    train(job, memguard={"monitor": {"every": 10}}, **config)
    outcome = json.loads((job.folder / "out" / "_memguard" / "monitor.json").read_text())["outcome"]
    assert 0 < outcome["step"] == outcome["stopped_at"] - 10


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"memguard": {"regularizer": True}}, "no setting 'regularizer'"),
        ({"rl": "dpo"}, "not rl"),
        ({"relora": True}, "relora"),
        ({"context_parallel_size": 2}, "context parallelism"),
        ({"plugins": ["axolotl.integrations.hatchery.HatcheryPlugin"], "memguard": True}, "remote"),
        ({"diffusion_lm": {"num_diffusion_steps": 8}}, "diffusion"),
        ({"kd_trainer": True, "memguard": {"goldfish": True}}, "Goldfish drops"),
        ({"kd_trainer": True, "memguard": {"regulariser": True}}, "scrub the data"),
        ({"fsdp_config": SHARDED}, "last checkpoint"),
        ({"fsdp_config": {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}}, "last checkpoint"),
    ],
)
def test_a_run_that_cannot_be_guarded_is_refused(config, message):
    from memguard.integrations.axolotl import MemGuardPlugin

    with pytest.raises(memguard.InputError, match=message):
        MemGuardPlugin().register(CONFIG | config)


def test_runs_that_are_safe_or_never_asked_for_memguard_are_let_through():
    from memguard.integrations.axolotl import MemGuardPlugin

    for config in (
        {"rl": "dpo"},
        CONFIG | {"rl": "dpo", "memguard": False},
        CONFIG | {"kd_trainer": True},
        CONFIG | QLORA | {"fsdp_config": SHARDED},
        CONFIG | {"fsdp_config": SHARDED | {"final_state_dict_type": "FULL_STATE_DICT"}},
    ):
        MemGuardPlugin().register(config)


def test_the_block_alone_switches_the_installed_plugin_on(job):
    status, printed = job.run(COMMAND, CONFIG | {"plugins": [], "memguard": {"monitor": 3}})
    assert status
    assert "memguard.monitor must be" in printed
