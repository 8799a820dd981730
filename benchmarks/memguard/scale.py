"""Time and peak memory of `memguard audit` with a tiny model, as the data grows. Linux only."""

import json
import os
import random
import subprocess
import sys
import time

import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

SIZES = (10_000, 50_000)


def save_tiny_model(options, texts):
    tokenizer = AutoTokenizer.from_pretrained(options.model).train_new_from_iterator(texts, 2000)
    config = GPT2Config(
        vocab_size=len(tokenizer), n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(options.out / "model")
    tokenizer.save_pretrained(options.out / "model")


def measure(options, words, size):
    rng, data = random.Random(options.seed), options.out / f"{size}.jsonl"
    with open(data, "w") as file:
        for _ in range(size):
            first = rng.randrange(len(words) - 80)
            print(
                json.dumps({"text": " ".join(words[first : first + rng.randint(30, 80)])}),
                file=file,
            )
    # A child starts with its parent's peak memory, so it reports the peak since its own start.
    program = (
        "import atexit; from memguard.cli import main;"
        "atexit.register(lambda: print(open('/proc/self/status').read())); main()"
    )
    command = [
        "audit",
        options.out / "model",
        data,
        "--out",
        options.out / str(size),
        "--overwrite",
        "--report-only",
    ]
    began = time.perf_counter()
    printed = subprocess.check_output(
        [sys.executable, "-c", program, *command],
        env=os.environ | {"PYTHONPATH": sys.path[0]},
        text=True,
    )
    peak_kb = int(printed.partition("VmHWM:")[2].split()[0])
    return time.perf_counter() - began, peak_kb / 1000


if __name__ == "__main__":
    options = workloads.parser(__doc__).parse_args()
    texts = workloads.dialogues(options.data)
    save_tiny_model(options, texts)
    print("| Records | Seconds | ms a record | Peak MB |\n|---|---|---|---|")
    for size in SIZES:
        seconds, megabytes = measure(options, " ".join(texts).split(), size)
        print(f"| {size:,} | {seconds:.0f} | {1000 * seconds / size:.1f} | {megabytes:.0f} |")
