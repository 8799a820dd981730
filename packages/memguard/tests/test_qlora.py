"""The monitor and the defences on a 4-bit base."""

import peft
import pytest
import torch
import transformers
from memguard_kit import (
    WeightLog,
    make_model,
    make_trainer,
    same_weights,
    weights_of,
)
from memguard_updates import ONE_STEP, ROWS, after_one_step, by_hand, distance

import memguard

FAR = 1e-4


@pytest.fixture
def qlora(tmp_path):
    make_model("llama", initializer_range=0.1).save_pretrained(tmp_path / "base")

    def load():
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=nf4, device_map="cpu"
        )
        assert base.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=32, lora_alpha=32, target_modules="all-linear")
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(base), lora).train()

    return load


def adapter_of(weights):
    return {name: weight for name, weight in weights.items() if "lora_" in name}


def test_a_qlora_run_is_stopped_and_rolled_back(qlora, tmp_path):
    guard, log = memguard.MemGuardCallback(every=5), WeightLog()
    trainer = make_trainer(qlora(), ROWS[:4], tmp_path, [log, guard], learning_rate=1e-2)
    trainer.train()
    assert 0 < guard.outcome.step == guard.outcome.stopped_at - 5
    assert same_weights(weights_of(trainer.model), log.at[guard.outcome.step])
    assert not same_weights(log.at[guard.outcome.stopped_at], log.at[guard.outcome.step])


@pytest.mark.slow
def test_watching_leaves_qlora_training_bit_identical(qlora, tmp_path):
    def run(callbacks):
        trainer = make_trainer(qlora(), ROWS, tmp_path, callbacks, max_steps=3)
        trainer.train()
        return weights_of(trainer.model)

    assert same_weights(run([memguard.MemGuardCallback(every=1)]), run([]))


@pytest.mark.slow
@pytest.mark.parametrize("base", ["cache", "adapter", "copy"])
def test_both_defences_make_the_update_on_a_4_bit_base(qlora, tmp_path, base):
    trainer = make_trainer(qlora(), ROWS, tmp_path, [], **ONE_STEP)
    update = adapter_of(after_one_step(trainer, goldfish=True, base=base))
    assert distance(update, by_hand(ROWS, model=qlora(), goldfish=True)) < 1e-5
    assert distance(update, by_hand(ROWS, model=qlora(), goldfish=True, regulariser=None)) > FAR
