"""The studies behind docs/probes/results.md. Each is one call, and a finished one is skipped.

python benchmarks/probes/studies.py --data FOLDER --out DIR [NAME ...]
"""

import argparse
import json
import resource
import shutil
import time
from pathlib import Path

import probes

BERT = "google-bert/bert-base-cased"
GPT2 = "openai-community/gpt2"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
SPLITS = ("train", "dev", "test")


def catalogue(data, out):
    def files(pattern):
        return [data / "treebanks" / pattern.format(split) for split in SPLITS]

    sst, gum = files("sst/{}.txt"), files("gum_const/{}.ptb")
    ewt = files("ud_english_ewt/en_ewt-ud-{}.conllu")
    welsh = files("ud_welsh_ccg/cy_ccg-ud-{}.conllu")
    glove = data / "treebanks/vectors/glove.6B.50d.subset8453.txt"
    cache = {"cache": out / "cache"}
    thesis = {"protocol": "thesis", **cache}
    first = {"pooling": "first", **cache}  # the thesis protocol's features, so they are shared
    syntax = ["leaf", "parent1", "parent2", "parent3", "parent4"]
    three, even = [4, 8, 12], [0, 2, 4, 6, 8, 10, 12]
    return {
        "sst-bert-thesis": ("ancestors", [BERT, *sst], thesis),
        "sst-gpt2-thesis": ("ancestors", [GPT2, *sst], thesis),
        "sst-bert": ("ancestors", [BERT, *sst], {"vectors": glove, "layers": even, **first}),
        "sst-bert-binary": (
            "ancestors",
            [BERT, *sst],
            {"binary": True, "layers": three, "seeds": 1, **first},
        ),
        "sst-bert-mlp": (
            "ancestors",
            [BERT, *sst],
            {"probe": "mlp", "layers": three, "seeds": 1, **first},
        ),
        "tuned": ("finetune", [BERT, *sst], {"epochs": 1, "learning_rate": 1e-4, "freeze": 8}),
        "sst-tuned-thesis": (
            "ancestors",
            [out / "tuned", *sst],
            {"layers": [10, 11, 12], **thesis},
        ),
        "tuning-effect": ("compare", [[out / "sst-bert-thesis", out / "sst-tuned-thesis"]], {}),
        "gum-bert": (
            "ancestors",
            [BERT, *gum],
            {"levels": syntax, "layers": even, "seeds": 1, **cache},
        ),
        "ewt-structure": ("structure", [BERT, *ewt], {"layers": [0, 4, 6, 7, 8, 9, 12], **cache}),
        "ewt-heads": ("heads", [BERT, *ewt[1:]], {}),
        "welsh-structure": (
            "structure",
            [MULTILINGUAL, *welsh],
            {"layers": [0, 4, 6, 7, 8], **cache},
        ),
        "cifar10": (
            "vision",
            ["facebook/dinov2-small", out / "cifar10-images"],
            {"size": 98, **cache},
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    studies = catalogue(arguments.data, arguments.out)
    for name in arguments.names or studies:
        folder = arguments.out / name
        if not (folder / "result.json").exists():
            command, inputs, options = studies[name]
            if name == "cifar10":
                archive = arguments.data / "media/cifar10/cifar10_test_jpg.tar.gz"
                shutil.unpack_archive(archive, inputs[1], filter="data")
            if command != "compare":
                options = options | {"keep_overlap": True}  # as in the published figures
            started = time.process_time()
            getattr(probes, command)(*inputs, out=folder, **options)
            cost = {
                "core_minutes": (time.process_time() - started) / 60,
                "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
            }
            (folder / "cost.json").write_text(json.dumps(cost))
            print(name, cost)
        for score in probes.load_result(folder).rows(selected=True):
            print(name, score.key, f"{score.value:.4f}", flush=True)


if __name__ == "__main__":
    main()
