"""Putting edits of a text into its token ids, and into every tensor of their batch.

Shapes: B rows, T tokens before, W tokens after.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard.data.tokens import IGNORED_LABEL, Ids, Mask, PieceDecoder, Span, runs
from memguard.pii.lookalikes import Edit

# How many tokens of the same word, on each side of an edit, are tokenised again with it.
_WORD_TOKENS = 8
# Kernels and sharded attention want widths that divide by up to this.
_WIDTH_MULTIPLE = 8
_POSITIONAL = ("input_ids", "labels", "position_ids", "token_type_ids", "mm_token_type_ids")


class Splice(NamedTuple):
    """The tokens from `start` to `stop` give way to `ids`."""

    start: int
    stop: int
    ids: list[int]


class Decoded(NamedTuple):
    text: str
    # For each token: its characters, whether it is a target, and whether it must stay.
    starts: Ids
    stops: Ids
    is_target: Mask
    is_special: Mask

    def characters(self, tokens: Iterable[Span]) -> list[Span]:
        return [Span(self.starts[start], self.stops[stop - 1]) for start, stop in tokens]


class Splicer:
    """Tokenises only the edited words again, so that all other ids stay the trainer's own."""

    def __init__(self, tokenizer: Any, special_ids: set[int]) -> None:
        self._tokenizer, self._decoder = tokenizer, PieceDecoder(tokenizer)
        self._special = list(special_ids)

    def decode(self, ids: Ids, is_target: Mask) -> Decoded:
        text, starts, stops = self._decoder.decode(ids)
        return Decoded(text, starts, stops, is_target, np.isin(ids, self._special))

    def splices(self, decoded: Decoded, edits: Sequence[Edit]) -> list[Splice]:
        """`edits` are in order, and do not overlap."""
        groups: list[tuple[int, int, list[Edit]]] = []
        for first, stop, edit in (part for one in edits for part in _parts(decoded, one)):
            first, stop = _whole_words(decoded, first, stop)
            if groups and first < groups[-1][1]:
                first, _, together = groups.pop()
            else:
                together = []
            together.append(edit)
            groups.append((first, stop, together))
        splices = []
        for first, stop, together in groups:
            pieces, done = [], decoded.starts[first]
            for edit in together:
                pieces += [decoded.text[done : edit.start], edit.text]
                done = edit.stop
            text = "".join(pieces) + decoded.text[done : decoded.stops[stop - 1]]
            splices.append(Splice(first, stop, self._encoded(text)))
        return splices

    def _encoded(self, text: str) -> list[int]:
        """As in the middle of a text: SentencePiece puts a space before whatever comes first."""
        for lead in ("", "\n", "("):
            ids = self._ids_of(lead + text)[len(self._ids_of(lead)) if lead else 0 :]
            if self._decoder.decode(np.array(ids, np.int64))[0] == text:
                return ids
        return self._ids_of(text)

    def _ids_of(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _parts(decoded: Decoded, edit: Edit) -> Iterator[tuple[int, int, Edit]]:
    """The edit's tokens. A user's pattern may run over the mark that ends a turn, which stays."""
    first = int(np.searchsorted(decoded.stops, edit.start, "right"))
    stop = int(np.searchsorted(decoded.starts, edit.stop))
    for span in runs(~decoded.is_special[first:stop]):
        start = max(edit.start, int(decoded.starts[first + span.start]))
        end = min(edit.stop, int(decoded.stops[first + span.stop - 1]))
        text = edit.text[start - edit.start : end - edit.start]
        if end == edit.stop:
            text = edit.text if start == edit.start else edit.text[start - end :]
        yield first + span.start, first + span.stop, edit._replace(start=start, stop=end, text=text)


def _whole_words(decoded: Decoded, first: int, stop: int) -> tuple[int, int]:
    """A tokenizer divides a whole word, so its neighbours may join the new text otherwise."""

    def joins(outer: int, inner: int) -> bool:
        if not 0 <= outer < len(decoded.starts) or decoded.is_special[outer]:
            return False
        piece = decoded.text[decoded.starts[outer] : decoded.stops[outer]]
        between = decoded.starts[max(outer, inner)]
        is_one_word = not decoded.text[between : between + 1].isspace()
        is_alike = decoded.is_target[outer] == decoded.is_target[inner]
        return bool(is_one_word and is_alike and re.fullmatch(" ?[!-~]*", piece) and piece)

    lowest, highest = first - _WORD_TOKENS, stop + _WORD_TOKENS
    while first > lowest and joins(first - 1, first):
        first -= 1
    while stop < highest and joins(stop, stop - 1):
        stop += 1
    return first, stop


def spliced(
    inputs: Mapping[str, Any],
    depth: Tensor,
    splices: Sequence[Sequence[Splice]],
    *,
    context: int,
    padding: int,
) -> dict[str, Any]:
    """The batch with each row's splices. `depth` is from `document_positions`.

    A new token takes its label's presence, its mask and so on from an old one that it replaces.
    """
    old_ids, old_depth = inputs["input_ids"].cpu().numpy(), depth.cpu().numpy()
    rows = [
        _spliced_row(*row, context, is_packed="position_ids" in inputs)
        for row in zip(old_ids, old_depth, splices, strict=True)
    ]
    height, before = old_ids.shape
    multiple, longest = math.gcd(before, _WIDTH_MULTIPLE), max(len(row[0]) for row in rows)
    width = max(min(-(-longest // multiple) * multiple, max(before, context)), longest)
    # (B, W) each. Padding stands for the row's last token, but has no label.
    ids, source, shift = (
        torch.from_numpy(np.stack([np.pad(one, (0, width - len(one)), "edge") for one in column]))
        for column in zip(*rows, strict=True)
    )
    is_padding = torch.arange(width) >= torch.tensor([[len(row[0])] for row in rows])

    result = dict(inputs)
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            continue
        at = source.to(value.device)
        if name == "attention_mask" and value.ndim == 4:
            result[name] = _square_mask(value, at)
        elif name.startswith("cu_seq"):
            ends = torch.searchsorted(at[0], value.to(at.dtype))
            result[name] = ends.to(value.dtype)
        elif value.shape[:2] == (height, before):
            if value.ndim > 2 or (re.search("ids|label", name) and name not in _POSITIONAL):
                raise InputError(
                    f"Surrogates cannot be put into this batch's {name}, which may hold the "
                    "secrets too. Run `memguard scrub` on the data, and pass surrogates=False."
                )
            result[name] = value.gather(1, at)

    ids, shift, is_padding = (one.to(depth.device) for one in (ids, shift, is_padding))
    labels, kept = result["labels"], result["labels"] != IGNORED_LABEL
    if (kept & (labels != result["input_ids"])).any():
        raise InputError("Surrogates need labels that equal input_ids. Give unshifted labels.")
    result["input_ids"] = ids.masked_fill(is_padding, padding).to(inputs["input_ids"].dtype)
    result["labels"] = torch.where(kept & ~is_padding, ids, IGNORED_LABEL).to(labels.dtype)
    if (positions := result.get("position_ids")) is not None:
        moved = positions + shift + is_padding.cumsum(1)
        result["position_ids"] = moved.clamp(max=max(context - 1, int(positions.max()))).to(
            positions.dtype
        )
    mask = inputs.get("attention_mask")
    # A packed batch with no padding must stay so, or attention would no longer divide its rows.
    if mask is not None and mask.ndim == 2 and (positions is None or not mask.all()):
        result["attention_mask"] = result["attention_mask"].masked_fill(is_padding, 0)
    for side in "qk":
        if f"max_length_{side}" in result:
            result[f"max_length_{side}"] = int(result[f"cu_seq_lens_{side}"].diff().max())
    return result


def _spliced_row(
    old: Ids, depth: Ids, splices: Sequence[Splice], context: int, *, is_packed: bool
) -> tuple[Ids, Ids, Ids]:
    """Its new ids; the old token that each stands for; and how far each moved in its document."""
    end = len(old) - int(np.argmax(depth[::-1] >= 0))  # padding makes room
    ids, source, done = [], [], 0
    for start, stop, new in splices:
        ids += [old[done:start], np.array(new, np.int64)]
        # Rounded up, so that only the first stands for the first, which may have no label.
        source += [np.arange(done, start), np.ceil(np.linspace(start, stop - 1, len(new)))]
        done = stop
    tokens = np.concatenate([*ids, old[done:end]])
    sources = np.concatenate([*source, np.arange(done, end)]).astype(np.int64)
    room = min(int(np.argmax(depth >= 0)), max(len(tokens) - len(old), 0))  # on the left, too
    tokens, sources = tokens[room:], sources[room:]
    index, before = np.arange(len(sources)), depth[sources]
    opens = np.diff(sources - before, prepend=-2) != 0
    after = index - np.maximum.accumulate(index * opens)
    # A document that filled the model's context must lose its end, if it has grown.
    limit = max(context, int(depth.max()) + 1 if is_packed else len(old))
    fits = (after if is_packed else index) < limit
    return tokens[fits], sources[fits], np.where(before < 0, 0, after - before)[fits]


def _square_mask(mask: Tensor, source: Tensor) -> Tensor:
    """(B, 1, W, W). Tokens that stand for the same old one must not see ahead to each other."""
    rows = zip(mask.expand(len(source), -1, -1, -1), source, strict=True)
    gathered = torch.stack([own[:, at][:, :, at] for own, at in rows])
    is_ahead = (source[:, None, :, None] == source[:, None, None, :]).triu(1)
    return gathered.masked_fill(
        is_ahead, torch.finfo(mask.dtype).min if mask.is_floating_point() else 0
    )
