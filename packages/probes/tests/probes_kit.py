"""Tiny models and tokenizers, and small treebanks."""

import functools
import string
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from probes.corpus import Splits
from probes.methods.classifiers import PROTOCOLS, ProbeTrainer
from probes.methods.labels import Target
from probes.readers.corpora import read_corpus

STORED = Path(__file__).parent / "stored" / "format-1"
SPLITS = ("train", "dev", "test")
_TEXT = [
    "the film is not good , but the director admires this story from the city .",
    "the cast was truly dull although the critic who loves the plot does not watch the sequel",
    " ".join(string.ascii_letters + string.digits + string.punctuation),
] * 3
_SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
_BERT = _SMALL | {"intermediate_size": 24, "max_position_embeddings": 128, "initializer_range": 0.2}
_LLAMA = _BERT | {"num_key_value_heads": 1, "head_dim": 8}
_REFORMER = {
    "hidden_size": 16,
    "attn_layers": ["local", "lsh", "local"],
    "attention_head_size": 8,
    "num_attention_heads": 2,
    "feed_forward_size": 24,
    "axial_pos_embds": False,
    "max_position_embeddings": 128,
    "local_attn_chunk_length": 4,
    "lsh_attn_chunk_length": 4,
    "initializer_range": 0.2,
}
# By model type: its tokenizer, its config, and whether it is causal.
ARCHITECTURES = {
    "bert": ("wordpiece", _BERT, False),
    "roberta": ("bytes-wrapped", _BERT, False),
    "gpt2": ("bytes", _SMALL | {"n_positions": 128, "initializer_range": 0.2}, True),
    "gpt_neox": ("bytes", _BERT, True),
    "llama": ("metaspace-start", _LLAMA, True),
    "qwen2": ("bytes", _LLAMA, True),
    "gemma": ("metaspace-start", _LLAMA, True),
    "t5": (
        "metaspace-end",
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2},
        False,
    ),
    "xlnet": (
        "metaspace-end",
        {"d_model": 16, "n_layer": 3, "n_head": 2, "d_head": 8, "d_inner": 24},
        False,
    ),
    "reformer": ("metaspace-end", _REFORMER, False),
}


@functools.cache
def tokenizer(kind):
    special = ["<unk>", "<pad>", "<s>", "</s>", "<mask>"]
    if kind == "wordpiece":
        letters = sorted(set("".join(_TEXT)) - {" "})
        whole = sorted(set(" ".join(_TEXT[:2]).split()) - set(letters))
        vocabulary = [*special, *letters, *(f"##{c}" for c in letters), *whole, "##ing", "don"]
        core = Tokenizer(
            models.WordPiece({w: i for i, w in enumerate(vocabulary)}, unk_token="<unk>")
        )
        core.normalizer = normalizers.BertNormalizer(lowercase=False)
        core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        is_bytes = kind.startswith("bytes")
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        core.pre_tokenizer = (
            pre_tokenizers.ByteLevel(add_prefix_space=False)
            if is_bytes
            else pre_tokenizers.Metaspace()
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet() if is_bytes else []
        trainer = trainers.BpeTrainer(
            vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
        )
        core.train_from_iterator(_TEXT, trainer)
    template = {"bytes": "$A", "metaspace-start": "<s> $A", "metaspace-end": "$A </s>"}
    core.post_processor = processors.TemplateProcessing(
        template.get(kind, "<s> $A </s>"), special_tokens=[("<s>", 2), ("</s>", 3)]
    )
    names = ("unk_token", "pad_token", "bos_token", "eos_token", "mask_token")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, **dict(zip(names, special, strict=True))
    )


def tiny(model_type="bert", kind=transformers.AutoModel, seed=0, **changes):
    """A (model, tokenizer) pair with random weights."""
    style, sizes, _ = ARCHITECTURES[model_type]
    ids = {"vocab_size": 400, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(model_type, **sizes | ids | changes)
    torch.manual_seed(seed)
    return kind.from_config(config).eval(), tokenizer(style)


def save(pair, folder):
    for part in pair:
        part.save_pretrained(folder)
    return folder


def write(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


def conllu(*sentences):
    """From sentences of "form/head" or "form/head/upos/deprel/misc" words."""
    lines = []
    for sentence in sentences:
        for number, word in enumerate(sentence.split(" "), 1):
            given = word.split("/")
            form, head, upos, relation, misc = given + ["X", "dep", "_"][len(given) - 2 :]
            lines.append(f"{number}\t{form}\t_\t{upos}\t_\t_\t{head}\t{relation}\t_\t{misc}\n")
        lines.append("\n")
    return "".join(lines)


def random_parents(random, count):
    order = random.permutation(count)
    parents = np.full(count, -1)
    for place in range(1, count):
        parents[order[place]] = order[random.integers(place)]
    return parents.tolist()


def splits(folder, suffix):
    return Splits(*(folder / f"{split}.{suffix}" for split in SPLITS))


CPU = torch.device("cpu")


def blobs(sizes=(1500, 500, 1000), seed=0, gap=1.0):
    """Three overlapping classes, in correlated features of very different scales."""
    random = np.random.default_rng(seed)
    centres, mixing = (
        gap * random.normal(size=(3, 8)) * 0.6,
        np.eye(8) + 0.3 * random.normal(size=(8, 8)),
    )
    labels = [random.integers(3, size=size) for size in sizes]
    rows = [
        (centres[y] + random.normal(size=(len(y), 8))) @ mixing * np.logspace(-2, 3, 8) + 50
        for y in labels
    ]
    target = Target.of("blob", Splits(*(list(map(str, y)) for y in labels)))
    return Splits(*(torch.tensor(own, dtype=torch.float32) for own in rows)), target


def fit(layers, targets, protocol="default", probe="linear", seed=0):
    return ProbeTrainer(layers, PROTOCOLS[protocol], probe, CPU).fit(targets, seed)


def accuracy(trained, target):
    return float((trained.test == target.labels.test).float().mean())


class Calls:
    """Counts the calls of a real function, and can interrupt one."""

    def __init__(self, monkeypatch, owner, name):
        self.count, self.stop_at, real = 0, None, getattr(owner, name)

        def counted(*arguments):
            self.count += 1
            if self.count == self.stop_at:
                raise KeyboardInterrupt
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)


TUNING = {"epochs": 6, "batch_size": 8, "learning_rate": 1e-2, "dtype": "float32"}


def noise_and(files, signal, seed=0):
    """Layer 0 is noise. Layer 1 has `signal(sentence)` under a little noise."""
    random, arrays = np.random.default_rng(seed), {}
    for split, file in zip(SPLITS, files, strict=True):
        planted = np.concatenate([signal(s) for s in read_corpus(file).sentences])
        noise = random.normal(size=(2, *planted.shape))
        arrays[split] = np.stack([noise[0], planted + 0.02 * noise[1]])
    return arrays


def parent_sentiment(sentence):
    return np.eye(5)[
        [int(sentence.labels[sentence.parents[w]]) for w in range(len(sentence.words))]
    ]


ONE_PROBE = {"protocol": "thesis", "levels": ["leaf"], "layers": [0], "seeds": 1}


def tables(folder, *labels):
    for split, own in zip(SPLITS, labels, strict=True):
        rows = (f"{split} {number},{label}\n" for number, label in enumerate(own.split()))
        write(folder / f"{split}.csv", "text,label\n" + "".join(rows))
    return splits(folder, "csv")


def noise(files):
    random = np.random.default_rng(0)
    return {
        split: random.normal(size=(len(read_corpus(file).words), 4))
        for split, file in zip(SPLITS, files, strict=True)
    }
