"""`inspect`: each head's attention maps, how far it looks, and what of the true state it follows.

T frames    H heads    S tokens of a frame    P its patches    R pairings of attention with a state
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit._common.errors import InputError, note
from psvit._common.progress import with_progress
from psvit.analysis.probing import NO_REGISTERS
from psvit.config import grid_of
from psvit.data.clips import Array, Clip, Tracks, clip_at
from psvit.evaluation import Rollouts, Setup
from psvit.model import PSViT, module_names
from psvit.parts.layers import Attention, Pass

_SHUFFLES = 20
_SKIPPED_FRAMES = 2  # a head has nothing to go by until it has seen some motion


@dataclass(frozen=True)
class ClipAttention:
    """One clip, and what each attention does on it, for the page."""

    name: str
    frames: Tensor
    space: dict[str, Tensor] = field(default_factory=dict)  # (H, T, rows, columns)
    time: dict[str, Tensor] = field(default_factory=dict)  # (H, T, T), at the objects
    registers: dict[str, Tensor] = field(default_factory=dict)  # as in space


@torch.no_grad()
def measure_heads(
    setup: Setup, split: str, count: int, drawn: int, seed: int
) -> tuple[dict[str, Any], Callable[[], ClipAttention]]:
    """The metrics over at most `count` clips, and a function for the maps of clip `drawn`."""
    config, (held_out,) = setup.config, setup.held_out(split)
    # Without RoPE, time positions end with the context. With it, many frames see a full window.
    wanted = config.reach + config.context * (config.time_positions == "rotary")
    cut = Rollouts.cut(held_out, 1, max(1, wanted - 1), quiet=True).at_most(count)
    clips, length = cut.clips, min(wanted, 1 + cut.steps)
    draw = functools.partial(_clip_attention, setup, clip_at(clips, drawn), length)
    if not config.registers:
        note(NO_REGISTERS)
    tracks = [track for clip in clips if (track := setup.transform.tracks(clip, length))]
    can_rank = len(tracks) >= max(2, len(clips)) and length > _SKIPPED_FRAMES
    correlations = StateCorrelations(tracks, config.size, seed) if can_rank else None
    if not can_rank:
        note("Heads are not ranked: that needs two clips with true positions, of three frames.")

    # By the attention's name and what attends: heads in space, heads in time, or registers.
    reaches: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    each = (next(setup.windows([clip], 0, length)) for clip in clips)
    for index, (frames, conditions) in enumerate(with_progress("Attention", each, len(clips))):
        for maps in attention_maps(setup.model, frames[0], **conditions):
            for kind, (signal, reach) in _signals(maps, config.reach).items():
                reaches[maps.name, kind].append(reach)
                if correlations:
                    correlations.add((maps.name, kind), index, signal, maps.grid)
    found = setup.heading(split=split, seed=seed)
    found |= {"clips": len(clips), "frames": length, "heads": [], "registers": [], "positions": {}}
    for (name, kind), rows in reaches.items():
        for index, reach in enumerate(torch.stack(rows).mean(dim=0).tolist()):
            follows = {"follows": correlations.scores((name, kind), index) if correlations else {}}
            if kind == "registers":
                row = {"attention": name, "register": index, "on_patches": reach}
            else:
                row = {"attention": name, "head": index, "axis": kind, "distance": reach}
            found["registers" if kind == "registers" else "heads"].append(row | follows)
    for axis, table in setup.model.positions.named_parameters():
        unit = torch.nn.functional.normalize(table.cpu())
        found["positions"][axis] = (unit @ unit.T).tolist()
    return found, draw


def _signals(maps: "Maps", window: int) -> dict[str, tuple[Tensor, Tensor]]:
    """What is set against the true state, (H, T, P), and a figure for each head."""
    if maps.axis == "time":
        ages = maps.frames_back()
        oldest = torch.arange(ages.shape[1]).clamp(1, max(1, window - 1))
        full = ages[:, min(window, ages.shape[1]) - 1 :]
        return {"time": (ages / oldest[:, None], full.mean(dim=(1, 2)))}
    signals = {"space": (maps.received(), maps.distance())}
    if maps.has_readers:
        read = maps.read_by_registers()
        signals["registers"] = read, read.sum(dim=2).mean(dim=1)
    return signals


@torch.no_grad()
def _clip_attention(setup: Setup, clip: Clip, length: int) -> ClipAttention:
    (frames,), conditions = next(setup.windows([clip], 0, length))
    track = setup.transform.tracks(clip, length)
    shown = ClipAttention(Path(clip.name).name, frames.cpu())
    for maps in attention_maps(setup.model, frames, **conditions):
        if maps.axis == "space":
            shown.space[maps.name] = maps.received().unflatten(2, maps.grid)
            if maps.has_readers:
                shown.registers[maps.name] = maps.read_by_registers().unflatten(2, maps.grid)
        else:
            shares = torch.full((length, maps.patches), 1e-6)
            shares += cover(track, setup.config.size, maps.grid) if track else 0
            shares /= shares.sum(dim=1, keepdim=True)
            queries = maps.weights[:, : maps.patches]
            shown.time[maps.name] = torch.einsum("hptu,tp->htu", queries, shares)
    return shown


@dataclass(frozen=True)
class Maps:
    """One attention on one clip. One that spans both axes gives a map for each."""

    name: str
    axis: str  # space or time
    grid: tuple[int, int]
    weights: Tensor  # query, then key: (H, T, S, S) in space, and (H, S, T, T) in time
    has_readers: bool = False  # registers that see the patches, which local space-time's do not

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    def received(self) -> Tensor:
        """(H, T, P), in space: the share of the patches' attention that each one gets."""
        return self.weights[..., : self.patches, : self.patches].mean(dim=2)

    def read_by_registers(self) -> Tensor:
        """(registers, T, P), in space, over all heads."""
        return self.weights[..., self.patches :, : self.patches].mean(dim=0).transpose(0, 1)

    def frames_back(self) -> Tensor:
        """(H, T, P), in time: the mean age of the frames that a patch attends to."""
        times = torch.arange(self.weights.shape[-1])
        return (self.weights[:, : self.patches] * (times[:, None] - times)).sum(dim=3).mT

    def distance(self) -> Tensor:
        """(H,), in space: 0 is a patch's own place, and 1 the farthest patch from it."""
        places = torch.tensor([*itertools.product(*map(range, self.grid))], dtype=torch.float32)
        gaps: Tensor = (places[:, None] - places).norm(dim=2)
        gaps /= gaps.amax(dim=1, keepdim=True).clamp(min=1)
        weights = self.weights[..., : self.patches, : self.patches]
        return ((weights * gaps).sum(dim=3) / weights.sum(dim=3).clamp(min=1e-12)).mean(dim=(1, 2))


