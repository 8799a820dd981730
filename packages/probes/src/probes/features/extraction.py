"""Running the model once over a corpus, into the cache."""

import hashlib
import itertools
import json
from collections.abc import Sequence

import torch
from torch import Tensor

from probes.corpus import Corpus
from probes.features.cache import Entry
from probes.features.loading import check_finite, dtype_name
from probes.features.network import Network
from probes.features.options import Extraction
from probes.features.pieces import Pieces, batches, pooling_matrix


def batch_pieces(device: torch.device) -> int:
    """On a CPU, larger batches only fall out of its cache."""
    return 1024 if device.type == "cpu" else 8192


def word_vectors(
    network: Network, batch: Sequence[Pieces], layers: Sequence[int], pooling: str
) -> list[Tensor]:
    """[words of all sentences, width] for each layer. The sentences have one length."""
    states = network.hidden_states(torch.tensor([pieces.ids for pieces in batch]), layers)
    weights = pooling_matrix(batch, pooling).to(network.device)
    is_word = weights.any(-1)
    if pooling == "mean":
        pooled = [(weights @ state.float())[is_word] for state in states]
    else:
        sentence, place = is_word.nonzero()[:, 0], weights.argmax(-1)[is_word]
        pooled = [state[sentence, place] for state in states]
    vectors = [layer.to(network.dtype).cpu() for layer in pooled]
    for layer, values in zip(layers, vectors, strict=True):
        check_finite(values, network.name, f"at layer {layer}")
    return vectors


def entry_for(
    network: Network, corpus: Corpus, encoded: Sequence[Pieces], options: Extraction
) -> Entry:
    """The ids and spans stand for the tokenizer, the data and the way it is fed, all at once."""
    pieces = json.dumps([(sentence.ids, sentence.spans) for sentence in encoded])
    shared = {
        "pooling": options.pooling,
        "dtype": dtype_name(network.dtype),
        "batch_pieces": batch_pieces(network.device),
    }
    content = {
        "model": network.digest,
        "pieces": hashlib.sha256(pieces.encode()).hexdigest()[:16],
        "rows": sum(len(sentence.spans) for sentence in encoded),
        "width": network.width,
    }
    manner = f"{options.feed} {options.start_token} {options.whole_sentences} {network.random_seed}"
    origin = {"model": network.name, "data": str(corpus.path.resolve()), "manner": manner}
    return Entry(options.cache_folder, content | shared, origin | shared)


def fill(
    entry: Entry, network: Network, encoded: Sequence[Pieces], layers: Sequence[int], label: str
) -> None:
    plan = batches(encoded, entry.content["batch_pieces"])
    starts = list(itertools.accumulate((len(pieces.spans) for pieces in encoded), initial=0))

    def extract(number: int, lacking: Sequence[int]) -> None:
        batch = [encoded[index] for index in plan[number]]
        vectors = word_vectors(network, batch, lacking, entry.content["pooling"])
        for layer, values in zip(lacking, vectors, strict=True):
            blocks = values.split([len(pieces.spans) for pieces in batch])
            entry.write(layer, [starts[index] for index in plan[number]], blocks)

    sizes = [len(members) * len(encoded[members[0]].ids) for members in plan]
    entry.fill(layers, sizes, extract, label)
