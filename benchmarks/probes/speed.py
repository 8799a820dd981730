"""Extraction and probe training beside the plain ways of doing them, on a sample of SST.

python benchmarks/probes/speed.py --data FOLDER
"""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import torch

from probes.corpus import Splits
from probes.features import activations, alignment
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.features.shelf import Shelf, batch_tokens
from probes.methods.classifiers import PROTOCOLS, ProbeTrainer
from probes.methods.labels import Target, ancestor_labels
from probes.readers.corpora import read_corpus
from probes.treebanks import LEVELS

MODEL = "google-bert/bert-base-cased"
CPU = torch.device("cpu")
LAYERS, EPOCHS = list(range(13)), PROTOCOLS["thesis"].epochs


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


@torch.no_grad()
def loop(network, sentences):
    """A sentence at a time, keeping each word's first piece at every layer, in memory."""
    kept = []
    for sentence in sentences:
        encoded = network.tokenizer(
            list(sentence.words), is_split_into_words=True, return_tensors="pt"
        )
        states = network.module(**encoded, output_hidden_states=True).hidden_states
        first = [encoded.word_to_tokens(word).start for word in range(len(sentence.words))]
        kept.append(torch.cat(states)[:, first])
    return torch.cat(kept, 1)


def time_extraction(corpus, dtype, batches, cache):
    """On whole batches spread evenly over the real run's, so that their sizes are the real ones."""
    network, options = TextModel(MODEL, dtype, "cpu"), FeatureSettings(pooling="first", cache=cache)
    plan = alignment.batches(
        alignment.encode(network, corpus.sentences, options), batch_tokens(CPU)
    )
    chosen = [plan[(2 * n + 1) * len(plan) // (2 * batches)] for n in range(batches)]
    sentences = [corpus.sentences[index] for batch in chosen for index in batch]
    assert network.digest  # loads the weights, which neither side is charged for
    loop(network, sentences[:3])
    made = {}

    def cached():
        encoded = alignment.encode(network, sentences, options)
        made["entry"] = activations.cache_entry(Shelf(network, options), corpus, encoded)
        activations.extract_into(made["entry"], network, encoded, LAYERS, "Extracting")

    ours, plain = seconds(cached), seconds(lambda: made.update(plain=loop(network, sentences)))
    figures = {"sentences": len(sentences), "ours": ours, "loop": plain, "ratio": plain / ours}
    return figures, sentences, [made["entry"].layer(layer) for layer in LAYERS]


def one_probe(rows, target):
    probe = torch.nn.Linear(rows.shape[1], target.known)
    optimiser = torch.optim.Adam(probe.parameters(), 1e-4, fused=True)
    for _ in range(EPOCHS):
        for index in torch.randperm(len(rows)).split(64):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(
                probe(rows[index]), target.labels.train[index]
            ).backward()
            optimiser.step()


def time_grid(sentences, layers, extracting):
    """13 layers by 5 levels, one seed, under the thesis protocol."""
    labels = {
        lv: [one for s in sentences for one in ancestor_labels(s, s.labels, lv)] for lv in LEVELS
    }
    targets = [Target.of(level, Splits(own, own[:8], own[:8])) for level, own in labels.items()]
    rows = {n: Splits(own, own[:8], own[:8]) for n, own in enumerate(layers)}

    def grid(protocol):
        for group in (LAYERS[:7], LAYERS[7:]):  # as the full SST is grouped
            ProbeTrainer({n: rows[n] for n in group}, protocol, "linear", CPU).fit(targets, 0)

    grid(dataclasses.replace(PROTOCOLS["thesis"], epochs=1))
    joint, wide = seconds(lambda: grid(PROTOCOLS["thesis"])), [own.float() for own in layers]
    separate = seconds(lambda: [one_probe(own, target) for own in wide for target in targets])
    # Extrapolated, and generous: our batched pass, stopped at the probe's layer (half way).
    rerun = len(LAYERS) * len(targets) * EPOCHS * extracting / 2 + separate
    return {
        "words": len(layers[0]),
        "joint": joint,
        "separate on cached features": separate,
        "model run again each epoch": rerun,
        "ratio to separate": separate / joint,
        "ratio to rerun, extraction included": rerun / (joint + extracting),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--batches", type=int, default=6)
    arguments = parser.parse_args()
    corpus = read_corpus(arguments.data / "treebanks/sst/train.txt")
    with tempfile.TemporaryDirectory() as cache:
        narrow, sentences, layers = time_extraction(corpus, "bfloat16", arguments.batches, cache)
        wide, _, exact = time_extraction(corpus, "float32", arguments.batches, cache)
        cosines = torch.cosine_similarity(layers[-1].float(), exact[-1])
        figures = {
            "bfloat16": narrow,
            "float32": wide,
            "cosine of the two at layer 12": {
                "mean": cosines.mean().item(),
                "least": cosines.min().item(),
            },
            "grid": time_grid(sentences, layers, narrow["ours"]),
        }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
