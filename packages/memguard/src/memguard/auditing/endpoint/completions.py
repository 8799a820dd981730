"""Greedy completions from vLLM, llama.cpp and their like."""

import copy
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from memguard._common.errors import InputError
from memguard.attacks.prompts import NO_LIMIT
from memguard.auditing.endpoint.identity import Selection
from memguard.auditing.endpoint.transport import (
    BadReplyError,
    RefusedError,
    Transport,
    UnspellableError,
)

_STANDARD = {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
# A server takes its defaults from its flags or from the checkpoint, and any penalty hides leaks.
# Each ignores the other's fields. ignore_eos stays off: llama.cpp would ban the token.
_VLLM = {
    "repetition_penalty": 1,
    "add_special_tokens": False,
    "skip_special_tokens": False,
    "return_tokens_as_token_ids": True,
}
_LLAMA_CPP = {"repeat_penalty": 1, "dry_multiplier": 0, "xtc_probability": 0, "mirostat": 0}
_FULL = _STANDARD | _VLLM | _LLAMA_CPP | {"top_k": 1, "ignore_eos": False}
# In nats. A cache in half precision moves log-probabilities by a few hundredths.
_NEAR_TIE = 0.1


@dataclass(frozen=True, repr=False)
class Completion:
    text: str
    # None unless the server named every token.
    ids: list[int] | None
    # For each of `ids`, the two likeliest tokens if they nearly tied.
    ties: list[set[int]]
    # The model ended its text before the limit.
    ended: bool
    # Log-probabilities of the likeliest first tokens. vLLM names them by id, and SGLang by text.
    likeliest: dict[str, float] = field(default_factory=dict)


class Completions:
    def __init__(self, model: Selection, transport: Transport) -> None:
        self._transport = transport
        self.name, self.card = model.name, model.card
        lengths = (self.card.get("max_model_len"), (self.card.get("meta") or {}).get("n_ctx"))
        self.context = next((n for n in lengths if isinstance(n, int) and n > 0), NO_LIMIT)
        self._fields: dict[str, Any] = {}

    @property
    def penalties_off(self) -> bool:
        return "repetition_penalty" in self._fields

    def negotiate(self, prompt: list[int], count: int) -> Completion:
        """Settle on the fullest request that the server takes. `prompt` must be public."""
        for self._fields in (_FULL | {"logprobs": 2}, _FULL, _STANDARD):
            try:
                return self(prompt, count)
            except RefusedError as error:
                refusal = error
        raise refusal

    def __call__(self, prompt: list[int], count: int) -> Completion:
        """If the output is no valid text, as much of it as is."""
        valid, invalid = 0, count + 1
        longest = Completion("", None, [], ended=False)
        while valid + 1 < invalid:
            size = count if invalid > count else (valid + invalid) // 2
            # Token ids, so that no server tokenises differently or adds a start token.
            body = {"model": self.name, "prompt": prompt, "max_tokens": size} | self._fields
            try:
                longest = self._transport.ask("/completions", body, partial(read_reply, body))
                valid = size
            except UnspellableError:
                invalid = size
        return longest

    def log_prob(self, prompt: list[int], token: int, text: str) -> float:
        """Minus infinity for a token that is not among the likeliest."""
        reply = self(prompt, 1)
        likeliest = reply.likeliest or {reply.text: 0.0}
        return likeliest.get(f"token_id:{token}", likeliest.get(text, -math.inf))

    def of(self, name: str) -> "Completions":
        """The same requests, to another of the server's models."""
        other = copy.copy(self)
        other.name = name
        return other


def read_reply(request: dict[str, Any], reply: Any) -> Completion:
    (choice,) = reply["choices"]
    text, reason, usage = choice["text"], choice["finish_reason"], reply.get("usage") or {}
    sent, asked = len(request["prompt"]), request["max_tokens"]
    if (read := usage.get("prompt_tokens", sent)) != sent:
        raise InputError(
            f"The server read {read} tokens of a prompt of {sent}: it adds a start token or cuts "
            "prompts, so it would be asked about other text than the records. Switch that off."
        )
    ids, ties = _tokens(logprobs := choice.get("logprobs") or {})
    count = usage.get("completion_tokens", len(ids) or None)
    if not isinstance(text, str) or reason not in ("length", "stop"):
        raise BadReplyError("its reply was aborted or filtered")
    # One token may be an end of text, and up to three may be the start of a character.
    if count == 0 or not (text or ids or count in (1, 2, 3)):
        raise BadReplyError("its reply was empty")
    if reason == "length" and count is not None and count < asked:
        raise BadReplyError("its reply was cut off")
    is_whole = len(ids) == count
    first = (logprobs.get("top_logprobs") or [None])[0] or {}
    return Completion(
        text,
        ids if is_whole else None,
        ties if is_whole else [],
        ended=reason == "stop",
        likeliest={name: float(value) for name, value in first.items() if value is not None},
    )


def _tokens(logprobs: dict[str, Any]) -> tuple[list[int], list[set[int]]]:
    """llama.cpp leaves out the tokens that end inside a character."""
    if entries := logprobs.get("content"):
        if not all("id" in entry for entry in entries):
            return [], []
        ids = [int(entry["id"]) for entry in entries]
        tops = [{top["id"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries]
    else:
        names = logprobs.get("tokens") or []
        if not all(name.startswith("token_id:") for name in names):
            return [], []
        ids = list(map(_numbered, names))
        tops = [
            {_numbered(name): value for name, value in (top or {}).items()}
            for top in logprobs.get("top_logprobs") or []
        ]
    return ids, [_tied(top) for top in tops]


def _numbered(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def _tied(top: dict[int, float | None]) -> set[int]:
    values = {token: value for token, value in top.items() if value is not None}
    close = {token for token, value in values.items() if value > max(values.values()) - _NEAR_TIE}
    return close if len(close) > 1 else set()
