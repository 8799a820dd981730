"""PSViT, a causal transformer from frames 1..T to frames 2..T+1. Its parts are in `parts/`.

Frames are (B, T, C, H, W). Tokens are (B, T, S, width): a frame's S are its patches, then its
registers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from psvit._common.errors import InputError
from psvit.config import PSViTConfig, at_level, stem_ages
from psvit.parts import inputs
from psvit.parts.inputs import Conditions, Scale
from psvit.parts.layers import KVCache, Layer, Pass
from psvit.parts.merging import Merge, NarrowingUnmerge, Unmerge, WideningMerge
from psvit.parts.motion import Course, Motion
from psvit.parts.positions import PositionEmbedding, RoPE
from psvit.parts.scheme import Scheme
from psvit.parts.sprites import Sprites
from psvit.parts.stems import ConvEmbedding, DeepConvEmbedding
from psvit.parts.stencil import Stencil, damped

_DARKEST = 1e-5  # pixels are kept this far from 0 and 1, which have no logit


class PSViT(nn.Module):
    """A next-frame predictor. Frames that are not floats of its shape raise `InputError`.

    So do actions or constant fields that it lacks or does not take. With `config.masked`, NaN in a
    field means that the value is missing.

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
        self.sprites = Sprites(config) if config.sprites else None
        self.motion = Motion(config) if config.sprites else None
        side = config.patch_size + 2 * config.stem_overlap
        values = self.motion.features if self.motion else inputs.input_planes(config) * side**2
        stem = DeepConvEmbedding if config.stem_depth else ConvEmbedding
        self.embed = stem(fine) if config.stem_filters else nn.Linear(values, fine.width)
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
        drawn = 2 * config.stencil_filters or config.channels * config.patch_size**2
        if not config.sprites:
            self.head = nn.Linear(fine.width, drawn)
        self.skip_gain = nn.Parameter(torch.ones_like(self.std)) if config.pixel_skip else None
        stencil = Scheme if config.output == "linear" else Stencil
        self.stencil: Scheme | Stencil | None = stencil(config) if config.stencil_filters else None
        if config.actions:
            self.action_scale = Scale(config.actions)
            self.embed_actions = nn.Linear(inputs.ACTION_AGES * config.actions, fine.width)
        if config.constants:
            self.constant_scale = Scale(len(config.constants))

    def forward(
        self,
        frames: Tensor | Course,
        *,
        actions: Tensor | None = None,
        constants: Tensor | None = None,
        logits: bool = False,
        start: int = 0,
        paired: bool = False,
    ) -> Tensor:
        """Return the next frame at each step, as (B, T - start, C, H, W).

        Args:
            frames: (B, T, C, H, W), as pixels from 0 to 1 or as float fields. A `Course` is for
                the training of sprites alone.
            actions: (B, T, A), if the model takes them. Action t leads from frame t to the next.
            constants: (B, K, H, W), if the model takes constant fields.
            logits: Leave out the final sigmoid.
            start: Leave out the steps before this one, which saves their cost.
            paired: For training a stencil on fields. Clips 2i and 2i + 1 are parts of one clip, and
                each is predicted with the physics that is fitted to the other.
        """
        if isinstance(frames, Course):
            batch, given = frames.paths.shape[:2]
            told = self._conditions(batch, given - 1 + frames.steps, actions, constants)
            return self._places(frames, told)
        clips, context = self._checked(frames), self.config.context
        told = self._conditions(len(clips), clips.shape[1], actions, constants)

        def run(first: int, end: int, start: int = 0) -> Tensor:
            window = clips[:, first:end]
            shared = replace(self._pass(window, told.during(first, end)), paired=paired)
            return self._run(window, shared, start)

        count = clips.shape[1]
        if self.config.sprites:  # they are found anew for each step, or it would see later frames
            ends = range(1, count + 1)[start:]
            raw = torch.cat([run(max(0, end - context), end, -1) for end in ends], dim=1)
        elif self._fits(count):
            raw = run(0, count, start)
        else:
            rest = (run(end - context, end)[:, -1:] for end in range(context + 1, count + 1))
            raw = torch.cat([run(0, context), *rest], dim=1)[:, start:]
        return raw if logits else self._activated(raw)

    @torch.no_grad()
    def rollout(
        self,
        context: Tensor,
        steps: int,
        *,
        actions: Tensor | None = None,
        constants: Tensor | None = None,
        cache: bool = True,
        feedback: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the next frames, as (B, steps, C, H, W), feeding each one back in.

        With `config.masked`, a cell that is missing in all of the context stays NaN. For
        footage, `train` may set `stencil.damping` below 1, so that the frames come to rest. A
        stencil keeps fields from straying far beyond the range of its training and the context.

        Args:
            context: The frames to continue, (B, T, C, H, W).
            steps: How many new frames to predict.
            actions: (B, T - 1 + steps, A), if the model takes them: those between the frames of
                the context, then the one that leads to each new frame. One more is ignored.
            constants: (B, K, H, W), if the model takes constant fields.
            cache: Use the KV cache. Without it, each step runs the whole history again.
            feedback: Maps each new (B, C, H, W) to what is fed in. What is returned is unchanged.
        """
        if steps < 0:
            raise InputError(f"steps must be 0 or more, not {steps}.")
        context = self._checked(context)
        batch, given, *shape = context.shape
        told = self._conditions(batch, given - 1 + steps, actions, constants)
        if self.config.sprites and self.sprites:
            return self.sprites.rollout(context, steps, told, self._places, feedback)
        history = torch.cat([context, context.new_empty(batch, steps, *shape)], dim=1)
        predicted = history[:, given:] if feedback is None else history[:, given:].clone()
        missing = context.isnan().all(dim=1) if self.config.masked else None
        memory, limits = KVCache() if cache else None, None
        if isinstance(self.stencil, Scheme):
            limits = self.stencil.limits((context - self.mean) / self.std, steps)
            limits = limits * self.std + self.mean
        for length in range(given, given + steps):
            if not self._fits(length):
                first, memory = length - self.config.context, None
            else:
                first = memory.frames if memory else 0
            frames = history[:, first:length]
            shared = self._pass(frames, told.during(first, length), memory)
            frame = self._activated(self._run(frames, shared, -1)[:, 0])
            if isinstance(self.stencil, Scheme) and limits is not None:
                frame = self.stencil.clamped(frame, limits[:, :, length - given])
            frame = frame if missing is None else frame.masked_fill(missing, torch.nan)
            predicted[:, length - given] = frame
            if feedback is not None and length + 1 < given + steps:
                history[:, length] = feedback(frame)
        if isinstance(self.stencil, Stencil):
            rates = float(self.stencil.damping), float(self.stencil.fading)
            return damped(context[:, -self.config.context :], predicted, *rates)
        return predicted

    def trace(
        self,
        frames: Tensor,
        *,
        actions: Tensor | None = None,
        constants: Tensor | None = None,
        attention: bool = True,
    ) -> Trace:
        """Return a forward pass with each layer's output and attention weights.

        Args:
            frames: (B, T, C, H, W). Without RoPE in time, T may be `context` at most.
            actions: As for `forward`.
            constants: As for `forward`.
            attention: Keep the attention weights, which can be large.
        """
        frames = self._checked(frames)
        if not self._fits(frames.shape[1]):
            raise InputError(f"This model's time positions cover {self.config.context} frames.")
        told = self._conditions(len(frames), frames.shape[1], actions, constants)
        shared = replace(
            self._pass(frames, told), activations={}, weights={} if attention else None
        )
        prediction, names = self._activated(self._run(frames, shared)), module_names(self)
        activations = {names[module]: x for module, x in (shared.activations or {}).items()}
        weights = {names[module]: x for module, x in (shared.weights or {}).items()}
        return Trace(prediction, activations, weights)

    @torch.no_grad()
    def adapt_to(
        self, frames: Tensor, *, actions: Tensor | None = None, constants: Tensor | None = None
    ) -> None:
        """Before training: normalise the inputs, and start the output at the data's mean.

        With `stencil_filters` or `pixel_skip`, it starts as a copy of the last frame. Each layer
        also starts as the identity, from which short runs learn faster.

        Args:
            frames: As for `scale_to`.
            actions: As for `scale_to`.
            constants: As for `scale_to`.
        """
        for name, weight in self.named_parameters():
            if name.endswith("proj.weight"):
                weight.zero_()
        self.scale_to(frames, actions=actions, constants=constants)
        if self.sprites:
            return
        if self.config.pixel_skip or self.stencil:
            self.head.weight.zero_()
        if isinstance(self.stencil, Stencil):  # which then starts as a linear scheme
            self.stencil.gate.weight.zero_()
            self.stencil.gate.bias.zero_()
        if self.config.pixel_skip or self.stencil or self.config.output == "linear":
            self.head.bias.zero_()
        else:
            start = self.mean.flatten().logit(eps=1e-3)
            self.head.bias.copy_(start.repeat_interleave(self.config.patch_size**2))

    @torch.no_grad()
    def scale_to(
        self, frames: Tensor, *, actions: Tensor | None = None, constants: Tensor | None = None
    ) -> None:
        """Set the means and spreads that normalise the inputs, and leave the weights alone.

        Args:
            frames: A sample of the data, (..., C, H, W). With `stencil_filters` or `sprites`, it
                must be clips, (..., T, C, H, W).
            actions: A sample of the actions, (..., A), if the model takes them.
            constants: A sample of the constant fields, (N, K, H, W), if the model takes them.
        """
        (mean, std), is_pixels = inputs.moments(frames, -3), self.config.output == "sigmoid"
        self.mean[:, 0, 0] = mean
        self.std[:, 0, 0] = std.clamp(min=0.25) if is_pixels else std.where(std > 0, 1)
        clips = frames.reshape(-1, *frames.shape[-4:]).to(self.mean)
        if self.config.stencil_filters and self.stencil:
            self.stencil.fit((clips - self.mean) / self.std)
        if self.config.sprites and self.sprites and self.motion:
            self.motion.fit(self.sprites.fit(clips).paths)
        if self.config.actions and actions is not None:
            self.action_scale.fit(actions.flatten(0, -2))
        if self.config.constants and constants is not None:
            self.constant_scale.fit(constants)

    def _run(self, frames: Tensor, shared: Pass, start: int = 0) -> Tensor:
        """Embed the patches, take them through the layers, and draw frames."""
        if self.sprites:
            return self._sprite_steps(frames, shared, start)
        config, planes = self.config, self._planes(frames, shared)
        local = 2 * config.merges * config.local_layers * config.local_attention
        receptive_field = (config.global_layers + local) * (config.reach - 1)
        remembers_all = isinstance(self.stencil, Scheme)
        if not (shared.cache or remembers_all) and (unseen := start - receptive_field) > 0:
            planes, start = planes[:, unseen:], start - unseen
            shared = self._pass(planes, shared.conditions.during(unseen))
        x = self.embed(planes if config.stem_filters else inputs.patches(planes, config))
        features: tuple[Tensor, ...] = ()
        if isinstance(self.stencil, Stencil):
            features = self.stencil.features(planes)
            x = x + self.stencil.summary(*features)
        elif isinstance(self.stencil, Scheme):  # whose fit needs the steps before `start` too
            change: Tensor = self.stencil(planes, self.head(self._transformed(x, shared)), shared)
            return ((self._base(planes) + change) * self.std + self.mean)[:, start:]
        tokens = self.head(self._transformed(x, shared, start))
        if start:  # even a slice of everything costs a copy in the backward pass
            planes, features = planes[:, start:], tuple(one[:, start:] for one in features)
        return self._drawn(tokens, planes, features)

    def _transformed(self, x: Tensor, shared: Pass, start: int = 0) -> Tensor:
        """The U-Net: down, through the middle and up."""
        if (actions := shared.conditions.actions) is not None:
            x = x + self.embed_actions(actions)[:, :, None]
        x = self.positions(x.to(self.mean.dtype), shared.cache.frames if shared.cache else 0)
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
            shared.cache.frames += x.shape[1]
        return self.norm(x[:, start:, :patches])  # type: ignore[no-any-return]

    def _places(self, course: Course, told: Conditions, shared: Pass | None = None) -> Tensor:
        """Where the sprites go, (B, steps, K, 2). Half precision is too coarse for a place."""
        assert self.motion
        paths = course.paths.to(self.mean.dtype)
        shared = shared or self._pass(paths, told.during(0, paths.shape[1]))
        with torch.autocast(paths.device.type, enabled=False):
            tokens = self._transformed(self.embed(self.motion.read(paths)), shared)
            return self.motion(tokens, course._replace(paths=paths), told.actions)  # type: ignore[no-any-return]

    def _sprite_steps(self, frames: Tensor, shared: Pass, start: int) -> Tensor:
        assert self.sprites
        scene = self.sprites.find(frames)
        lasts = torch.arange(frames.shape[1], device=frames.device)[start:].expand(len(frames), -1)
        places = self._places(Course(scene.paths, lasts, 1), shared.conditions, shared)
        return self.sprites.draw(scene, places).logit(eps=_DARKEST).to(frames)

    def _planes(self, frames: Tensor, shared: Pass) -> Tensor:
        """(B, T, P, H, W), as `inputs.input_planes` lists them. What is missing reads as 0."""
        seen = self._with_past((frames - self.mean).div_(self.std), shared.cache)
        planes = [(self.stencil.as_changes(seen) if self.stencil else seen).flatten(2, 3)]
        if self.config.masked:
            planes = [planes[0].nan_to_num(0, torch.inf, -torch.inf), frames.isnan().to(frames)]
        if (constants := shared.conditions.constants) is not None:
            planes.append(constants[:, None].expand(-1, frames.shape[1], -1, -1, -1))
        return torch.cat(planes, dim=2) if len(planes) > 1 else planes[0]

    def _base(self, planes: Tensor) -> Tensor:
        """The normalised frame that a change is added to."""
        config = self.config
        age = 0 if config.stem_lag else config.stem_frames - 1
        return planes[:, :, age * config.channels : (age + 1) * config.channels]

    def _drawn(self, tokens: Tensor, planes: Tensor, features: tuple[Tensor, ...]) -> Tensor:
        """The next frames: logits of pixels, or fields in their own units."""
        base, is_pixels = self._base(planes), self.config.output == "sigmoid"
        if self.stencil:
            frames: Tensor = (base + self.stencil(*features, tokens)) * self.std + self.mean
            return frames.logit(eps=_DARKEST)
        raw = self._unpatchify(tokens).to(planes.dtype)
        if self.skip_gain is not None:
            base = (base * self.std + self.mean).logit(eps=0.01) if is_pixels else base
            raw = raw + self.skip_gain * base
        return raw if is_pixels else raw * self.std + self.mean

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

    def _pass(self, frames: Tensor, told: Conditions, cache: KVCache | None = None) -> Pass:
        times = torch.arange(frames.shape[1]) + (cache.frames if cache else 0)
        return Pass(RoPE(self.config, times, frames.device), cache, told)

    def _conditions(
        self, batch: int, steps: int, actions: Tensor | None, constants: Tensor | None
    ) -> Conditions:
        config = self.config
        shapes = ((batch, count, config.actions) for count in (steps, steps + 1))
        inputs.check_given("actions", actions, *shapes)
        inputs.check_given("constants", constants, (batch, len(config.constants), *config.size))
        if actions is not None and steps:
            actions = inputs.with_earlier(self.action_scale(actions[:, :steps].mT).mT)
        if constants is not None:
            constants = self.constant_scale(constants).nan_to_num()
        return Conditions(actions, constants)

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


def module_names(model: PSViT) -> dict[nn.Module, str]:
    """As a trace has them, such as middle.0.time."""
    return {module: name.replace(".parts", "") for name, module in model.named_modules()}
