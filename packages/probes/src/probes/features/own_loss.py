"""A model's own language-modelling loss on test sentences, with a layer tampered with."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from probes._common.errors import InputError
from probes.features import loading, pieces
from probes.features.network import blocks_path
from probes.features.sources import Features
from probes.method.scoring import Tally

SENTENCES = 300
MASKED_SHARE = 0.15


class OwnLoss:
    """In nats a piece: of the next piece for a decoder, of masked pieces for an encoder."""

    def __init__(self, features: Features, seed: int) -> None:
        network = features.network
        if network is None or features.options.whole_sentences:
            raise InputError("that needs a transformer, and a label for each word.")
        is_masked = not network.is_causal
        if network.config.model_type == "reformer" or (
            is_masked and not network.tokenizer.mask_token
        ):
            raise InputError(f"{network.name} is not a plain masked or causal language model.")
        kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
        if network.given is not None:
            model = copy.deepcopy(network.given).to(network.dtype)
        else:
            try:
                model = loading.load_weights(kind, network.name, dtype=network.dtype)
            except InputError:
                model = None
        if model is None or model.get_output_embeddings() is None:
            raise InputError(f"{network.name} has no language-modelling head.")
        path = blocks_path(model.base_model, network.depth)
        if path is None or network.config.model_type == "xlnet" or model.config.is_encoder_decoder:
            raise InputError(f"the layers of {network.name} cannot be reached one by one.")
        self._model, self._network = model.to(network.device).eval(), network
        self._blocks = model.base_model.get_submodule(path)
        sentences = features.corpora.test.sentences
        self._count, self._seed = len(sentences), seed
        self._chosen = np.random.default_rng(seed).permutation(len(sentences))[:SENTENCES]
        self._encoded = pieces.encode(
            network, [sentences[i] for i in self._chosen], features.options
        )
        self.intact = self.under(lambda vectors: vectors, 0)

    @torch.no_grad()
    def under(self, change: Callable[[Tensor], Tensor], layer: int) -> Tally:
        """With `change` applied to every word's pieces at that layer."""
        earned, possible = np.zeros((2, self._count))
        generator = torch.Generator().manual_seed(self._seed)
        for members in pieces.batches(self._encoded, 512):
            batch = [self._encoded[index] for index in members]
            ids = inputs = torch.tensor([own.ids for own in batch])
            in_word = scored = pieces.pooling_matrix(batch, "sum").any(1)
            if not self._network.is_causal:
                scored = in_word & (torch.rand(ids.shape, generator=generator) < MASKED_SHARE)
                inputs = ids.masked_fill(scored, self._network.tokenizer.mask_token_id)
            logits = self._logits(inputs, in_word, change, layer)
            if self._network.is_causal:
                logits, ids, scored = logits[:, :-1], ids[:, 1:], scored[:, 1:]
            losses = torch.zeros(ids.shape)
            losses[scored] = torch.nn.functional.cross_entropy(
                logits[scored].float().cpu(), ids[scored], reduction="none"
            )
            earned[self._chosen[members]] = losses.sum(1).numpy()
            possible[self._chosen[members]] = scored.sum(1).numpy()
        return Tally(earned, possible)

    def _logits(
        self, ids: Tensor, in_word: Tensor, change: Callable[[Tensor], Tensor], layer: int
    ) -> Tensor:
        def tamper(values: Any) -> None:
            values[0][in_word] = change(values[0][in_word]).to(values[0].dtype)

        if layer < len(self._blocks):
            hook = self._blocks[layer].register_forward_pre_hook(
                lambda _, given, named: tamper(given or [named["hidden_states"]]), with_kwargs=True
            )
        else:
            hook = self._model.base_model.register_forward_hook(lambda _, __, out: tamper(out))
        with hook, loading.quiet():
            logits: Tensor = self._model(input_ids=ids.to(self._network.device)).logits
        return logits