def attention_maps(model: PSViT, frames: Tensor, **conditions: Tensor) -> list[Maps]:
    """For one clip, (T, C, H, W), and its `conditions` as a batch, in the order that they run."""
    found: list[Maps] = []

    def record(name: str, part: Attention, inputs: tuple[Tensor, Pass]) -> None:
        q, k, _ = part.projected(*inputs)
        grid = grid_of(model.config, q.shape[2])
        is_local_in_time = part.span == "spacetime" and part.pattern["radius"] is not None
        has_readers = model.config.registers > 0 and not is_local_in_time
        for axis, weights in _by_axis(part, q, k).items():
            if axis == "space" and (q.shape[2] == 1 or model.config.sprites):
                continue  # there are no other places to look at
            if model.config.sprites:  # the largest stands for them all
                grid, weights = (1, 1), weights[:, :1]
            if not weights.isfinite().all():
                raise InputError(f"The model's attention reaches NaN or infinity in {name}.")
            found.append(Maps(name, axis, grid, weights.float().cpu(), has_readers))

    with ExitStack() as stack:
        for name, part in attentions(model).items():
            stack.enter_context(part.register_forward_pre_hook(functools.partial(record, name)))
        model.trace(frames[None], attention=False, **conditions)
    return found


def _by_axis(part: Attention, q: Tensor, k: Tensor) -> dict[str, Tensor]:
    if part.span != "spacetime":
        return {
            "space" if part.span == "spatial" else "time": part.weights(q, k)[0].transpose(0, 1)
        }
    _, length, tokens, heads, _ = q.shape
    space = q.new_empty(heads, length, tokens, tokens)
    time = q.new_zeros(heads, tokens, length, length)
    # A frame at a time: the whole weights, of (T * S)^2 a head, would take gigabytes.
    for frame in range(length):
        seen = slice(max(0, frame + 1 - part.config.reach), frame + 1)
        weights = part.weights(q[:, frame : frame + 1], k[:, seen])[0, :, 0]
        space[:, frame], time[:, :, frame, seen] = weights.sum(dim=2), weights.sum(dim=3)
    return {"space": space, "time": time}


