"""The layers. Tokens are (B, T, S, W): batch, frames, patches then registers, width."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

import psvit_kernels as kernels
from psvit.model.cache import Cache
from psvit.model.config import PSViTConfig, at_level
from psvit.model.positions import Rotations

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
    """What the layers of one forward pass share. The dicts, where given, are filled by module."""

    rotations: Rotations
    cache: Cache | None = None
    activations: dict[nn.Module, Tensor] | None = None
    weights: dict[nn.Module, Tensor] | None = None


class Attention(nn.Module):
    def __init__(
        self, config: PSViTConfig, span: Span, grid: tuple[int, int], radius: int | None
    ) -> None:
        super().__init__()
        self.config, self.span = config, span
        self.pattern: dict[str, Any] = (
            {} if span == "temporal" else {"grid": grid, "radius": radius}
        )
        if span != "spatial":
            self.pattern["window"] = config.context
        inner = config.heads * config.head_dim
        self.norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * inner)
        self.proj = nn.Linear(inner, config.width, bias=False)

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
        q, k = (shared.rotations.apply(part, grid=grid, time=in_time) for part in (q, k))
        return q, k, v

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        return _WEIGHTS[self.span](q, k, **self.pattern)  # type: ignore[no-any-return]


class FeedForward(nn.Module):
    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, config.ffn_dim)
        self.proj = nn.Linear(config.ffn_dim, config.width, bias=False)

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        return self.proj(nn.functional.gelu(self.up(self.norm(x))))  # type: ignore[no-any-return]


class Layer(nn.Module):
    """Spatial attention, FFN, causal temporal attention, FFN: each pre-norm and residual."""

    def __init__(self, config: PSViTConfig, level: int) -> None:
        super().__init__()
        config = at_level(config, level)
        grid, is_global = config.grid(level), level == config.merges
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
            self.parts[name] = Attention(config, span, grid, reach)
            if config.ffns == 2 or name == attentions[-1][0]:
                self.parts[f"{name}_ffn"] = FeedForward(config)

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        for part in self.parts.values():
            change = part(x, shared)
            if self.dropout:
                change = nn.functional.dropout(change, self.dropout, self.training)
            x = x + change
        if shared.activations is not None:
            shared.activations[self] = x
        return x
