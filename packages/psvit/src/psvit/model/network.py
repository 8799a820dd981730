"""PSViT: a causal transformer from frames 1..T to frames 2..T+1.

B batch    T frames    C channels    H, W pixels    S tokens of a frame
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from psvit._common.errors import InputError
from psvit.model.cache import Cache
from psvit.model.config import PSViTConfig, at_level, stem_ages
from psvit.model.layers import Layer, Pass
from psvit.model.merging import Merge, NarrowingUnmerge, Unmerge, WideningMerge
from psvit.model.pooling import PooledFilters
from psvit.model.positions import AddedPositions, Rotations


@dataclass(frozen=True)
class Trace:
    """A pass with its insides, by module name, in the order that they ran."""

    prediction: Tensor
    activations: dict[str, Tensor]  # (B, T, S, width): the embedding, then each layer's output
    attention: dict[str, Tensor]  # in the shapes of psvit_kernels' weight functions


class PSViT(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        self.config, self.checkpointing = config, False
        levels, reach = range(config.merges), config.patch_size + 2 * config.stem_overlap
        self.register_buffer("mean", torch.zeros(config.channels, 1, 1))
        self.register_buffer("std", torch.ones(config.channels, 1, 1))
        values = len(stem_ages(config)) * config.channels * reach**2
        fine = at_level(config, 0)
        merge, unmerge = (
            (WideningMerge, NarrowingUnmerge) if config.patch_width else (Merge, Unmerge)
        )
        self.embed = PooledFilters(fine) if config.stem_filters else nn.Linear(values, fine.width)
        self.positions = AddedPositions(fine)
        registers = 0.3 * torch.randn(config.registers, fine.width)
        self.registers = nn.Parameter(registers) if config.registers else None
        self.down = nn.ModuleList(self._block(level, config.local_layers) for level in levels)
        self.merges = nn.ModuleList(merge(config, level) for level in levels)
        self.middle = self._block(config.merges, config.global_layers)
        self.unmerges = nn.ModuleList(unmerge(config, level) for level in levels)
        self.up = nn.ModuleList(self._block(level, config.local_layers) for level in levels)
        self.norm = nn.LayerNorm(fine.width)
        self.head = nn.Linear(fine.width, config.channels * config.patch_size**2)
        gains = torch.ones(config.channels, 1, 1)
        self.skip_gain = nn.Parameter(gains) if config.pixel_skip else None

    def forward(self, frames: Tensor, *, logits: bool = False, start: int = 0) -> Tensor:
        """(B, T, C, H, W) to the next frame at each step.

        `logits` leaves out the sigmoid, and `start` the steps before it, which saves their cost.
        """
        frames, context = self._checked(frames), self.config.context
        if self._fits(frames.shape[1]):
            raw = self._run(frames, self._pass(frames), start)
        else:
            windows = [
                frames[:, end - context : end] for end in range(context, frames.shape[1] + 1)
            ]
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
        """Continue (B, T, C, H, W) by `steps` frames, feeding each back in. Returns the new ones.

        `cache=False` gives the same frames by running the whole history at each step. `feedback`
        maps each new (B, C, H, W) to what is fed in; the frames returned are the model's own.
        """
        if steps < 0:
            raise InputError(f"steps must be 0 or more, not {steps}.")
        context = self._checked(context)
        given = context.shape[1]
        history = torch.cat(
            [context, context.new_empty(len(context), steps, *context.shape[2:])], 1
        )
        predicted = history[:, given:] if feedback is None else history[:, given:].clone()
        memory = Cache() if cache else None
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
        frames = self._checked(frames)
        if not self._fits(frames.shape[1]):
            raise InputError(f"This model's time positions cover {self.config.context} frames.")
        activations: dict[nn.Module, Tensor] = {}
        weights: dict[nn.Module, Tensor] = {}
        shared = replace(self._pass(frames), activations=activations)
        raw = self._run(frames, replace(shared, weights=weights if attention else None))
        names = traced_names(self)
        return Trace(
            self._activated(raw),
            {names[module]: value for module, value in activations.items()},
            {names[module]: value for module, value in weights.items()},
        )

    def _activated(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.config.output == "sigmoid" else logits

    @torch.no_grad()
    def adapt_to(self, frames: Tensor) -> None:
        """Before training: scale the inputs by a sample's, and start the output at its mean.

        Each layer also starts as the identity, from which short runs learn faster.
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
        """Take each channel's mean and spread from a sample, and leave the weights alone."""
        values = frames.movedim(-3, 0).flatten(1).double()
        std, is_pixels = values.std(dim=1), self.config.output == "sigmoid"
        self.mean[:, 0, 0] = values.mean(dim=1)
        self.std[:, 0, 0] = std.clamp(min=0.25) if is_pixels else std.where(std > 0, 1)

    def _block(self, level: int, layers: int) -> nn.ModuleList:
        return nn.ModuleList(Layer(self.config, level) for _ in range(layers))

    def _fits(self, frames: int) -> bool:
        """Added time positions end where the trained window does."""
        return self.config.time_positions == "rotary" or frames <= self.config.context

    def _reach(self) -> int:
        """How many steps back a token can still sway an output."""
        config = self.config
        local = 2 * config.merges * config.local_layers * config.local_attention
        return (config.global_layers + local) * (config.context - 1)

    def _pass(self, frames: Tensor, cache: Cache | None = None) -> Pass:
        start = cache.frames if cache else 0
        return Pass(Rotations(self.config, start, frames.shape[1], frames.device), cache)

    def _run(self, frames: Tensor, shared: Pass, start: int = 0) -> Tensor:
        seen = self._with_past((frames - self.mean) / self.std, shared.cache)
        if shared.cache is None and (unseen := start - self._reach()) > 0:
            seen, start = seen[:, unseen:], start - unseen
            shared = self._pass(seen)
        x = self.embed(seen if self.config.stem_filters else self._patches(seen)).to(frames.dtype)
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
        for level in reversed(range(self.config.merges)):
            x = self._through(self.up[level], self.unmerges[level](x, skips[level]), shared)
        if shared.cache:
            shared.cache.frames += frames.shape[1]
        raw = self._frames(self.head(self.norm(x[:, start:, :patches]))).to(frames.dtype)
        if self.skip_gain is not None:
            base = seen[:, start:, 0 if self.config.stem_lag else -1]
            if self.config.output == "sigmoid":
                base = (base * self.std + self.mean).logit(eps=0.01)
            raw = raw + self.skip_gain * base
        return raw if self.config.output == "sigmoid" else raw * self.std + self.mean

    def _through(self, block: nn.Module, x: Tensor, shared: Pass) -> Tensor:
        saving = self.checkpointing and torch.is_grad_enabled() and shared.cache is None

        def afresh(layer: nn.Module, x: Tensor) -> Tensor:
            # A compiled layer that finds its tables made is another graph than the one it redoes.
            return layer(x, replace(shared, rotations=shared.rotations.fresh()))  # type: ignore[no-any-return]

        for layer in block.children():
            x = checkpoint(afresh, layer, x, use_reentrant=False) if saving else layer(x, shared)
        return x

    def _with_past(self, frames: Tensor, cache: Cache | None) -> Tensor:
        """(B, T, ages, C, H, W). The first frame stands in for those before it."""
        ages, count = stem_ages(self.config), frames.shape[1]
        if not (past := max(ages)):
            return frames[:, :, None]
        if cache:
            frames = cache.extended("pixels", frames, past)
        if missing := count + past - frames.shape[1]:
            frames = torch.cat([frames[:, :1].expand(-1, missing, -1, -1, -1), frames], dim=1)
        return torch.stack([frames[:, past - age : past - age + count] for age in ages], dim=2)

    def _patches(self, seen: Tensor) -> Tensor:
        """(B, T, S, values)."""
        overlap, step = self.config.stem_overlap, self.config.patch_size
        seen = nn.functional.pad(seen, [overlap] * 4) if overlap else seen
        patches = seen.unfold(4, step + 2 * overlap, step).unfold(5, step + 2 * overlap, step)
        return patches.permute(0, 1, 4, 5, 2, 3, 6, 7).flatten(4).flatten(2, 3)

    def _frames(self, patches: Tensor) -> Tensor:
        config, side = self.config, self.config.patch_size
        tiles = patches.reshape(*patches.shape[:2], *config.grid(), config.channels, side, side)
        return tiles.permute(0, 1, 4, 2, 5, 3, 6).reshape(*tiles.shape[:2], -1, *config.size)

    def _checked(self, frames: Tensor) -> Tensor:
        expected = (self.config.channels, *self.config.size)
        if frames.ndim != 5 or frames.shape[2:] != expected or 0 in frames.shape:
            raise InputError(
                f"Expected frames of shape (B, T, {', '.join(map(str, expected))}), "
                f"got {tuple(frames.shape)}."
            )
        if not frames.is_floating_point():
            raise InputError(f"Expected floats, got {frames.dtype}. Divide pixels by 255.")
        return frames.to(self.mean.dtype)


def traced_names(model: PSViT) -> dict[nn.Module, str]:
    return {module: name.replace(".parts", "") for name, module in model.named_modules()}