def attentions(model: PSViT) -> dict[str, Attention]:
    return {name: part for part, name in module_names(model).items() if isinstance(part, Attention)}


class StateCorrelations:
    """Each head's correlation with objects' places, speed and collisions, gathered clip by clip.

    Pairing 0 is each clip with its own state. The others, as a control, give it another clip's:
    they keep what all clips share, such as where objects tend to be and when they are fast.
    """

    def __init__(self, tracks: Sequence[Tracks], size: tuple[int, int], seed: int) -> None:
        self._tracks, self._size, count = tracks, size, len(tracks)
        order = np.random.default_rng(seed).permutation(count)
        shifts = np.arange(min(_SHUFFLES + 1, count))
        self._partners = order[(np.argsort(order)[:, None] + shifts) % count]  # (clips, R)
        self._events = {"speed": torch.stack([_speed(track) for track in tracks])}
        if all(track.collisions is not None for track in tracks):
            self._events["collisions"] = torch.stack([_collided(track) for track in tracks])
        self._covers: dict[tuple[int, int], Tensor] = {}
        self._sums: dict[Hashable, dict[str, tuple[int, Any]]] = defaultdict(dict)

    def add(self, key: Hashable, clip: int, signal: Tensor, grid: tuple[int, int]) -> None:
        """`signal` is (H, T, P). For speed and collisions it is taken at the clip's objects."""
        if grid not in self._covers:
            self._covers[grid] = torch.stack([cover(t, self._size, grid) for t in self._tracks])
        partners, late = self._partners[clip], slice(_SKIPPED_FRAMES, None)
        covers, signal = self._covers[grid][partners, late], signal[:, late]
        at_objects = (signal * covers[0]).sum(dim=2) / covers[0].sum(dim=1).clamp(min=1e-9)
        pairs = {} if grid == (1, 1) else {"objects": (signal, covers)}  # one patch has no places
        pairs |= {name: (at_objects, x[partners, late]) for name, x in self._events.items()}
        for name, pair in pairs.items():
            x, y = (values.flatten(1).double() for values in pair)
            sums = x.sum(1), x.square().sum(1), y.sum(1, True), y.square().sum(1, True), y @ x.T
            count, total = self._sums[key].get(name, (0, 0))
            total = total + torch.stack(torch.broadcast_tensors(*sums))
            self._sums[key][name] = count + x.shape[1], total

    def scores(self, key: Hashable, head: int) -> dict[str, dict[str, float]]:
        """By state that varies: the correlation, and the largest in size that any shuffle gave."""
        found = {}
        for name, (count, total) in self._sums[key].items():
            x, xx, y, yy, xy = total[..., head] / count  # each (R,)
            signal, state = xx - x * x, yy - y * y
            if (state > 1e-9 * yy).all():
                r = torch.where(signal > 1e-9 * xx, (xy - x * y) / (signal * state).sqrt(), 0)
                found[name] = {"correlation": float(r[0]), "shuffled": float(r[1:].abs().max())}
        return found


def cover(track: Tracks, size: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """(T, P): the share of each patch that the moving objects' boxes cover."""
    x, y, w, h = np.nan_to_num(track.boxes * track.shown[..., None]).transpose(2, 0, 1)
    rows, columns = _overlaps(y, h, size[0], grid[0]), _overlaps(x, w, size[1], grid[1])
    shares = np.einsum("tkr,tkc->trc", rows, columns).reshape(len(rows), math.prod(grid))
    return torch.tensor(shares.clip(0, 1), dtype=torch.float32)


def _overlaps(start: Array, length: Array, side: int, parts: int) -> Array:
    edges = np.linspace(0, side, parts + 1)
    within = edges.clip(start[..., None], (start + length)[..., None])
    return np.asarray(np.diff(within) * parts / side)


def _speed(track: Tracks) -> Tensor:
    """(T,): the fastest object's, since the frame before."""
    steps = np.diff(track.positions, axis=0, prepend=track.positions[:1])
    return torch.tensor(np.nan_to_num(np.linalg.norm(steps, axis=2)).max(axis=1, initial=0))


def _collided(track: Tracks) -> Tensor:
    """(T,): whether something hit just before this frame, or will before the next."""
    hits = np.asarray(track.collisions).sum(axis=1) > 0
    return torch.tensor(hits | np.append(hits[1:], False))
