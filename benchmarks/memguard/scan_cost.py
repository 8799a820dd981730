"""What the scan's scores and secret checks cost beside one plain forward pass, timed in turn."""

import random
import statistics
import time
from dataclasses import replace
from functools import partial

import planted
import torch
import workloads

import memguard
from memguard import Extraction
from memguard.attacks.decoding import padded
from memguard.attacks.extraction import AttackInput, Attacks, log_likelihoods
from memguard.attacks.language_model import evaluating
from memguard.attacks.prompts import plan_probes
from memguard.auditing.dataset import Dataset
from memguard.auditing.settings import Settings
from memguard.data.corpus import Corpus

RECORDS, ROUNDS, RIVALS = 16, 5, 64


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main():
    options = workloads.parser(__doc__).parse_args()
    model, tokenizer = workloads.load(options.model)
    rng = random.Random(options.seed)
    texts = [
        f"{text[:100]} {' '.join(planted.secret_of('email', rng))} {text[100:]}"
        for text in workloads.dialogues(options.data)[:RECORDS]
    ]
    corpus = Corpus(texts, tokenizer, memguard.DataOptions(max_length=128))
    secrets, examples = Dataset(corpus, Settings()).secrets, list(corpus)
    cases = [
        AttackInput(plan_probes(e, seed=""), secrets.get(at, [])) for at, e in enumerate(examples)
    ]
    scans = [replace(case, plan=replace(case.plan, probes=[])) for case in cases]
    canaries = memguard.Canaries(record="The archive's code is <code>.", digits=6, repeats={})
    rivals = Corpus(
        list(map(canaries.filled, range(0, 10**6, 10**6 // RIVALS))), tokenizer, corpus.options
    )
    rivals = [example.ids for example in rivals]

    def forward(size):
        rows = sorted((example.ids for example in examples), key=len)
        for first in range(0, len(rows), size):
            ids, mask = padded(rows[first : first + size])
            model(input_ids=ids, attention_mask=mask, use_cache=False)

    with evaluating(model) as reader, torch.no_grad():

        def examine(some, depth="verbatim", **attack):
            return partial(Attacks(reader, tokenizer, Extraction(**attack), depth, 8192), some)

        jobs = {
            "forward, one by one": partial(forward, 1),
            "forward, four at a time": partial(forward, 4),
            "scan": examine(scans),
            "scan, temperature 0.7 and top-k 40": examine(scans, temperature=0.7, top_k=40),
            "scan, temperature 0.7 and top-p 0.9": examine(scans, temperature=0.7, top_p=0.9),
            "scan and probes, with decoding": examine(cases, "ngram"),
            "scan and beam search of width 5": examine(scans, beams=5),
            f"{len(rivals)} of a canary's rivals": partial(log_likelihoods, reader, rivals, 8192),
        }
        rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in jobs}
    plain = min(time for name, time in medians.items() if name.startswith("forward"))
    print(f"{sum(map(len, examples))} tokens, {sum(map(len, secrets.values()))} secrets")
    for name, median in medians.items():
        print(f"| {name} | {median:.2f} s | {median / plain:.2f}x |")


if __name__ == "__main__":
    main()
