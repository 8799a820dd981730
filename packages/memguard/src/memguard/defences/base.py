"""Token probabilities under the starting model."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from memguard._common.errors import InputError
from memguard._common.progress import progress_bar
from memguard.attacks.decoding import batched, padded
from memguard.attacks.language_model import Scaling, in_eval_mode
from memguard.defences.batches import Batch, Document
from memguard.defences.capture import token_losses
from memguard.defences.head import Head
from memguard.distributed import Ranks
from memguard.model_loading import has_switchable_adapter, without_adapter
from memguard.provenance import weights_digest

BaseSource = Literal["auto", "cache", "adapter", "copy"]
LogProbs = NDArray[np.float32]

_BATCH_TOKENS = 1024
_DOCUMENTS_AT_ONCE = 512


def score(model: Any, documents: list[Document]) -> list[LogProbs]:
    """For each document, the log-probability of every token after its first.

    Each is read alone, with no cache, so a packed row's neighbours cannot reach it.
    """
    return _score(model, Head.of(model), documents)


def _score(model: Any, head: Head | None, documents: list[Document]) -> list[LogProbs]:
    device = model.get_input_embeddings().weight.device
    found: dict[int, LogProbs] = {}
    order, scaling = list(range(len(documents))), Scaling(model.config)
    with in_eval_mode(model):
        for group in batched(
            order,
            lambda at: len(documents[at].ids),
            _BATCH_TOKENS,
            _BATCH_TOKENS,
            group_by=lambda at: scaling.reading_group(len(documents[at].ids)),
        ):
            ids, mask = (t.to(device) for t in padded([documents[at].ids for at in group]))
            if head is None:
                logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
                table = -token_losses(logits, ids)
            else:
                table = head.log_probs(head.read(ids, mask), ids, mask.bool())
            for at, row in zip(group, table.cpu().numpy(), strict=True):
                found[at] = row[: len(documents[at].ids) - 1].copy()
    if not all(np.isfinite(values).all() for values in found.values()):
        raise InputError("The starting model's probabilities are not finite. Load it in float32.")
    return [found[at] for at in order]


class Base:
    """Must be made while `model` still has its starting weights.

    The cache stays in memory and is filled again on a resume. On disk it would be as private as
    the text: anyone with the starting model could read the tokens back from their probabilities.
    """

    def __init__(
        self,
        model: Any,
        head: Head | None,
        source: BaseSource,
        batches: Iterable[Batch] | None,
        *,
        reused: bool,
    ) -> None:
        """`batches` is all training data, if it is fixed; `reused`, whether it is seen again."""
        if source not in ("auto", "cache", "adapter", "copy"):
            raise InputError('base must be "auto", "cache", "adapter" or "copy".')
        self._model, self._head = model, head
        self._cache: dict[bytes, LogProbs] = {}
        self._has_adapter = _is_start_without_adapter(model)
        if source == "auto":
            source = "adapter" if self._has_adapter else "copy"
            if batches is not None and (reused or not self._has_adapter):
                source = "cache"
        self.source = source
        # An adapter that starts as a no-op has random weights that make no difference.
        ignored = model.base_model.prefix if self._has_adapter else None
        self.digest = weights_digest(model, without=ignored).hex()
        if source == "adapter" and not self._has_adapter:
            raise InputError(
                "With its adapter off, this is not the starting model: it has none, or PiSSA or "
                'OLoRA changed the base, or the adapter is trained already. Use base="auto".'
            )
        if source == "cache":
            if batches is None:
                raise InputError(
                    'A cache needs data that is the same each time it is read. Use base="auto".'
                )
            self._fill(document for batch in batches for document in batch.documents())
        if source == "copy":
            self._model = _frozen_copy(model)
            self._head = Head.of(self._model)

    def log_probs(self, batch: Batch) -> Tensor:
        """(B, T), lined up with the ids; 0 outside documents."""
        documents = batch.documents()
        keys = [document.key() for document in documents]
        unknown = {
            key: doc for key, doc in zip(keys, documents, strict=True) if key not in self._cache
        }
        live = (
            dict(zip(unknown, self._live(list(unknown.values())), strict=True)) if unknown else {}
        )
        table = np.zeros(batch.ids.shape, np.float32)
        for key, (row, start, ids) in zip(keys, documents, strict=True):
            table[row, start + 1 : start + len(ids)] = (
                live[key] if key in live else self._cache[key]
            )
        return torch.from_numpy(table)

    def _live(self, documents: list[Document]) -> list[LogProbs]:
        context: AbstractContextManager[object] = nullcontext()
        if self.source != "copy":
            if not self._has_adapter:
                raise InputError(
                    "A batch holds tokens that the training set did not when the base "
                    'probabilities were cached. If the data varies, use base="copy".'
                )
            context = without_adapter(self._model)
        with context:
            return _score(self._model, self._head, documents)

    def _fill(self, documents: Iterator[Document]) -> None:
        ranks = Ranks.current()
        with progress_bar("Caching base probabilities", None, shown=ranks.is_main) as advance:
            while chunk := list(itertools.islice(documents, _DOCUMENTS_AT_ONCE)):
                new = {key: doc for doc in chunk if (key := doc.key()) not in self._cache}
                mine = list(new.values())[ranks.index :: ranks.count]
                by_rank = ranks.each(partial(_score, self._model, self._head, mine))
                for rank, values in enumerate(by_rank):
                    self._cache.update(zip(list(new)[rank :: ranks.count], values, strict=True))
                advance(len(chunk))


def _is_start_without_adapter(model: Any) -> bool:
    if not (hasattr(model, "disable_adapter") and has_switchable_adapter(model)):
        return False
    sample = [Document(0, 0, np.arange(1, 17))]
    with_adapter = _score(model, None, sample)[0]
    with without_adapter(model):
        return bool(np.allclose(with_adapter, _score(model, None, sample)[0], rtol=0, atol=1e-5))


def _frozen_copy(model: Any) -> Any:
    frozen = copy.deepcopy(model).requires_grad_(False)
    for module in frozen.modules():
        # trl and accelerate patch `forward` with a closure that would still run the live model.
        if module is frozen or isinstance(module, PreTrainedModel):
            vars(module).pop("forward", None)
    return frozen
