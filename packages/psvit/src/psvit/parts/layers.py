"""A transformer layer, and what the layers of one pass share."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional

import psvit_kernels as kernels
from psvit.config import PSViTConfig, at_level
from psvit.parts.inputs import Conditions
from psvit.parts.positions import RoPE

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


@dataclass(frozen=True)
class Pass:
    """What the layers of one forward pass share. They fill the dicts, where there are any."""

    rope: RoPE
    cache: KVCache | None = None
    conditions: Conditions = field(default_factory=Conditions)
    paired: bool = False  # see `PSViT.forward`
    activations: dict[nn.Module, Tensor] | None = None
    weights: dict[nn.Module, Tensor] | None = None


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
        in_time = {} if span == "spatial" else {"window": config.reach}
        self.pattern: dict[str, Any] = {**in_space, **in_time}
        self.norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.heads * config.head_dim)
        self.proj = nn.Linear(config.heads * config.head_dim, config.width, bias=False)

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        config, (q, k, v) = self.config, self.projected(x, shared)
        if self.span != "spatial" and shared.cache is not None:
            k = shared.cache.extended((self, "keys"), k, config.reach - 1)
            v = shared.cache.extended((self, "values"), v, config.reach - 1)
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


@dataclass
class KVCache:
    """The last few frames of each attention's keys and values, and of the embedding's pixels."""

    frames: int = 0  # seen so far
    sums: Tensor | float = 0.0  # over all of those, of a scheme's regression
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
