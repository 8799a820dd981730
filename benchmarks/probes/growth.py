"""How CPU time grows when one input grows tenfold. It needs no data and no download.

python benchmarks/probes/growth.py [WORD ...], for the rows that hold one of the words
"""

import gc
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import probes
from probes.readers.vectors import read_vectors

SPLITS = ("train", "dev", "test")
VOCABULARY = [f"w{n}" for n in range(1000)]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16}
LINES = {
    "mrg": lambda words: f"(S {' '.join(f'(T{len(w)} {w})' for w in words)})\n",
    "deep.mrg": lambda words: "".join(f"(S (T {w}) " for w in words) + ")" * len(words) + "\n",
    "psd": lambda words: f"( (IP {''.join(f'(C 0) (N {w}-l)' for w in words)}) (ID 1))\n",
    # A chain is the deepest tree.
    "conllu": lambda words: (
        "".join(f"{n + 1}\t{w}\t_\tT{len(w)}\t_\t_\t{n}\tdep\t_\t_\n" for n, w in enumerate(words))
        + "\n"
    ),
    "csv": lambda words: f"{' '.join(words)},{ord(words[0][-1]) % 2}\n",
    "jsonl": lambda words: json.dumps({"text": " ".join(words), "label": 1}) + "\n",
}


def write(folder, suffix, sentences, words, split="train"):
    """A tenth of the sentences are in every split."""
    shared, own = random.Random(0), random.Random(split)
    drawn = ((own if n % 10 else shared).choices(VOCABULARY, k=words) for n in range(sentences))
    path = folder / f"{split}.{suffix}"
    path.write_text("text,label\n" * (suffix == "csv") + "".join(map(LINES[suffix], drawn)))
    return path


def inspect(suffix, folder, sentences=20, words=10):
    return partial(probes.inspect, write(folder, suffix, sentences, words))


def vectors(folder, words=1000, width=50):
    path = folder / "vectors.txt"
    path.write_text("".join(f"w{n}{' 0.5' * width}\n" for n in range(words)))
    return partial(read_vectors, path, set(VOCABULARY))


def study(name, suffix, folder, sentences=20, words=10, **options):
    files = [write(folder, suffix, sentences, words, split) for split in SPLITS]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *VOCABULARY]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(vocabulary)})
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), **SIZES, max_position_embeddings=4096
    )
    for part in (tokenizer, transformers.BertModel(config)):
        part.save_pretrained(folder / "model")
    options |= {"out": folder / "out", "dtype": "float32"}
    if name not in ("heads", "finetune"):
        options |= {"cache": folder / "cache", "layers": [2]}
    return partial(getattr(probes, name), folder / "model", *files[name == "heads" :], **options)


def compare(folder, sentences):
    result = study("classify", "csv", folder, sentences, seeds=1)()
    return partial(probes.compare, [result, result])


def vision(folder, images=20, pixels=256):
    side, generator = round(pixels**0.5), np.random.default_rng(0)
    for number in range(images):
        (place := folder / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        noise = generator.integers(256, size=(side, side, 3), dtype=np.uint8)
        Image.fromarray(noise).save(place / f"{number}.bmp")
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=4)
    transformers.ViTModel(config).save_pretrained(folder / "model")
    return partial(probes.vision, folder / "model", place.parent, shots=[1], cache=folder / "cache")


ancestors = partial(study, "ancestors", "conllu", levels=["parent1", "root"], seeds=1)
classify = partial(study, "classify", "csv", seeds=1)
structure = partial(study, "structure", "conllu", ranks=[4])
heads = partial(study, "heads", "conllu")
finetune = partial(study, "finetune", "csv", epochs=1)
# By job: what makes its input, and the smaller size of each thing that grows.
JOBS = {
    "inspect, brackets": (partial(inspect, "mrg"), {"sentences": 3000, "words": 1500}),
    "inspect, nested brackets": (partial(inspect, "deep.mrg", sentences=500), {"words": 39}),
    "inspect, historical": (partial(inspect, "psd"), {"sentences": 2000, "words": 1000}),
    "inspect, CoNLL-U": (partial(inspect, "conllu"), {"sentences": 2000, "words": 1500}),
    "inspect, CSV": (partial(inspect, "csv"), {"sentences": 3000, "words": 1500}),
    "inspect, JSON Lines": (partial(inspect, "jsonl"), {"sentences": 3000, "words": 1500}),
    "word vectors": (vectors, {"words": 30_000, "width": 500}),
    "ancestors": (ancestors, {"sentences": 1000, "words": 200}),
    "classify": (classify, {"sentences": 1000, "words": 200}),
    "structure": (structure, {"sentences": 300, "words": 20}),
    "heads": (heads, {"sentences": 1000, "words": 50}),
    "finetune": (finetune, {"sentences": 500, "words": 50}),
    "compare": (compare, {"sentences": 1000}),
    "vision": (vision, {"images": 300, "pixels": 200_000}),
}


def seconds(make, **size):
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        job = make(Path(folder), **size)
        gc.collect()
        started = time.process_time()
        job()
        return time.process_time() - started


def main(words):
    transformers.logging.disable_progress_bar()
    print("| Job | Grows | From | Seconds | At ten times that | Ratio |\n" + "|---" * 6 + "|")
    for name, (make, sizes) in JOBS.items():
        for what, size in sizes.items() if not words or any(w in name for w in words) else ():
            # The first run also pays for imports.
            small = min(seconds(make, **{what: size}) for _ in range(2))
            large = seconds(make, **{what: 10 * size})
            cells = name, what, f"{size:,}", f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
