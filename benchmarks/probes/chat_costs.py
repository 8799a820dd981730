"""Probes of chats beside plain code: their agreement, their CPU time, and their memory.

python benchmarks/probes/chat_costs.py --data FOLDER --out DIR [NAME ...]
`scoring` needs `sweep` to have run with the same --out.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from chat_data import MODEL, arguments, reviews, write
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probes
from probes._common.cli import keep_freed_memory
from probes.features.activations import load_features
from probes.features.encoding import TextEncoder
from probes.features.options import FeatureSettings
from probes.methods.labels import strata
from probes.readers.corpora import read_corpus
from probes.readers.splitting import split_corpus

ROWS, SCORED, MIDDLE, BATCH = 400, 160, 15, 16


def timed(job, *given):
    start = time.process_time()
    return job(*given), time.process_time() - start


def as_texts(rows):
    return [{"text": row["prompt"], "label": row["label"]} for row in rows]


def tokens(tokenizer, row):
    """A row's ids, and which of them are the text's own."""
    if "text" in row:
        ids = [tokenizer.bos_token_id, *tokenizer(row["text"]).input_ids]
        return ids, slice(1, None)
    chat = [{"role": "user", "content": row["prompt"]}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ending = tokenizer("<|im_end|>\n<|im_start|>assistant\n").input_ids
    stop = len(ids) - len(ending)
    return ids, slice(stop - len(tokenizer(row["prompt"]).input_ids), stop)


def splits_of(rows):
    corpus = read_corpus(rows)
    return split_corpus(corpus, strata(corpus, False), 0)[0]


def regression(c=1.0, **options):
    return make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000, **options))


@torch.no_grad()
def plain_sweep(rows, train, dev):
    """A row at a time under forward hooks, and then scikit-learn on each layer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    seen, means = [], []
    for part in (model.model.embed_tokens, *model.model.layers[:-1], model.model.norm):
        part.register_forward_hook(lambda _, __, out: seen.append(out[0]))
    for row in rows:
        ids, own = tokens(tokenizer, row)
        model(torch.tensor([ids]))
        means.append(torch.stack([state[own].mean(0) for state in seen]))
        seen.clear()
    layers, labels = torch.stack(means, 1).numpy(), np.array([row["label"] for row in rows])
    for layer in layers:
        regression().fit(layer[train], labels[train]).score(layer[dev], labels[dev])
    return layers


def sweep(data, out):
    chats = reviews(data)[:ROWS]
    for form, rows in (("chats", chats), ("texts", as_texts(chats))):
        cache, corpora = out / "costs-cache", splits_of(rows)
        train, dev, test = ([own.line - 1 for own in part.sentences] for part in corpora)
        options = {"pooling": "mean", "dtype": "float32", "device": "cpu", "cache": cache}

        def ours(rows=rows, options=options):
            shutil.rmtree(options["cache"], ignore_errors=True)
            return probes.classify(MODEL, rows, **options)

        _, before = timed(ours)
        layers, plain = timed(plain_sweep, rows, train, dev)
        _, after = timed(ours)
        ratio = 2 * plain / (before + after)
        print(f"sweep, {form}: {before:.1f} and {after:.1f} s, plain {plain:.1f} s, {ratio:.2f}x")
        result = probes.classify(MODEL, rows, layers=[MIDDLE], **options)
        result.probe.save(out / f"middle-{form}", overwrite=True)
        if form == "chats":
            features = load_features(MODEL, corpora, FeatureSettings(unit="text", **options))
            agreement(rows, features, layers, result, train, test)


def agreement(rows, features, layers, result, train, test):
    model = features.transformer
    _, encoded, _ = TextEncoder(model, features.options).corpus(read_corpus(rows))
    pairs = zip(encoded, rows, strict=True)
    same = sum(own.ids.tolist() == tokens(model.tokenizer, row)[0] for own, row in pairs)
    print(f"ids equal apply_chat_template's in {same} of {len(rows)} chats")
    gaps = [
        np.linalg.norm(features.layer(n).train.numpy() - own[train], axis=1)
        / np.linalg.norm(own[train], axis=1)
        for n, own in enumerate(layers)
    ]
    print(f"features differ from the hooks' by at most {np.max(gaps):.1e} of their length")
    best, labels = result.best("label", "AUROC"), np.array([row["label"] for row in rows])
    theirs = regression(float(best.variant[2:]), tol=1e-8).fit(layers[MIDDLE][train], labels[train])
    logits = np.diff(result.arrays[best.key][2:], axis=0)[0]
    match = abs(np.corrcoef(logits, theirs.decision_function(layers[MIDDLE][test]))[0, 1])
    print(
        f"at {best.variant}, test logits correlate with scikit-learn's at {match:.7f}", flush=True
    )


@torch.no_grad()
def full_passes(model, tokenizer, rows):
    """In batches of like length, and with no language-modelling head."""
    ids = sorted((tokens(tokenizer, row)[0] for row in rows), key=len)
    for start in range(0, len(ids), BATCH):
        batch = tokenizer.pad({"input_ids": ids[start : start + BATCH]}, return_tensors="pt")
        model(**batch, use_cache=False)


def scoring(data, out):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    chats = reviews(data)[-SCORED:]
    for form, rows in (("chats", chats), ("texts", as_texts(chats))):
        probe = probes.load_probe(out / f"middle-{form}", dtype="float32", device="cpu")
        probe.score(rows[:1])  # which loads the model
        ours = plain = 0
        for part in (rows[::2], rows[1::2]):
            ours += timed(probe.score, part)[1]
            plain += timed(full_passes, model, tokenizer, part)[1]
        print(f"scoring, {form}: {ours:.1f} s, full passes {plain:.1f} s, {plain / ours:.2f}x")


def peak(*words):
    """In MB, with mapped files."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen([sys.executable, "-m", "probes", *map(str, words)], **quiet)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, words
    return usage.ru_maxrss / 1024


def memory(data, out):
    """The model is as wide as the real one, with four thin blocks, so that the rows weigh more."""
    with tempfile.TemporaryDirectory(dir=out) as name:
        home = Path(name)
        thin = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
        config = transformers.AutoConfig.from_pretrained(
            MODEL, num_hidden_layers=4, intermediate_size=8, **thin
        )
        transformers.AutoModel.from_config(config).save_pretrained(home / "model")
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(home / "model")
        rows = reviews(data, ("train", "dev", "test"))
        for count in (900, 9000):
            file, run = write(home / f"{count}.jsonl", rows[:count]), home / f"run-{count}"
            flags = "--data", file, "--cache", home / "cache", "--out", run
            training = peak("classify", home / "model", *flags)
            more = "--probe", "attention", "--layers", 2, "--seeds", 1, "--overwrite"
            attention = peak("classify", home / "model", *flags[:-1], home / "attention", *more)
            applying = peak("apply", home / "run-900", file, "--out", home / f"scored-{count}")
            peaks = f"classify {training:.0f}, attention {attention:.0f}, apply {applying:.0f}"
            print(f"{count} rows, in MB: {peaks}", flush=True)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (sweep, scoring, memory)}
    given = arguments(__doc__, *jobs)
    given.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    for name in given.names:
        jobs[name](given.data, given.out)
