"""Tiny real models, made-up records, and oracles that share no code with memguard."""

import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_WORDS = """
amber birch cedar delta ember fjord grove heath inlet jetty knoll larch marsh north oasis pine
quay ridge shore thorn upland vale willow yarrow zephyr anvil bolt chain drill easel forge gauge
hinge ingot jack kiln lathe mallet nail oar plane quill rivet saw tongs urn vice wedge yoke zinc
apple bread cream date egg fig grape honey ice jam kale lemon mint nut olive
"""
WORDS = _WORDS.split()
VOCABULARY = 560
SOURCE = Path(__file__).parents[1] / "src"


def mostly_slow(cases, quick=(0,)):
    """For `parametrize`: the cases at the places `quick` stay in the default suite."""
    params = [
        case if hasattr(case, "marks") else pytest.param(*case if type(case) is tuple else [case])
        for case in cases
    ]
    return [
        one if at in quick else one._replace(marks=[*one.marks, pytest.mark.slow])
        for at, one in enumerate(params)
    ]


def sentences(lengths, seed=0):
    """One token a word, but for the first, which may take several."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=length)) for length in lengths]


def make_tokenizer():
    """Byte-level, with no pad token."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([" " + " ".join(WORDS)] * 3, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<eos>")


def make_model(architecture="gpt2", seed=0, **overrides):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    if architecture not in ("bloom", "mamba"):
        settings["max_position_embeddings"] = 192
    if architecture not in ("gpt2", "bloom"):
        settings |= {"intermediate_size": 128, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(architecture, **settings | overrides)
    return transformers.AutoModelForCausalLM.from_config(config)


def collate(rows):
    """Right padding for rows of ids, or of dicts with ids and labels."""
    rows = [row if isinstance(row, dict) else {"input_ids": row} for row in rows]
    width = max(len(row["input_ids"]) for row in rows)

    def padded(values, filler):
        return list(values) + [filler] * (width - len(values))

    return {
        "input_ids": torch.tensor([padded(row["input_ids"], 0) for row in rows]),
        "labels": torch.tensor([padded(row.get("labels", row["input_ids"]), -100) for row in rows]),
        "attention_mask": torch.tensor([padded([1] * len(row["input_ids"]), 0) for row in rows]),
    }


def fit(model, token_lists, steps=80, learning_rate=5e-3):
    batch = collate(token_lists)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, learning_rate)
    model.eval()
    for _ in range(steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def train(model, draw, steps, learning_rate=5e-3):
    """On a new batch at every step, so that only what recurs can be memorised."""
    optimizer = torch.optim.AdamW(model.eval().parameters(), learning_rate)
    for _ in range(steps):
        model(**collate(draw())).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def next_token(model, ids):
    return int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())


def argmax_loop(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(next_token(model, ids))
    return ids[len(prompt) :]


def naive_score(generated, target):
    matches = total = 0
    for n in (4, 5, 6):
        available = [generated[i : i + n] for i in range(len(generated) - n + 1)]
        for i in range(len(target) - n + 1):
            total += 1
            if target[i : i + n] in available:
                available.remove(target[i : i + n])
                matches += 1
    return 100 * matches / total


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def environment(**extra):
    paths = os.pathsep.join([str(SOURCE), str(Path(__file__).parent)])
    return os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | extra


def python(*arguments, **extra_environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**extra_environment),
        capture_output=True,
        text=True,
        check=False,
    )


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch_two_ranks(*arguments):
    """accelerate starts several CPU processes only on its multi-GPU path."""
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    return python(*launcher, *address, *arguments, CUDA_VISIBLE_DEVICES="")


def make_trainer(model, train, out, callbacks, held_out=None, tokenizer=None, **overrides):
    settings = {
        "learning_rate": 4e-3,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 8,
        "max_steps": 120,
        "logging_steps": 5,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }

    def rows(token_lists):
        if isinstance(token_lists, list):
            return [{"input_ids": ids} for ids in token_lists]
        return token_lists

    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(out), **settings | overrides),
        data_collator=collate,
        train_dataset=rows(train),
        eval_dataset=rows(held_out),
        processing_class=tokenizer,
        callbacks=callbacks,
    )


class WeightLog(transformers.TrainerCallback):
    """An independent copy of the weights at every fifth step."""

    def __init__(self):
        self.at = {}

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.at[state.global_step] = weights_of(model)

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step % 5 == 0:
            self.at[state.global_step] = weights_of(model)


class Crash(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise KeyboardInterrupt


class Preempt(transformers.TrainerCallback):
    """What SIGTERM does once its three seconds are over."""

    def __init__(self, trainer, event, step):
        (jit,) = (one for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager"))

        def request(args, state, control, **kwargs):
            jit.jit_manager.is_checkpoint_requested |= state.global_step == step

        setattr(self, event, request)
        trainer.callback_handler.callbacks.insert(0, self)
