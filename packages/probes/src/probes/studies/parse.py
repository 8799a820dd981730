"""The tree that a saved structural probe finds in a typed sentence."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from probes._common.errors import InputError
from probes._common.files import PathLike
from probes._common.output import optional_folder
from probes.corpus import Corpus, is_punctuation, split_text
from probes.features import pieces
from probes.features.extraction import word_vectors
from probes.features.network import Network
from probes.features.options import Extraction, Model
from probes.features.sources import require_network
from probes.method.geometry import KINDS, squared_distances
from probes.method.tree_scores import spanning_tree
from probes.reports.publishing import PARSE_FILES, publish_parse
from probes.results import load_result
from probes.studies.example import MAX_WORDS


@dataclass(frozen=True)
class Parse:
    words: list[str]
    heads: list[int | None]  # as in CoNLL-U: from 1, and 0 for the root. None for punctuation
    depths: list[float]


def parse(
    run: PathLike,
    sentence: str,
    *,
    out: PathLike | None = None,
    model: Model | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Parse:
    """Parse with the probes that `structure` saved in `run`. Give `model` if it has moved."""
    with optional_folder(
        out, "parse", PARSE_FILES, inputs=(run, model), overwrite=overwrite
    ) as folder:
        saved = load_result(run)
        if saved.command != "structure" or "tokenizer" not in saved.settings:
            raise InputError(f"{run} is not the --out of `probes structure` on a transformer.")
        typed = split_text(" ".join(sentence.encode(errors="replace").decode().split()), 1)
        kept = np.array([not is_punctuation(word) for word in typed.words])
        if not kept.any() or len(kept) > MAX_WORDS:
            raise InputError(
                f"Give a sentence of 1 to {MAX_WORDS} words. This has {int(kept.sum())}."
            )
        settings = saved.settings
        if (
            model is None
            and Path(settings["source"]).is_absolute()
            and not Path(settings["source"]).exists()
        ):
            raise InputError(
                f"{settings['source']} is gone. Say where the model is now with --model."
            )
        network = Network(
            require_network(model or settings["source"], "parse"), settings["dtype"], device
        )
        options = Extraction(pooling=settings["pooling"], feed=settings["feed"])
        if network.tokenizer_digest != settings["tokenizer"]:
            raise InputError(
                f"{network.name} has another tokenizer than the probe in {run} was fitted to."
            )
        admitted = pieces.admit(network, Corpus(Path("The sentence"), "table", (typed,)), options)
        if network.weights_digest() != settings["weights"]:
            raise InputError(
                f"{network.name} has other weights than the probe in {run} was fitted to."
            )
        layers = [saved.details["layers"][kind] for kind in KINDS]
        vectors = word_vectors(network, admitted.encoded, layers, options.pooling)
        for_distance, for_depth = (
            own.float() @ torch.tensor(saved.arrays[f"{kind} probe"])
            for own, kind in zip(vectors, KINDS, strict=True)
        )
        depths = for_depth.square().sum(1).numpy()
        edges = spanning_tree(squared_distances(for_distance).numpy(), kept)
        root = int(np.where(kept, depths, np.inf).argmin())
        found = Parse(list(typed.words), _hang(edges, root, len(kept)), depths.tolist())
        if folder:
            folder.start()
            publish_parse(dataclasses.asdict(found), saved, folder.path)
        return found


def _hang(edges: list[tuple[int, int]], root: int, count: int) -> list[int | None]:
    heads: list[int | None] = [None] * count
    heads[root], waiting = 0, [root]
    while waiting:
        head = waiting.pop()
        for word in (sum(edge) - head for edge in edges if head in edge):
            if heads[word] is None:
                heads[word] = head + 1
                waiting.append(word)
    return heads
