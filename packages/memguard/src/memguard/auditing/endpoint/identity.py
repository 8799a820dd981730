"""Which of a server's models to ask, and whether it is the fine-tune that answers.

A name proves little. SGLang answers an unknown one with the base model, and vLLM lists an adapter
whose keys match no layer, and then serves the base under its name.
"""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from memguard._common.errors import InputError
from memguard.auditing.endpoint.transport import RefusedError, Transport
from memguard.data.tokens import Example, Ids, text_of
from memguard.model_loading import is_fine_tuned

Card = dict[str, Any]
# Of a token, given by its id and its text, after a prompt.
LogProb = Callable[[list[int], int, str], float]

_RECORDS, _TOKENS, _AT_ONCE = 200, 5000, 50
# A sequential sign test: bet these shares on the adapter wherever the two differ.
# Against rounding the bets are fair, and their mean reaches the odds in at most 1 run of 200.
_STAKES, _ODDS = np.array([0.1, 0.2, 0.4, 0.8]), 200


@dataclass(frozen=True)
class Selection:
    # What a request calls the model.
    name: str | None
    card: Card = field(default_factory=dict)
    # Of an adapter: what a request calls its base.
    parent: str | None = None
    # Why the server's list leaves open whether this is the fine-tune.
    question: str | None = None


def select(wanted: str | None, transport: Transport) -> Selection:
    try:
        cards = transport.ask("/models", None, _cards)
    except RefusedError:
        return Selection(wanted, question="The server does not list its models.")
    head, _, tail = (wanted or "").partition(":")
    if wanted not in cards and tail and head in cards:
        return Selection(wanted, cards[head] | _filled(cards.get(tail, {})), parent=head)
    named = _named(wanted, cards)
    if named is None and len(cards) != 1:
        raise InputError(
            f"The server holds {', '.join(cards) or 'no model'}. Give the one to audit as "
            "MODEL, and its tokenizer with --tokenizer."
        )
    name = named or next(iter(cards))
    card, parent = cards[name], _parent(name, cards)
    if parent is None:
        return Selection(name, card, question=_question(wanted, name, named is not None, cards))
    if card.get("owned_by") == "sglang":
        name = f"{parent}:{name}"
    # An adapter's card leaves the context length to its parent's.
    return Selection(name, cards[parent] | _filled(card), parent)


def _cards(reply: Any) -> dict[str, Card]:
    return {str(card["id"]): dict(card) for card in reply["data"]}


def _filled(card: Card) -> Card:
    return {key: value for key, value in card.items() if value}


def _named(wanted: str | None, cards: dict[str, Card]) -> str | None:
    """By the server's name for it, or by the folder that the server loaded it from."""
    if wanted is None or wanted in cards:
        return wanted
    folder = Path(wanted).expanduser().absolute()
    loaded = (name for name, card in cards.items() if Path(card.get("root") or name) == folder)
    return next(loaded, None)


def _parent(name: str, cards: dict[str, Card]) -> str | None:
    parent = cards[name].get("parent")
    if not parent or parent in cards:
        return parent or None
    # vLLM repeats whatever base_model_name it was given.
    return next((other for other, card in cards.items() if not card.get("parent")), None)


def _question(wanted: str | None, name: str, is_named: bool, cards: dict[str, Card]) -> str | None:
    if adapters := [other for other in cards if _parent(other, cards) == name]:
        return f"{name} is the base of the server's adapters ({', '.join(adapters)})."
    folder = Path(wanted or "").expanduser()
    if cards[name].get("parent") or (wanted and (folder / "adapter_config.json").exists()):
        return f"{wanted or name} is an adapter, but the server does not list it beside a base."
    # A folder with no trace of training only supplies the tokenizer.
    if wanted and not is_named and (is_fine_tuned(wanted) or not folder.is_dir()):
        return f"The server holds {name}, which may not be {wanted}."
    return None


def adapter_doubt(
    adapter: LogProb,
    base: LogProb,
    examples: Iterable[Example],
    tokenizer: Any,
    *,
    context: int,
    pool: Executor,
) -> str | None:
    """None once the adapter has predicted the records clearly better than its base."""

    def lead(ids: Ids) -> int:
        *prompt, token = ids[-context:].tolist()
        ours, theirs = (ask(prompt, token, text_of(tokenizer, [token])) for ask in (adapter, base))
        return (ours > theirs) - (ours < theirs)

    beginnings, leads, odds = _beginnings(examples), [], np.ones_like(_STAKES)
    for first in range(0, len(beginnings), _AT_ONCE):
        for one in list(pool.map(lead, beginnings[first : first + _AT_ONCE])):
            leads.append(one)
            odds *= 1 + _STAKES * one
            if odds.mean() >= _ODDS:
                return None
    return (
        "The served adapter does not predict these records clearly better than its base "
        f"({leads.count(1):,} of {len(leads):,} tokens better, {leads.count(-1):,} worse), so the "
        "base may be what answers. Check the server's log, or audit the adapter's folder with "
        "no --endpoint."
    )


def _beginnings(examples: Iterable[Example]) -> list[Ids]:
    """Records up to a supervised token. No two are equal, or one rounding would count twice."""
    rng = random.Random(0)
    places = list(_places(heapq.nsmallest(_RECORDS, examples, key=lambda _: rng.random())))
    return [ids[:stop] for ids, stop in rng.sample(places, min(len(places), _TOKENS))]


def _places(examples: list[Example]) -> Iterator[tuple[Ids, int]]:
    seen = set()
    for example in examples:
        prefix = 0
        for at, token in enumerate(example.ids.tolist()):
            if example.supervised[at] and prefix not in seen:
                seen.add(prefix)
                yield example.ids, at + 1
            prefix = hash((prefix, token))
