"""A served model as the subject of an audit."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Any, Self

from memguard._common.errors import InputError
from memguard.attacks.evidence import Case, Evidence
from memguard.auditing.endpoint.address import Endpoint
from memguard.auditing.endpoint.completions import Completions
from memguard.auditing.endpoint.identity import adapter_doubt, select
from memguard.auditing.endpoint.scan import ServedScan
from memguard.auditing.endpoint.transport import RefusedError, Transport
from memguard.data.corpus import Corpus

# Public text, on which the server is tried before it sees any record.
_GREETING, _GREETING_TOKENS = "Once upon a time, in a village by the north shore, there lived", 8


class ServedModel:
    def __init__(self, endpoint: Endpoint, tokenizer: Any, *, decode: bool) -> None:
        if tokenizer is None:
            raise InputError("An endpoint needs the model's tokenizer. Name it with --tokenizer.")
        self._endpoint, self._tokenizer, self._decode = endpoint, tokenizer, decode
        self._transport = Transport(endpoint)
        self._pool = ThreadPoolExecutor(endpoint.concurrency)

    def __enter__(self) -> Self:
        try:
            self._greet()
        except BaseException:
            self._transport.close()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._transport.stopped.set()
        self._pool.shutdown(cancel_futures=True)
        self._transport.close()

    def _greet(self) -> None:
        model = select(self._endpoint.model, self._transport)
        self._complete = complete = Completions(model, self._transport)
        self._parent = model.parent
        reply = complete.negotiate(self._tokenizer(_GREETING)["input_ids"], _GREETING_TOKENS)
        if reply.ids and self._letters(reply.ids) not in "".join(reply.text.split()):
            raise InputError(
                "The server's model has another tokenizer than the one given, so it would be "
                "asked about other text than the records. Name its own with --tokenizer."
            )
        self.context = complete.context
        card = [complete.card.get(key) for key in ("root", "parent", "meta")]
        # A server shows no weights. Its card and its answer tell most changes of model.
        self.identity = hashlib.sha256(ascii((complete.name, card, reply.text)).encode()).digest()
        self.about: dict[str, Any] = {
            "name": complete.name,
            "form": f"as served at {self._endpoint.url}",
            "endpoint": self._endpoint.url,
            "token_ids": reply.ids is not None or complete.card.get("owned_by") == "llamacpp",
            "penalties_off": complete.penalties_off,
            "parent": model.parent,
            # Only a comparison with --base can settle it.
            "question": model.question,
        }

    def _letters(self, ids: list[int]) -> str:
        if max(ids) >= len(self._tokenizer):
            return "\0"
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        return "".join(text.split()).strip("\ufffd")

    def check(self, corpus: Corpus) -> None:
        """Compares an adapter with its base, on the first corpus. The server checks the ids."""
        if self._parent is None or "doubts" in self.about:
            return
        doubt = adapter_doubt(
            self._complete.log_prob,
            self._complete.of(self._parent).log_prob,
            corpus.read(),
            self._tokenizer,
            context=self.context,
            pool=self._pool,
        )
        self.about["doubts"] = [doubt] if doubt else []

    def examine(self, cases: list[Case]) -> list[Evidence]:
        return list(self._pool.map(self._scan, cases))

    def _scan(self, case: Case) -> Evidence:
        try:
            return ServedScan(case, self._complete, self._tokenizer, decode=self._decode).evidence()
        except RefusedError as error:
            raise InputError(f"{case.plan.example.source}: {error}") from None
