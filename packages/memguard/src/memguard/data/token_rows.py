"""Records that are token ids already, as a trainer holds them."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.data.layouts import Fields
from memguard.example import Ids, Mask, Turn, runs

IGNORED_LABEL = -100


@dataclass(frozen=True, repr=False)
class TokenRow:
    ids: Ids
    supervised: Mask
    turns: tuple[Turn, ...] = ()


def split_row(record: Fields, name: str = "input_ids") -> list[TokenRow]:
    """The row without its padding; several rows where documents were packed into one."""
    record[name]  # raises if the field is missing
    ids = _integers(record, name)
    if ids is None or not len(ids):
        return [TokenRow(np.zeros(0, np.int64), np.zeros(0, bool))]
    if ids.min() < 0:
        raise record.error(f"the field {name!r} holds a negative token id")

    def aligned(other: str) -> Ids | None:
        values = _integers(record, other)
        if values is not None and len(values) != len(ids):
            raise record.error(f"{other!r} has {len(values)} entries and {name!r} has {len(ids)}")
        return values

    supervised = np.ones(len(ids), bool)
    if (labels := aligned("labels")) is not None:
        supervised = labels != IGNORED_LABEL
    else:
        for mask_name in ("completion_mask", "assistant_masks"):
            if (mask := aligned(mask_name)) is not None:
                supervised &= mask != 0
    attention = aligned("attention_mask")
    present = np.ones(len(ids), bool) if attention is None else attention != 0
    if labels is not None:
        differing = (labels != ids) & supervised & present
        # Some of LLaMA-Factory's templates label the token after an answer as an end of text.
        closing = np.roll(supervised, 1) & ~np.roll(supervised, -1)
        if (differing & ~closing).any():
            raise record.error(
                f"'labels' differ from {name!r} where they are not {IGNORED_LABEL}",
                "Give labels unshifted, as a causal language model takes them",
            )
        supervised &= ~differing

    starts = [0]
    if (lengths := _integers(record, "seq_lengths")) is not None:
        if lengths.sum() != len(ids) or (lengths <= 0).any():
            raise record.error(f"'seq_lengths' do not add up to the length of {name!r}")
        starts += np.cumsum(lengths)[:-1].tolist()
    elif (positions := aligned("position_ids")) is not None:
        starts += (np.flatnonzero(np.diff(positions) <= 0) + 1).tolist()
    parts = [slice(*bounds) for bounds in itertools.pairwise([*starts, len(ids)])]
    parts = [part for part in parts if present[part].any()] or parts[:1]
    # Packers fill a row up with one unsupervised id, under positions that restart.
    while len(parts) > 1 and not supervised[parts[-1]].any() and not np.ptp(ids[parts[-1]]):
        parts.pop()
    return [TokenRow(ids[part][present[part]], supervised[part][present[part]]) for part in parts]


def without_filler(row: TokenRow, tokenizer: Any) -> TokenRow:
    """Padding that was left supervised would pass for a memorised run, so it is no target."""
    filler = [getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id")]
    supervised = row.supervised.copy()
    for run in runs(np.isin(row.ids, [token for token in filler if token is not None])):
        supervised[run.start + 1 : run.stop] = False
    return TokenRow(row.ids, supervised)


def _integers(record: Fields, name: str) -> Ids | None:
    value = record.get(name)
    if value is None:
        return None
    try:
        array = np.asarray(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        array = np.asarray(None)
    if array.ndim == 2 and len(array) == 1:  # a tokenizer's batch of one
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise record.error(f"the field {name!r} should be a list of whole numbers")
    return array.astype(np.int64)
