"""What each of two ranks runs for test_callback.py."""

import contextlib
import json
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from memguard_kit import (
    Crash,
    Preempt,
    WeightLog,
    collate,
    make_model,
    make_tokenizer,
    make_trainer,
    same_weights,
    sentences,
    weights_of,
)
from memguard_updates import TOKENIZER
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import memguard

# An odd number, so that the ranks' shares differ.
RECORDS = make_tokenizer()(sentences(range(36, 53))).input_ids
SAVING = {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 1}


def with_ddp(folder):
    guard, log = memguard.MemGuardCallback(every=5), WeightLog()
    trainer = make_trainer(
        make_model(), RECORDS, folder, [log, guard], per_device_train_batch_size=4, **SAVING
    )
    trainer.train()
    if trainer.is_world_process_zero():
        trainer.model.save_pretrained(folder)
    return trainer.model, {
        "step": guard.outcome.step,
        "rolled_back": guard.outcome.rolled_back,
        "has_weights_of_that_step": same_weights(
            weights_of(trainer.model), log.at[guard.outcome.step]
        ),
        "metrics": guard.history[-2].metrics,
        "checkpoints": guard.outcome.checkpoints,
    }


def preempted(folder):
    """The ranks hear of it on either side of a step's all-reduce."""
    guard = memguard.MemGuardCallback(every=1000)
    trainer = make_trainer(make_model(), RECORDS, folder, [guard], enable_jit_checkpoint=True)
    Preempt(trainer, ["on_step_begin", "on_pre_optimizer_step"][dist.get_rank()], 2)
    trainer.train()
    return guard.outcome.checkpoints


def interrupted(folder):
    trainer = make_trainer(make_model(), RECORDS, folder, [memguard.MemGuardCallback(), Crash(1)])
    with contextlib.suppress(KeyboardInterrupt):
        trainer.train()
    with pytest.raises(memguard.VerdictError, match="never checked"):
        trainer.save_model()


def with_fsdp():
    model, mesh = make_model("llama"), init_device_mesh("cpu", (2,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    monitor = memguard.Monitor(model, None, RECORDS, settings=memguard.MonitorSettings(every=10))
    whole = {}
    for step in range(1, 100):
        model(**collate(RECORDS[dist.get_rank() :: 2])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if monitor.due(step):
            whole[step] = {name: w.full_tensor().clone() for name, w in model.named_parameters()}
            if not monitor.check(step).passed:
                break
    outcome = monitor.finish(step)
    loaded = {name: weight.full_tensor() for name, weight in model.named_parameters()}
    return {
        "step": outcome.step,
        "rolled_back": outcome.rolled_back,
        "has_weights_of_that_step": same_weights(loaded, whole[outcome.step]),
    }


def with_fsdp_in_a_trainer(folder, *, lora):
    """accelerate shards only on accelerators, so it is told that this job is of that kind."""
    model = make_model("llama", initializer_range=0.1, tie_word_embeddings=not lora)
    if lora:
        adapter = peft.LoraConfig(r=32, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter)
    guard, log = memguard.MemGuardCallback(every=5), WeightLog()
    sizes = {"per_device_train_batch_size": 4, "learning_rate": 1e-2 if lora else 4e-3}
    trainer = make_trainer(model, RECORDS[:9], folder, [log, guard], **sizes | SAVING)
    state = trainer.accelerator.state
    state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    trainer.processing_class = TOKENIZER
    memguard.protect(trainer, regulariser=False, goldfish=memguard.Goldfish(k=50)).train()
    assert all(hasattr(weight, "full_tensor") for weight in trainer.model.parameters())
    loaded, kept = (
        {name: weight.full_tensor() for name, weight in weights.items()}
        for weights in (weights_of(trainer.model), log.at[guard.outcome.step])
    )
    return {
        "step": guard.outcome.step,
        "rolled_back": guard.outcome.rolled_back,
        "has_weights_of_that_step": same_weights(loaded, kept),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model, ddp = with_ddp(folder / "run")
    results, rank = {"ddp": ddp, "fsdp": with_fsdp()}, dist.get_rank()
    for name in ("fsdp-trainer", "fsdp-lora"):
        results[name] = with_fsdp_in_a_trainer(folder / name, lora="lora" in name)
    results["preempted"] = preempted(folder / "preempted")
    interrupted(folder / "interrupted")
    dist.destroy_process_group()
    ddp["metrics_on_one_rank"] = memguard.Monitor(model, None, RECORDS).check(1).metrics
    (folder / f"{rank}.json").write_text(json.dumps(results))
