"""Attention on a CPU, as batched matrix products on chunks that fit in its cache.

Video makes many tiny attention problems. SDPA pays a fixed cost for each, and whole-tensor matmul
and softmax pay for a dozen full-size temporaries. Here a chunk is read once, stays in cache and
is written once, in both directions. Half precision is computed in float32. Every product writes
to a given tensor, which autocast leaves alone.

Local attention is cut into tiles: a block of query patches, and the halo of keys around it.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from psvit_kernels.checks import is_traced, needs_gradient
from psvit_kernels.pattern import Pattern, score_scale

CHUNK_ELEMENTS = 250_000  # of a chunk's largest temporary, for each thread
_MOST_INDICES = 32  # kept for reuse; a training run needs about six
_SPARE = -1  # in a query slot that holds no token
_CPU = torch.device("cpu")


def attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float | None, tile: Sequence[int]
) -> Tensor:
    """`tile` is the rows and columns of a tile of queries, or () for no tiles."""
    shape, keep = q.shape, needs_gradient(q, k, v)
    if pattern.window == 1:
        q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
    # The dispatcher's toll on a Python operator shows at these sizes, so only tracing pays it.
    run: Any = forward_op if is_traced(q) else _Eager.apply
    out: Tensor = run(q, k, v, pattern.encode(), scale, tile, keep)[0]
    return out.view(shape) if pattern.window == 1 else out


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Sequence[int],
    scale: float | None,
    tile: Sequence[int],
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result; if `keep`, the weights of every chunk; and the chunk size that ordered them."""
    layout, scale, used = _layout(q, k, pattern, tile), score_scale(q, scale), 0
    out, kept, elements = _allocate(q, layout.sizes if keep else [])
    elements.fill_(CHUNK_ELEMENTS * torch.get_num_threads())
    for chunk in layout.chunks(q.shape, int(elements)):
        inputs = layout.queries.read(q[chunk]), *(layout.keys.read(x[chunk]) for x in (k, v))
        results = []
        for bias, queries, keys, values in zip(layout.biases, *inputs, strict=True):
            shape = len(queries), *bias.shape[1:]
            scores = torch.bmm(queries, keys.mT, out=keys.new_empty(shape))
            by_head = scores.view(-1, *bias.shape)
            torch.add(bias, by_head, alpha=scale, out=by_head)
            weights = kept[used : used + scores.numel()].view(shape) if keep else scores
            used += scores.numel()
            torch.softmax(scores, -1, out=weights)
            results.append(torch.bmm(weights, values, out=queries.new_empty(queries.shape)))
        layout.queries.scatter(results, out[chunk])
    return out, kept, elements


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kept: Tensor,
    elements: Tensor,
    pattern: Sequence[int],
    scale: float | None,
    tile: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _backward_outputs(grad, q, k, v)
    layout, scale, used = _layout(q, k, pattern, tile), score_scale(q, scale), 0
    for chunk in layout.chunks(q.shape, int(elements)):
        douts, qs = (layout.queries.gather(x[chunk]) for x in (grad, q))
        ks, vs = (layout.keys.gather(x[chunk]) for x in (k, v))
        # Each gradient overwrites a buffer that is no longer needed and is still in cache.
        for dout, queries, keys, values in zip(douts, qs, ks, vs, strict=True):
            shape = len(queries), queries.shape[1], keys.shape[1]
            dweights = torch.bmm(dout, values.mT, out=keys.new_empty(shape))
            weights = kept[used : used + dweights.numel()].view(shape)
            used += dweights.numel()
            torch.bmm(weights.mT, dout, out=values)
            dscores = torch._softmax_backward_data(dweights, weights, -1, weights.dtype)
            dout.baddbmm_(dscores, keys, beta=0, alpha=scale)
            keys.baddbmm_(dscores.mT, queries, beta=0, alpha=scale)
        layout.queries.scatter(douts, dq[chunk])
        layout.keys.scatter(ks, dk[chunk])
        layout.keys.scatter(vs, dv[chunk])
    return dq, dk, dv


