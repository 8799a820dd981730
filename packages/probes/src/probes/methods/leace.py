"""Concept erasure by LEACE (Belrose et al. 2023), and what it costs the language model.

LEACE makes the least change after which no linear probe can find the concept.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor

from probes._common.errors import InputError
from probes.features.activations import Features
from probes.features.alignment import batches, encode, pooling_matrix
from probes.features.layers import Layers, evaluating
from probes.features.loading import load_adapter, load_weights, quiet_transformers
from probes.methods.rows import Rows, blocks, moments, take
from probes.metrics import UNSCORED, Counts

SENTENCES = 300  # of test, for the language model's loss
MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Eraser:
    mean: Tensor  # [width]
    read: Tensor  # [width, rank]
    write: Tensor  # [rank, width]

    def __call__(self, vectors: Tensor) -> Tensor:
        mean, read, write = (part.to(vectors.device) for part in (self.mean, self.read, self.write))
        return vectors.float() - (vectors.float() - mean) @ read @ write


@dataclass(frozen=True)
class Erased:
    rows: Rows
    eraser: Eraser

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __getitem__(self, index: Tensor, /) -> Tensor:
        return self.eraser(take(self.rows, index))


def fit_erasers(rows: Rows, labels: Tensor, seed: int) -> tuple[Eraser, Eraser]:
    """The concept's eraser, and one that takes as many random directions of the whitened space."""
    width, classes = rows.shape[1], int(labels.max()) + 1
    centre, deviation = moments(rows)
    products = torch.zeros(width, width, dtype=torch.float64)
    sums = torch.zeros(classes, width, dtype=torch.float64)
    for index in blocks(len(labels)):
        index = index[labels[index] != UNSCORED]
        block = ((take(rows, index).float() - centre) / deviation).double()
        products += block.T @ block
        sums.index_add_(0, labels[index], block)
    sizes = labels[labels != UNSCORED].bincount().double()
    mean = sums.sum(0) / sizes.sum()
    variances, axes = torch.linalg.eigh(products / sizes.sum() - mean.outer(mean))
    is_real = variances > 1e-9 * variances.max()
    axes, roots = axes[:, is_real], variances[is_real].sqrt()
    concept = ((sums - sizes.outer(mean)) / sizes.sum() @ axes / roots).T
    directions, strengths, _ = torch.linalg.svd(concept, full_matrices=False)
    directions = directions[:, strengths > 1e-8]
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(directions.shape, generator=generator, dtype=torch.float64)

    def eraser(basis: Tensor) -> Eraser:
        read = axes / roots @ basis / deviation[:, None]
        write = (axes * roots @ basis).T * deviation
        return Eraser((centre + mean * deviation).float(), read.float(), write.float())

    return eraser(directions), eraser(torch.linalg.qr(noise).Q)


class LanguageModelLoss:
    """In nats a token: of the next token for a decoder, of masked tokens for an encoder."""

    def __init__(self, features: Features, seed: int) -> None:
        source = features.transformer
        if source is None:
            raise InputError("that needs a transformer.")
        is_masked = not source.is_causal
        lacks_mask = is_masked and not source.tokenizer.mask_token
        if source.config.model_type == "reformer" or lacks_mask:
            raise InputError(f"{source.name} is not a plain masked or causal language model.")
        kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
        model = source.given
        if model is None:
            with suppress(InputError):
                if source.base:
                    model = load_adapter(source.name, source.base, source.dtype).to(source.device)
                else:
                    model = load_weights(kind, source.name, dtype=source.dtype).to(source.device)
        if model is None or model.get_output_embeddings() is None:
            raise InputError(f"{source.name} has no language-modelling head.")
        self._model, self._source = model, source
        self._layers = Layers(model, source.depth, source.name)
        if not self._layers.are_reachable or source.config.is_encoder_decoder:
            raise InputError(f"the layers of {source.name} cannot be reached one by one.")
        sentences = features.corpora.test.sentences
        self._count, self._seed = len(sentences), seed
        self._chosen = np.random.default_rng(seed).permutation(len(sentences))[:SENTENCES]
        self._encoded = encode(source, [sentences[i] for i in self._chosen], features.options)
        self.intact = self.with_edit(lambda vectors: vectors, 0)

    @torch.no_grad()
    def with_edit(self, change: Callable[[Tensor], Tensor], layer: int) -> Counts:
        """With `change` applied to every word's tokens at that layer."""
        earned, possible = np.zeros((2, self._count))
        generator = torch.Generator().manual_seed(self._seed)
        for members in batches(self._encoded, 512):
            batch = [self._encoded[index] for index in members]
            ids = inputs = torch.tensor([own.ids for own in batch])
            in_word = scored = pooling_matrix(batch, "sum").any(1)
            if not self._source.is_causal:
                scored = in_word & (torch.rand(ids.shape, generator=generator) < MASKED_SHARE)
                inputs = ids.masked_fill(scored, self._source.tokenizer.mask_token_id)
            logits = self._logits(inputs, in_word, change, layer)
            if self._source.is_causal:
                logits, ids, scored = logits[:, :-1], ids[:, 1:], scored[:, 1:]
            losses = torch.zeros(ids.shape)
            losses[scored] = torch.nn.functional.cross_entropy(
                logits[scored].float().cpu(), ids[scored], reduction="none"
            )
            earned[self._chosen[members]] = losses.sum(1).numpy()
            possible[self._chosen[members]] = scored.sum(1).numpy()
        return Counts(earned, possible)

    def _logits(
        self, ids: Tensor, in_word: Tensor, change: Callable[[Tensor], Tensor], layer: int
    ) -> Tensor:
        def edit(state: Tensor) -> Tensor:
            chosen = in_word.to(state.device)
            return state.index_put((chosen,), change(state[chosen]).to(state.dtype))

        with self._layers.hook(layer, edit), evaluating(self._model), quiet_transformers():
            logits: Tensor = self._model(input_ids=ids.to(self._source.device)).logits
        return logits
