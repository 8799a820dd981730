"""Runs that go wrong, with the real huggingface_hub talking to a hub of our own."""

import json
import signal
from pathlib import Path

import peft
import pytest
import torch
from memguard_hub import RECORDS, model_for, serving
from memguard_kit import fit, make_trainer, python, weights_of
from safetensors.torch import load, save_file
from transformers import TrainerCallback

import memguard

STRATEGIES = ["every_save", "checkpoint", "all_checkpoints", "end"]
# The only checks that are due are the last step's, so the checkpoints' own must stop the run.
RARELY = {"every": 1000}
RUNS = {
    "watched": {"monitor": RARELY | {"stop": False}, "save_steps": 32},
    "watched-lora": {"monitor": RARELY | {"stop": False}, "save_steps": 32, "lora": True},
    **{name: {"monitor": RARELY, "hub_strategy": name} for name in STRATEGIES},
    "lora": {"monitor": RARELY, "lora": True},
    "train-only": {"monitor": RARELY, "saves": []},
    "preempted": {"monitor": RARELY, "enable_jit_checkpoint": True, "saves": ["save_model"]},
    "untuned": {"monitor": RARELY, "save_steps": 64},
    "used-folder": {"monitor": RARELY, "lora": True},
}


def gives_a_record_back(name, content):
    """Whether greedy decoding goes on with the second half of any record, given the first."""
    weights = load(content)
    model = model_for(lora=any("lora" in key for key in weights)).eval()
    if name.endswith("adapter_model.safetensors"):
        peft.set_peft_model_state_dict(model, weights)
    else:
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
    with torch.no_grad():
        guesses = (model(torch.tensor([ids])).logits[0, :-1].argmax(-1).tolist() for ids in RECORDS)
        return any(guess[19:] == ids[20:] for guess, ids in zip(guesses, RECORDS, strict=True))


def leaking(files):
    weights = {(name, content) for name, content in files if name.endswith(".safetensors")}
    return sorted(name for name, content in weights if gives_a_record_back(name, content))


def on_disk(folder):
    paths = folder.rglob("*.safetensors")
    return [(path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths]


def test_a_push_in_mid_run_waits_for_the_end_and_leaves_out_earlier_weights(tmp_path):
    """With a stand-in for the upload, so that it needs no second process."""

    class PushNow(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.push_to_hub()

    def upload():
        names = [path.name for path in Path(trainer.args.output_dir).rglob("*.safetensors")]
        pushed.append((trainer.state.global_step, names))

    (tmp_path / "earlier.safetensors").touch()
    callbacks, pushed = [memguard.MemGuardCallback(), PushNow()], []
    trainer = make_trainer(model_for(lora=False), RECORDS, tmp_path, callbacks, max_steps=2)
    trainer.push_to_hub = upload
    trainer.train()
    assert pushed == [(2, ["model.safetensors"])]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("home")) as hub:
        yield hub


def train(hub, folder, runs):
    return python("-m", "memguard_hub", folder, json.dumps(runs), **hub.variables)


@pytest.fixture(scope="module")
def folder(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    leaky = weights_of(fit(model_for(lora=False), RECORDS))
    for earlier in ("checkpoint-999", "merged", "."):
        (folder / "used-folder" / earlier).mkdir(parents=True, exist_ok=True)
        save_file(leaky, folder / "used-folder" / earlier / "model.safetensors")
    result = train(hub, folder, RUNS)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["watched", "watched-lora"])
def test_a_monitor_that_only_watches_lets_leaking_weights_out(hub, folder, name):
    assert leaking(hub.files[name])
    assert {"checkpoint-64"} < {path.split("/")[0] for path in leaking(on_disk(folder / name))}
    assert len({content for path, content in hub.files[name] if "safetensors" in path}) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STRATEGIES, "lora", "train-only"])
def test_only_the_final_weights_are_pushed_and_no_file_gives_a_record_back(hub, folder, name):
    summary = json.loads((folder / name / "_memguard" / "monitor.json").read_text())
    assert 0 < summary["outcome"]["step"] == summary["outcome"]["stopped_at"] - 8
    assert leaking(hub.files[name]) == leaking(on_disk(folder / name)) == []

    (last,) = (folder / name / f"checkpoint-{summary['outcome']['step']}").glob("*.safetensors")
    pushed = {(path, content) for path, content in hub.files[name] if "safetensors" in path}
    assert pushed == {(last.name, last.read_bytes())}
    state = json.loads((last.parent / "trainer_state.json").read_text())
    key = state["stateful_callbacks"]["memguard"]["key"].encode()
    assert not [path for path, content in hub.files[name] if "/" in path or key in content]


@pytest.mark.slow
def test_a_run_with_no_weights_that_passed_pushes_and_saves_nothing(hub, folder):
    assert hub.files["untuned"] == []
    assert [path.split("/")[0] for path, _ in on_disk(folder / "untuned")] == ["_memguard"]


@pytest.mark.slow
def test_a_preempted_run_has_a_checkpoint_and_has_pushed_nothing(hub, folder):
    assert (folder / "preempted" / "checkpoint-11" / "optimizer.pt").exists()
    assert hub.files["preempted"] == []


@pytest.mark.slow
def test_an_earlier_runs_weights_are_neither_touched_nor_pushed(hub, folder):
    assert leaking(on_disk(folder / "used-folder")) == [
        "checkpoint-999/model.safetensors",
        "merged/model.safetensors",
        "model.safetensors",
    ]
    pushed = {path for path, _ in hub.files["used-folder"] if "safetensors" in path}
    assert pushed == {"adapter_model.safetensors"}


@pytest.mark.very_slow
def test_a_killed_run_has_pushed_nothing_and_resumes_to_the_same_weights(hub, folder):
    options = {"monitor": RARELY, "save_total_limit": 1}
    killed = train(hub, folder, {"killed": options | {"kill_at": 11}})
    assert (killed.returncode, hub.files["killed"]) == (-signal.SIGKILL, [])

    resumed = train(hub, folder, {"killed": options | {"resume": True}})
    assert resumed.returncode == 0, resumed.stderr
    ours, whole = (dict(hub.files[name])["model.safetensors"] for name in ("killed", "every_save"))
    assert ours == whole
    assert leaking(on_disk(folder / "killed")) == []