def _allocate(q: Tensor, sizes: list[tuple[int, int, int]]) -> tuple[Tensor, Tensor, Tensor]:
    weights = q.shape[0] * q.shape[3] * sum(count * rows * cols for count, rows, cols in sizes)
    kept = q.new_empty(weights, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(q.shape), kept, q.new_empty((), dtype=torch.int64)


def _forward_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Sequence[int],
    _: object,
    tile: Sequence[int],
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    sizes = _problem_sizes(Pattern.decode(pattern), tile, (q.shape[1], k.shape[1]), q.shape[2])
    return _allocate(q, sizes if keep else [])


def _backward_outputs(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, *ctx.options, _ = inputs
    ctx.save_for_backward(q, k, v, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(run: Any, ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    return *run(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        return _gradients(_backward, ctx, grad)


forward_op = torch.library.custom_op(
    "psvit_kernels::chunked_attention", _forward, mutates_args=(), device_types="cpu"
)
backward_op = torch.library.custom_op(
    "psvit_kernels::chunked_attention_backward", _backward, mutates_args=(), device_types="cpu"
)
forward_op.register_fake(_forward_outputs)
backward_op.register_fake(_backward_outputs)
forward_op.register_autograd(
    lambda ctx, grad, *_: _gradients(backward_op, ctx, grad), setup_context=_save
)


class _Layout:
    """How one call is split: into small attention problems, and those into chunks."""

    def __init__(
        self,
        pattern: Pattern,
        tile: tuple[int, ...],
        frames: tuple[int, int],
        tokens: int,
        dtype: torch.dtype,
    ) -> None:
        self.queries: _Gatherer
        self.keys: _Gatherer
        self.splits_tokens = pattern.is_temporal
        self.sizes = _problem_sizes(pattern, tile, frames, tokens)
        if pattern.is_temporal:
            self.queries, self.keys = (_Permuted((0, 2, 3, 1), n, dtype) for n in frames)
            masks = [torch.ones(1, 1, 1, dtype=torch.bool)]
        elif not tile:
            self.queries, self.keys = (_Permuted((0, 3, 1, 2), n * tokens, dtype) for n in frames)
            masks = [pattern.token_mask(tokens, _CPU)[None]]
        else:
            groups = _cut_tiles(pattern, tokens, tile)
            self.queries = _Tiled([q for q, _ in groups], frames[0], tokens, dtype)
            self.keys = _Tiled([k for _, k in groups], frames[1], tokens, dtype)
            # A spare slot sees every key, since a row that saw none would give NaN.
            masks = [pattern.sees(q[..., None], k[:, None]) | (q[..., None] < 0) for q, k in groups]
        in_time = pattern.frame_mask(*frames, _CPU)[None, :, None, :, None]
        masks = [(in_time & mask[:, None, :, None]).flatten(3).flatten(1, 2) for mask in masks]
        self.biases = [mask.to(dtype).log() for mask in masks]

    def chunks(self, shape: Sequence[int], elements: int) -> list[tuple[slice, ...]]:
        """Slices of (B, T, S, H) whose largest temporary has about `elements` elements."""
        batch, _, tokens, heads, width = shape
        per_head = sum(count * keys * max(queries, width) for count, queries, keys in self.sizes)
        clips = _even_step(batch, elements // (per_head * heads))
        token_step, head_step = tokens, heads
        if self.splits_tokens:
            token_step = _even_step(tokens, elements * tokens // (per_head * heads))
        else:
            head_step = _even_step(heads, elements // per_head)
        axes = (batch, clips), (tokens, token_step), (heads, head_step)
        cuts = [[slice(at, at + step) for at in range(0, size, step)] for size, step in axes]
        return [(b, slice(None), s, h) for b, s, h in itertools.product(*cuts)]


def _layout(q: Tensor, k: Tensor, pattern: Sequence[int], tile: Sequence[int]) -> _Layout:
    frames, dtype = (q.shape[1], k.shape[1]), torch.promote_types(q.dtype, torch.float32)
    return _cached_layout(Pattern.decode(pattern), tuple(tile), frames, q.shape[2], dtype)


@functools.lru_cache(maxsize=64)
def _cached_layout(*arguments: Any) -> _Layout:
    with _CPU:
        return _Layout(*arguments)


def _problem_sizes(
    pattern: Pattern, tile: Sequence[int], frames: tuple[int, int], tokens: int
) -> list[tuple[int, int, int]]:
    """For each group: its problems in one head of one clip, and the queries and keys of each."""
    if pattern.is_temporal:
        sizes = [(tokens, 1, 1)]
    elif not tile:
        sizes = [(1, tokens, tokens)]
    else:
        sizes = tile_sizes(pattern, tokens, tile)
    return [(count, frames[0] * queries, frames[1] * keys) for count, queries, keys in sizes]


def _even_step(size: int, most: int) -> int:
    """The step that cuts `size` into the fewest near-equal pieces of at most `most`."""
    pieces = -(-size // max(most, 1))
    return -(-size // pieces) if size else 1


class _Gatherer(ABC):
    """Moves a chunk of (B, T, S, H, D) to groups of equal problems, each (N, L, D), and back."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._indices: dict[tuple[int, ...], tuple[int, list[Tensor]]] = {}

    @abstractmethod
    def pick(self, rows: Tensor) -> list[Tensor]:
        """From a number for each of (B, T, S, H), those of each group, as (N, L)."""

    @abstractmethod
    def scatter(self, groups: Sequence[Tensor], chunk: Tensor) -> None:
        """Write the groups to the chunk, summing over the slots that hold the same token."""

    def read(self, chunk: Tensor) -> list[Tensor]:
        """As `gather`, for a caller that writes to no group, so that one may be a view."""
        return self.gather(chunk)

    def gather(self, chunk: Tensor) -> list[Tensor]:
        # Memory is read as a table of head-wide rows: picking from it beats a permuted copy.
        width, strides = chunk.shape[-1], chunk.stride()
        if strides[-1] != 1 or any(stride % width for stride in strides[:-1]):
            chunk = chunk.clone(memory_format=torch.contiguous_format)
        count, picks = self._index(chunk)
        table = chunk.as_strided((count, width), (width, 1))
        return [torch.embedding(table, rows).to(self.dtype) for rows in picks]

    def _index(self, chunk: Tensor) -> tuple[int, list[Tensor]]:
        key = (*chunk.shape, *chunk.stride())
        found = self._indices.get(key)
        if found is None:
            steps = [stride // chunk.shape[-1] for stride in chunk.stride()[:-1]]
            rows = torch.zeros((), dtype=torch.int64, device="cpu")
            for size, step in zip(chunk.shape, steps, strict=False):
                rows = rows[..., None] + torch.arange(size, device="cpu") * step
            if len(self._indices) >= _MOST_INDICES:
                self._indices.clear()
            picks = [group.contiguous() for group in self.pick(rows)]
            found = self._indices[key] = int(rows.max()) + 1, picks
        return found


class _Permuted(_Gatherer):
    """Every token stands in one problem: the axes are only reordered."""

    def __init__(self, order: tuple[int, ...], length: int, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.order, self.length = order, length

    def pick(self, rows: Tensor) -> list[Tensor]:
        return [rows.permute(self.order).reshape(-1, self.length)]

    def read(self, chunk: Tensor) -> list[Tensor]:
        if chunk.dtype != self.dtype or len(chunk) > 1 or not chunk[0, 0].is_contiguous():
            return self.gather(chunk)
        return [chunk.permute(*self.order, 4).reshape(-1, self.length, chunk.shape[-1])]

    def scatter(self, groups: Sequence[Tensor], chunk: Tensor) -> None:
        moved = chunk.permute(*self.order, 4)
        moved.copy_(groups[0].view(moved.shape))


class _Tiled(_Gatherer):
    """A problem is one tile's tokens in every frame. Tiles may overlap and have spare slots."""

    def __init__(self, groups: list[Tensor], frames: int, tokens: int, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        starts = torch.arange(frames)[:, None] * tokens
        self.groups = [(group[:, None] + starts).flatten(1) for group in groups]
        self.spares = [(group == _SPARE).repeat(1, frames) for group in groups]
        self.spare_slots = self.spares[0].flatten().nonzero()[:, 0]
        self._slots: dict[torch.Size, tuple[Tensor, Tensor]] = {}

    def pick(self, rows: Tensor) -> list[Tensor]:
        by_head = rows.permute(0, 3, 1, 2).flatten(2).flatten(0, 1)
        return [by_head[:, group].flatten(0, 1) for group in self.groups]

    def gather(self, chunk: Tensor) -> list[Tensor]:
        groups = super().gather(chunk)
        if len(self.spare_slots):
            # As zeros, they add nothing to any gradient.
            by_head = groups[0].view(-1, self.spares[0].numel(), chunk.shape[-1])
            by_head.index_fill_(1, self.spare_slots, 0)
        return groups

    def scatter(self, groups: Sequence[Tensor], chunk: Tensor) -> None:
        slots, starts = self._slots_by_row(chunk.shape[:-1])
        flat = [group.flatten(0, 1) for group in groups]
        table = torch.cat(flat) if len(flat) > 1 else flat[0]
        if len(slots) == len(starts):
            summed = table.index_select(0, slots)
        else:
            summed = functional.embedding_bag(slots, table, starts, mode="sum")
        chunk.copy_(summed.view(chunk.shape))

    def _slots_by_row(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The slots in use, sorted by the chunk's row that they hold, and where each row starts."""
        found = self._slots.get(shape)
        if found is None:
            total = shape.numel()
            numbers = torch.arange(total + 1, device="cpu")
            picks = self.pick(numbers[:-1].view(shape))
            held = [
                rows.view(-1, *spare.shape).masked_fill(spare, total).flatten()
                for rows, spare in zip(picks, self.spares, strict=True)
            ]
            rows, slots = torch.cat(held).sort(stable=True)
            starts = torch.searchsorted(rows, numbers)
            if len(self._slots) >= _MOST_INDICES:
                self._slots.clear()
            found = self._slots[shape] = slots[: starts[-1]], starts[:-1]
        return found


def tile_sizes(pattern: Pattern, tokens: int, tile: Sequence[int]) -> list[tuple[int, int, int]]:
    """For each group that `_cut_tiles` returns: its tiles, and the queries and keys of each."""
    registers = tokens - pattern.patches
    count, queries, keys = 1, 1, 1
    for length, side in ((pattern.rows, tile[0]), (pattern.cols, tile[1])):
        count *= -(-length // side)
        queries *= min(side, length)
        keys *= _halo_length(length, side, pattern.radius)
    if not registers:
        return [(count, queries, keys)]
    if pattern.shared:
        return [(count, queries, keys + registers), (1, registers, tokens)]
    return [(count, queries, keys), (registers, 1, 1)]


def _cut_tiles(pattern: Pattern, tokens: int, tile: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """Token numbers of queries (N, Q) and keys (N, K): for the patches, then for any registers."""
    own_rows, halo_rows = _spans(pattern.rows, tile[0], pattern.radius)
    own_cols, halo_cols = _spans(pattern.cols, tile[1], pattern.radius)
    queries = _cross(own_rows, own_cols, pattern.cols)
    keys = _cross(halo_rows, halo_cols, pattern.cols)
    queries = queries.where(queries == _SPARE, queries + pattern.offset)
    keys, everything = keys + pattern.offset, torch.arange(tokens)[None]
    registers = (
        everything[:, : pattern.offset] if pattern.offset else everything[:, pattern.patches :]
    )
    if not registers.numel():
        return [(queries, keys)]
    if pattern.shared:
        keys = torch.cat([keys, registers.expand(len(keys), -1)], 1)
        return [(queries, keys), (registers, everything)]
    return [(queries, keys), (registers.T, registers.T)]


def _halo_length(length: int, side: int, radius: int) -> int:
    """The longest halo along one axis, once cut off at the borders."""
    starts = range(0, length, side)
    return max(min(start + side + radius, length) - max(start - radius, 0) for start in starts)


def _spans(length: int, side: int, radius: int) -> tuple[Tensor, Tensor]:
    """Each tile's own and halo positions along one axis. A halo slides to stay in the grid."""
    halo = _halo_length(length, side, radius)
    starts = torch.arange(0, length, side)[:, None]
    own = starts + torch.arange(min(side, length))
    around = (starts - radius).clamp(0, length - halo) + torch.arange(halo)
    return own.masked_fill(own >= length, _SPARE), around


def _cross(rows: Tensor, cols: Tensor, row_length: int) -> Tensor:
    rows, cols = rows[:, None, :, None], cols[None, :, None, :]
    tokens = (rows * row_length + cols).masked_fill((rows == _SPARE) | (cols == _SPARE), _SPARE)
    return tokens.flatten(0, 1).flatten(1)
