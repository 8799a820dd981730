"""PSViT, a causal transformer from frames 1..T to frames 2..T+1, and then its parts.

Frames are (B, T, C, H, W). Tokens are (B, T, S, width): a frame's S are its patches, then its
registers. It is one file so that a forward pass can be read from top to bottom.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import psvit_kernels as kernels
from psvit._common.errors import InputError
from psvit.config import FILTER_STRIDE, PSViTConfig, at_level, stem_ages

Span = Literal["spatial", "temporal", "spacetime"]
_ATTEND: dict[Span, Any] = {
    "spatial": kernels.spatial_attention,
    "temporal": kernels.temporal_attention,
    "spacetime": kernels.spacetime_attention,
}
_WEIGHTS: dict[Span, Any] = {
    "spatial": kernels.spatial_attention_weights,
    "temporal": kernels.temporal_attention_weights,
    "spacetime": kernels.spacetime_attention_weights,
}
# Clips and grids are tens of steps long, not the thousands of a language model.
_POSITION_BASE = 100.0


class PSViT(nn.Module):
    """A next-frame predictor. Frames that are not floats of its shape raise `InputError`.

    Args:
        config: The model's shape, which it keeps as `config`.

    Attributes:
        mean: (C, 1, 1), which is taken from each input channel. `scale_to` sets it.
        std: (C, 1, 1), by which each is then divided.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        self.config, self.checkpointing = config, False
        levels, fine = range(config.merges), at_level(config, 0)
        self.register_buffer("mean", torch.zeros(config.channels, 1, 1))
        self.register_buffer("std", torch.ones(config.channels, 1, 1))
        side = config.patch_size + 2 * config.stem_overlap
        values = len(stem_ages(config)) * config.channels * side**2
        self.embed = ConvEmbedding(fine) if config.stem_filters else nn.Linear(values, fine.width)
        self.positions = PositionEmbedding(fine)
        registers = 0.3 * torch.randn(config.registers, fine.width)
        self.registers = nn.Parameter(registers) if config.registers else None
        merge = WideningMerge if config.patch_width else Merge
        unmerge = NarrowingUnmerge if config.patch_width else Unmerge
        self.down = nn.ModuleList(self._block(level, config.local_layers) for level in levels)
        self.merges = nn.ModuleList(merge(config, level) for level in levels)
        self.middle = self._block(config.merges, config.global_layers)
        self.unmerges = nn.ModuleList(unmerge(config, level) for level in levels)
        self.up = nn.ModuleList(self._block(level, config.local_layers) for level in levels)
        self.norm = nn.LayerNorm(fine.width)
        self.head = nn.Linear(fine.width, config.channels * config.patch_size**2)
        self.skip_gain = nn.Parameter(torch.ones_like(self.std)) if config.pixel_skip else None

    def forward(self, frames: Tensor, *, logits: bool = False, start: int = 0) -> Tensor:
        """Return the next frame at each step, as (B, T - start, C, H, W).

        Args:
            frames: (B, T, C, H, W), as pixels from 0 to 1 or as float fields.
            logits: Leave out the final sigmoid.
            start: Leave out the steps before this one, which saves their cost.
        """
        frames, context = self._checked(frames), self.config.context
        if self._fits(frames.shape[1]):
            raw = self._run(frames, self._pass(frames), start)
        else:
            windows = (frames[:, end - context : end] for end in range(context, frames.size(1) + 1))
            first, *rest = (self._run(window, self._pass(window)) for window in windows)
            raw = torch.cat([first, *(later[:, -1:] for later in rest)], dim=1)[:, start:]
        return raw if logits else self._activated(raw)

    @torch.no_grad()
    def rollout(
        self,
        context: Tensor,
        steps: int,
        *,
        cache: bool = True,
        feedback: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the next frames, as (B, steps, C, H, W), feeding each one back in.

        Args:
            context: The frames to continue, (B, T, C, H, W).
            steps: How many new frames to predict.
            cache: Use the KV cache. Without it, each step runs the whole history again.
            feedback: Maps each new (B, C, H, W) to what is fed in. What is returned is unchanged.
        """
        if steps < 0:
            raise InputError(f"steps must be 0 or more, not {steps}.")
        context = self._checked(context)
        batch, given, *shape = context.shape
        history = torch.cat([context, context.new_empty(batch, steps, *shape)], dim=1)
        predicted = history[:, given:] if feedback is None else history[:, given:].clone()
        memory = KVCache() if cache else None
        for length in range(given, given + steps):
            if not self._fits(length):
                frames, memory = history[:, length - self.config.context : length], None
            else:
                frames = history[:, memory.frames if memory else 0 : length]
            frame = self._activated(self._run(frames, self._pass(frames, memory), -1)[:, 0])
            predicted[:, length - given] = frame
            if feedback is not None and length + 1 < given + steps:
                history[:, length] = feedback(frame)
        return predicted

    def trace(self, frames: Tensor, *, attention: bool = True) -> Trace:
        """Return a forward pass with each layer's output and attention weights.

        Args:
            frames: (B, T, C, H, W). Without RoPE in time, T may be `context` at most.
            attention: Keep the attention weights, which can be large.
        """
        frames = self._checked(frames)
        if not self._fits(frames.shape[1]):
            raise InputError(f"This model's time positions cover {self.config.context} frames.")
        shared = replace(self._pass(frames), activations={}, weights={} if attention else None)
        prediction, names = self._activated(self._run(frames, shared)), module_names(self)
        activations = {names[module]: x for module, x in (shared.activations or {}).items()}
        weights = {names[module]: x for module, x in (shared.weights or {}).items()}
        return Trace(prediction, activations, weights)

    @torch.no_grad()
    def adapt_to(self, frames: Tensor) -> None:
        """Before training: normalise the inputs, and start the output at the data's mean.

        Each layer also starts as the identity, from which short runs learn faster.

        Args:
            frames: A sample of the data, (..., C, H, W).
        """
        for name, weight in self.named_parameters():
            if name.endswith("proj.weight"):
                weight.zero_()
        self.scale_to(frames)
        mean = self.mean.flatten()
        start = mean.logit(eps=1e-3) if self.config.output == "sigmoid" else torch.zeros_like(mean)
        self.head.bias.copy_(start.repeat_interleave(self.config.patch_size**2))
        if self.config.pixel_skip:  # the output then starts as a copy
            self.head.weight.zero_()
            self.head.bias.zero_()

    @torch.no_grad()
    def scale_to(self, frames: Tensor) -> None:
        """Set the `mean` and `std` that normalise each channel, and leave the weights alone.

        Args:
            frames: A sample of the data, (..., C, H, W).
        """
        values = frames.movedim(-3, 0).flatten(1).double()
        std, is_pixels = values.std(dim=1), self.config.output == "sigmoid"
        self.mean[:, 0, 0] = values.mean(dim=1)
        self.std[:, 0, 0] = std.clamp(min=0.25) if is_pixels else std.where(std > 0, 1)

    def _run(self, frames: Tensor, shared: Pass, start: int = 0) -> Tensor:
        """The U-Net: embed the patches, go down, through the middle and up, and draw frames."""
        config = self.config
        seen = self._with_past((frames - self.mean) / self.std, shared.cache)
        local = 2 * config.merges * config.local_layers * config.local_attention
        receptive_field = (config.global_layers + local) * (config.context - 1)
        if shared.cache is None and (unseen := start - receptive_field) > 0:
            seen, start = seen[:, unseen:], start - unseen
            shared = self._pass(seen)
        x = self.embed(seen if config.stem_filters else self._patchify(seen)).to(frames.dtype)
        x = self.positions(x, shared.cache.frames if shared.cache else 0)
        patches = x.shape[2]
        if self.registers is not None:
            x = torch.cat([x, self.registers.expand(*x.shape[:2], -1, -1)], dim=2)
        if shared.activations is not None:
            shared.activations[self.embed] = x
        skips = []
        for block, merge in zip(self.down, self.merges, strict=True):
            skips.append(self._through(block, x, shared))
            x = merge(skips[-1])
        x = self._through(self.middle, x, shared)
        for level in reversed(range(config.merges)):
            x = self._through(self.up[level], self.unmerges[level](x, skips[level]), shared)
        if shared.cache:
            shared.cache.frames += frames.shape[1]
        raw = self._unpatchify(self.head(self.norm(x[:, start:, :patches]))).to(frames.dtype)
        if self.skip_gain is not None:
            base = seen[:, start:, 0 if config.stem_lag else -1]
            if config.output == "sigmoid":
                base = (base * self.std + self.mean).logit(eps=0.01)
            raw = raw + self.skip_gain * base
        return raw if config.output == "sigmoid" else raw * self.std + self.mean

    def _through(self, block: nn.Module, x: Tensor, shared: Pass) -> Tensor:
        saving = self.checkpointing and torch.is_grad_enabled() and shared.cache is None

        def afresh(layer: nn.Module, x: Tensor) -> Any:
            # A compiled layer that finds its tables made is another graph than the one it redoes.
            return layer(x, replace(shared, rope=replace(shared.rope, tables={})))

        for layer in block.children():
            x = checkpoint(afresh, layer, x, use_reentrant=False) if saving else layer(x, shared)
        return x

    def _with_past(self, frames: Tensor, cache: KVCache | None) -> Tensor:
        """(B, T, ages, C, H, W). The first frame stands in for those before it."""
        ages, count = stem_ages(self.config), frames.shape[1]
        if not (past := max(ages)):
            return frames[:, :, None]
        if cache:
            frames = cache.extended("pixels", frames, past)
        if missing := count + past - frames.shape[1]:
            frames = torch.cat([frames[:, :1].expand(-1, missing, -1, -1, -1), frames], dim=1)
        return torch.stack([frames[:, past - age : past - age + count] for age in ages], dim=2)

    def _patchify(self, seen: Tensor) -> Tensor:
        overlap, step = self.config.stem_overlap, self.config.patch_size
        seen = functional.pad(seen, [overlap] * 4) if overlap else seen
        patches = seen.unfold(4, step + 2 * overlap, step).unfold(5, step + 2 * overlap, step)
        return patches.permute(0, 1, 4, 5, 2, 3, 6, 7).flatten(4).flatten(2, 3)

    def _unpatchify(self, patches: Tensor) -> Tensor:
        config, side = self.config, self.config.patch_size
        tiles = patches.reshape(*patches.shape[:2], *config.grid(), config.channels, side, side)
        return tiles.permute(0, 1, 4, 2, 5, 3, 6).reshape(*tiles.shape[:2], -1, *config.size)

    def _activated(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.config.output == "sigmoid" else logits

    def _block(self, level: int, layers: int) -> nn.ModuleList:
        return nn.ModuleList(Layer(self.config, level) for _ in range(layers))

    def _fits(self, frames: int) -> bool:
        """Without RoPE, time positions end where the trained window does."""
        return self.config.time_positions == "rotary" or frames <= self.config.context

    def _pass(self, frames: Tensor, cache: KVCache | None = None) -> Pass:
        times = torch.arange(frames.shape[1]) + (cache.frames if cache else 0)
        return Pass(RoPE(self.config, times, frames.device), cache)

    def _checked(self, frames: Tensor) -> Tensor:
        expected = (self.config.channels, *self.config.size)
        if frames.ndim != 5 or frames.shape[2:] != expected or 0 in frames.shape:
            wanted = f"(B, T, {', '.join(map(str, expected))})"
            raise InputError(f"Expected frames of shape {wanted}, got {tuple(frames.shape)}.")
        if not frames.is_floating_point():
            raise InputError(f"Expected floats, got {frames.dtype}. Divide pixels by 255.")
        return frames.to(self.mean.dtype)


@dataclass(frozen=True)
class Trace:
    """What `PSViT.trace` returns. The dicts are by module name, in the order that they ran.

    Attributes:
        prediction: The next frame at each step.
        activations: The embedding and each layer's output, as (B, T, tokens, width).
        attention: Each attention's weights, as the `psvit_kernels` weight functions give them.
    """

    prediction: Tensor
    activations: dict[str, Tensor]
    attention: dict[str, Tensor]


@dataclass(frozen=True)
class Pass:
    """What the layers of one forward pass share. They fill the dicts, where there are any."""

    rope: RoPE
    cache: KVCache | None = None
    activations: dict[nn.Module, Tensor] | None = None
    weights: dict[nn.Module, Tensor] | None = None


def module_names(model: PSViT) -> dict[nn.Module, str]:
    """As a trace has them, such as middle.0.time."""
    return {module: name.replace(".parts", "") for name, module in model.named_modules()}


class Layer(nn.Module):
    """Spatial attention, FFN, causal temporal attention, FFN: each pre-norm and residual."""

    def __init__(self, config: PSViTConfig, level: int) -> None:
        super().__init__()
        config, is_global = at_level(config, level), level == config.merges
        radius = None if is_global and config.layout != "LS+LT" else config.radius
        in_time: Span = "spacetime" if is_global and config.layout != "GS+T" else "temporal"
        attentions: list[tuple[str, Span, int | None]] = {
            "space-first": [("space", "spatial", radius), ("time", in_time, config.radius)],
            "time-first": [("time", in_time, config.radius), ("space", "spatial", radius)],
            "joint": [("joint", "spacetime", radius)],
        }[config.order]  # type: ignore[assignment]
        self.dropout, self.parts = config.dropout, nn.ModuleDict()
        if not (is_global or config.local_attention):
            attentions, self.parts["ffn"] = [], FeedForward(config)
        for name, span, reach in attentions:
            self.parts[name] = Attention(config, span, config.grid(level), reach)
            if config.ffns == 2 or name == attentions[-1][0]:
                self.parts[f"{name}_ffn"] = FeedForward(config)

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        for part in self.parts.values():
            change = part(x, shared)
            if self.dropout:
                change = functional.dropout(change, self.dropout, self.training)
            x = x + change
        if shared.activations is not None:
            shared.activations[self] = x
        return x


class Attention(nn.Module):
    def __init__(self, config: PSViTConfig, span: Span, grid: tuple[int, int], radius: int | None):
        super().__init__()
        self.config, self.span = config, span
        in_space = {} if span == "temporal" else {"grid": grid, "radius": radius}
        in_time = {} if span == "spatial" else {"window": config.context}
        self.pattern: dict[str, Any] = {**in_space, **in_time}
        self.norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.heads * config.head_dim)
        self.proj = nn.Linear(config.heads * config.head_dim, config.width, bias=False)

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        config, (q, k, v) = self.config, self.projected(x, shared)
        if self.span != "spatial" and shared.cache is not None:
            k = shared.cache.extended((self, "keys"), k, config.context - 1)
            v = shared.cache.extended((self, "values"), v, config.context - 1)
        if shared.weights is not None:
            shared.weights[self] = self.weights(q, k)
        attended = _ATTEND[self.span](q, k, v, **self.pattern, backend=config.backend)
        return self.proj(attended.flatten(-2))  # type: ignore[no-any-return]

    def projected(self, x: Tensor, shared: Pass) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.config.heads, -1)).unbind(-3)
        grid, in_time = self.pattern.get("grid"), self.span != "spatial"
        return shared.rope.rotate(q, grid, in_time), shared.rope.rotate(k, grid, in_time), v

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        return _WEIGHTS[self.span](q, k, **self.pattern)  # type: ignore[no-any-return]


class FeedForward(nn.Module):
    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, config.ffn_dim)
        self.proj = nn.Linear(config.ffn_dim, config.width, bias=False)

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        return self.proj(functional.gelu(self.up(self.norm(x))))  # type: ignore[no-any-return]


class Merge(nn.Module):
    """Four patches become one."""

    def __init__(self, config: PSViTConfig, level: int) -> None:
        super().__init__()
        self.grid, self.backend = config.grid(level), config.backend
        self.norm = nn.LayerNorm(4 * config.width)
        self.linear = nn.Linear(4 * config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.patch_merge(
            x,
            self.linear.weight,
            self.linear.bias,
            grid=self.grid,
            norm_weight=self.norm.weight,
            norm_bias=self.norm.bias,
            backend=self.backend,
        )


class Unmerge(nn.Module):
    """One patch becomes four, which are blended with the skip connection."""

    def __init__(self, config: PSViTConfig, level: int) -> None:
        super().__init__()
        self.grid, self.backend = config.grid(level + 1), config.backend
        self.linear = nn.Linear(config.width, 4 * config.width)
        self.blend = nn.Parameter(torch.full((config.width,), 0.5))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return kernels.patch_unmerge(
            x,
            self.linear.weight,
            self.linear.bias,
            grid=self.grid,
            skip=skip,
            blend=self.blend,
            backend=self.backend,
        )


class WideningMerge(nn.Module):
    """For levels of different widths, which the kernels do not take."""

    def __init__(self, config: PSViTConfig, level: int) -> None:
        super().__init__()
        self.grid = config.grid(level + 1)
        fine, coarse = (at_level(config, at).width for at in (level, level + 1))
        self.linear = nn.Linear(4 * fine, coarse)

    def forward(self, x: Tensor) -> Tensor:
        (rows, columns), lead = self.grid, x.shape[:2]
        blocks = x[:, :, : 4 * rows * columns].reshape(*lead, rows, 2, columns, -1).transpose(3, 4)
        patches = self.linear(blocks.reshape(*lead, rows * columns, -1)).to(x.dtype)
        return _with_registers(patches, x[:, :, 4 * rows * columns :])


class NarrowingUnmerge(nn.Module):
    def __init__(self, config: PSViTConfig, level: int) -> None:
        super().__init__()
        self.grid = config.grid(level + 1)
        fine, coarse = (at_level(config, at).width for at in (level, level + 1))
        self.norm, self.linear = nn.LayerNorm(coarse), nn.Linear(coarse, 4 * fine)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        lead, count = x.shape[:2], self.grid[0] * self.grid[1]
        blocks = self.linear(self.norm(x[:, :, :count])).view(*lead, *self.grid, 2, -1)
        patches = blocks.transpose(3, 4).reshape(*lead, 4 * count, -1)
        return _with_registers(skip[:, :, : 4 * count] + patches, x[:, :, count:])


def _with_registers(patches: Tensor, registers: Tensor) -> Tensor:
    """They are padded with zeros, or cut, to the patches' width."""
    if not registers.shape[2]:
        return patches
    resized = functional.pad(registers, [0, patches.shape[3] - registers.shape[3]])
    return torch.cat([patches, resized], dim=2)


class ConvEmbedding(nn.Module):
    """Two convolutions, and each filter's strongest response within a patch.

    A linear embedding must learn a colour, a shape or a motion again at each place in the patch.
    """

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        planes, count = len(stem_ages(config)) * config.channels, config.stem_filters
        self.cells = config.patch_size // FILTER_STRIDE
        self.first = nn.Conv2d(planes, count, 6, stride=4, padding=1)
        self.second = nn.Conv2d(count, 3 * count, 3, stride=2, padding=1)
        self.out = nn.Linear(3 * count, config.width)
        for layer in (self.first, self.second, self.out):
            nn.init.kaiming_normal_(layer.weight)  # or the positions would drown a small object

    def forward(self, seen: Tensor) -> Tensor:
        x = self.second(self.first(seen.flatten(2, 3).flatten(0, 1)).relu_())
        x = functional.gelu(functional.max_pool2d(x, self.cells))
        return self.out(x.flatten(2).mT.unflatten(0, seen.shape[:2]))  # type: ignore[no-any-return]


class PositionEmbedding(nn.Module):
    """Learned or sinusoidal positions, added to the patches. An axis with RoPE has none."""

    space: Tensor | None
    time: Tensor | None

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        axes = [_sinusoids(axis, config.width // 2) for axis in _coordinates(config.grid())]
        for name, scheme, waves in (
            ("space", config.space_positions, torch.cat(axes, dim=-1)),
            ("time", config.time_positions, _sinusoids(torch.arange(config.context), config.width)),
        ):
            if scheme == "learned":
                self.register_parameter(name, nn.Parameter(0.3 * torch.randn_like(waves)))
            else:
                self.register_buffer(name, None if scheme == "rotary" else waves, persistent=False)

    def forward(self, patches: Tensor, start: int) -> Tensor:
        if self.space is not None:
            patches = patches + self.space
        if self.time is not None:
            patches = patches + self.time[start : start + patches.shape[1], None]
        return patches


@dataclass(frozen=True)
class RoPE:
    """Rotary position embedding for the frames of one pass, whose layers share its tables."""

    config: PSViTConfig
    times: Tensor
    device: torch.device
    tables: dict[tuple[tuple[int, int] | None, bool], Tensor] = field(default_factory=dict)

    def rotate(self, x: Tensor, grid: tuple[int, int] | None, in_time: bool) -> Tensor:
        """Rotate (B, T, S, heads, D) by the axes that an attention spans."""
        grid = grid if self.config.space_positions == "rotary" else None
        in_time = in_time and self.config.time_positions == "rotary"
        if grid is None and not in_time:
            return x
        if (grid, in_time) not in self.tables:
            self.tables[grid, in_time] = self._table(grid, in_time)
        turn, pairs = self.tables[grid, in_time], x.unflatten(-1, (-1, 2))
        if x.element_size() <= 4 and not torch.compiler.is_compiling():
            # Few passes over memory, but complex numbers do not compile.
            turned = torch.view_as_complex(pairs.float()) * torch.view_as_complex(turn)
            return torch.view_as_real(turned).flatten(-2).to(x.dtype)
        (a, b), (cos, sin) = pairs.unbind(-1), turn.unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)

    def _table(self, grid: tuple[int, int] | None, in_time: bool) -> Tensor:
        """(T, S, heads, D/2, 2), where T or S may be 1. Each axis turns its own share of a head."""
        config, axes = self.config, [self.times[:, None]] if in_time else []
        if grid is not None:
            axes += [functional.pad(x, (0, config.registers))[None] for x in _coordinates(grid)]
        places = torch.broadcast_tensors(*axes)
        shares = [(config.head_dim // 2 + i) // len(axes) for i in range(len(axes))]
        angles = torch.cat([_angles(*axis) for axis in zip(places, shares, strict=True)], dim=-1)
        turn = torch.stack([angles.cos(), angles.sin()], dim=-1).float().to(self.device)
        return turn[:, :, None].repeat(1, 1, config.heads, 1, 1)


def _angles(places: Tensor, count: int) -> Tensor:
    """float64 keeps a long rollout's angles exact."""
    return places[..., None] * _POSITION_BASE ** -(torch.arange(count, dtype=torch.float64) / count)


def _sinusoids(places: Tensor, width: int) -> Tensor:
    angles = _angles(places, width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float()


def _coordinates(grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    patches = torch.arange(grid[0] * grid[1])
    return patches // grid[1], patches % grid[1]


@dataclass
class KVCache:
    """The last few frames of each attention's keys and values, and of the embedding's pixels."""

    frames: int = 0  # seen so far
    _streams: dict[Hashable, tuple[Tensor, int]] = field(default_factory=dict)

    def extended(self, name: Hashable, new: Tensor, past: int) -> Tensor:
        """Remember `new`, and return it after at most `past` earlier frames. Axis 1 is time."""
        buffer, end = self._streams.get(name, (new[:, :0], 0))
        kept, count = min(past, end), new.shape[1]
        if end + count > buffer.shape[1]:
            # With room for `past` more steps, the window is copied once in that many.
            roomy = new.new_empty(len(new), kept + count + past, *new.shape[2:])
            roomy[:, :kept] = buffer[:, end - kept : end]
            buffer, end = roomy, kept
        buffer[:, end : end + count] = new
        self._streams[name] = buffer, end + count
        return buffer[:, end - kept : end + count]
