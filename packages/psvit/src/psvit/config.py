"""The settings of a model and of its training, and their checks."""

import dataclasses
import math
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from psvit._common.errors import InputError, check_choice
from psvit.presets import MODELS, RECIPES

Positions = Literal["learned", "sinusoidal", "rotary"]
Loss = Literal["cross-entropy", "mse", "l1", "ssim", "ms-ssim"]
BUDGETS = ("steps", "minutes", "epochs")

# Any other number must be above 0.
_LIMITS: Mapping[str, tuple[float, float]] = {
    **dict.fromkeys(("local_layers", "registers", "radius", "workers"), (0, math.inf)),
    **dict.fromkeys(("stem_overlap", "stem_lag", "stem_filters"), (0, math.inf)),
    "stem_depth": (0, 8),
    **dict.fromkeys(("stencil_filters", "actions", "sprites"), (0, math.inf)),
    **dict.fromkeys(("weight_decay", "extra_frames", "rollout_frames"), (0, math.inf)),
    **dict.fromkeys(("noise_share", "self_feeding", "self_feeding_from"), (0, 1)),
    "dropout": (0, 0.99),
    "merges": (0, 8),
    "loss_power": (0.05, 1),
    "seed": (0, 2**32 - 1),
}
_NEED_PATCHES: tuple[str, ...] = ("merges", "constants", "pixel_skip", "stencil_filters")
_NEED_PATCHES += ("stem_overlap", "stem_lag", "stem_filters")
_TYPE_NAMES: dict[Any, str] = {int: "a whole number", float: "a number", bool: "true or false"}
_TYPE_NAMES[tuple[str, ...]] = "a list of names"
_TYPE_NAMES[tuple[float, ...]] = "two sides, each as its first and last coordinate and its cells"


@dataclass(frozen=True, kw_only=True)
class PSViTConfig:
    """The shape of a model. The defaults are the `small` preset; bad values raise `InputError`.

    Attributes:
        image_size: A side, or (height, width), in multiples of `patch_size * 2**merges`.
        channels: 1 for grey, 3 for RGB, or any number for float fields.
        output: `sigmoid` for pixels from 0 to 1, or `linear` for float fields.
        fields: The channels' names, if they have any.
        units: Their units, if any are known.
        time_step: The time between two frames of fields, if known. In seconds, if it has a unit.
        extent: The first and last coordinates of the data's rows, and their number. Then the same
            of its columns. Empty if the data has no coordinates.
        crop: Crop data of another shape about its centre. If false, it is stretched or padded.
        constants: The names of the constant fields that the model is given, such as a depth.
        actions: How many numbers an action has, or 0 for a model that takes none.
        masked: Fields may have missing values, as NaN.
        periodic: The axes that wrap around. `x` runs along a row.
        context: How many frames a rollout is given.
        window: How many frames each temporal attention sees. By default the context.
        patch_size: The side of a patch, in pixels.
        width: The width of a token.
        patch_width: If given, the width before any merge, which grows evenly to `width`.
        heads: The number of heads in each attention.
        head_dim: The width of a head.
        ffn_dim: The hidden width of a feed-forward network (FFN).
        merges: The depth of the U-Net: how many times 2x2 patches are merged into one.
        local_layers: The number of layers before each merge, and after each unmerge.
        local_attention: If false, a local layer is one FFN.
        global_layers: The number of layers after the last merge.
        radius: How far local attention reaches. 1 is 3x3 patches.
        registers: The number of learned register tokens in each frame.
        layout: Global or local attention in space, then the same patch or its neighbours in time.
        order: Which attention comes first in a layer. `joint` makes the two into one.
        ffns: 2 puts an FFN after each attention, and 1 after the last alone.
        space_positions: The position embedding in space. `rotary` is RoPE.
        time_positions: The same in time. Only RoPE keeps its KV cache beyond `context`.
        stem_frames: How many frames the patch embedding sees.
        stem_overlap: How many pixels beyond the patch it sees, unless `stem_filters` is set.
        stem_lag: If above 0, it also sees the frame this far back.
        stem_filters: If above 0, it is max-pooled convolutions that start with this many filters.
        stem_depth: If above 0, this many convolutions follow the first, each pooled 2x2 and with
            twice the filters. A token then keeps where in its patch things are.
        pixel_skip: Add the last frame, or the one `stem_lag` back, to the output.
        stencil_filters: If above 0, the output is the last frame plus a change, which is a sum of
            this many filters of the last `stem_frames`, weighted anew at each pixel. For fields
            it is a network of this width.
        stencil_radius: How many pixels those filters reach.
        sprites: If above 0, a frame's tokens are up to this many rigid objects on a still
            background, and no patches. The model predicts their places, and draws them there.
        dropout: The dropout rate on the output of each attention and FFN.
        backend: The backend of `psvit_kernels` that computes attention and merges.
    """

    image_size: int | tuple[int, int] = 128
    channels: int = 3
    output: Literal["sigmoid", "linear"] = "sigmoid"
    fields: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    time_step: float | None = None
    extent: tuple[float, ...] = ()
    crop: bool = True
    constants: tuple[str, ...] = ()
    actions: int = 0
    masked: bool = False
    periodic: Literal["none", "x", "y", "xy"] = "none"
    context: int = 12
    window: int | None = None
    patch_size: int = 8
    width: int = 512
    patch_width: int | None = None
    heads: int = 12
    head_dim: int = 64
    ffn_dim: int = 2048
    merges: int = 2
    local_layers: int = 2
    local_attention: bool = True
    global_layers: int = 8
    radius: int = 1
    registers: int = 4
    layout: Literal["GS+T", "GS+LT", "LS+LT"] = "GS+T"
    order: Literal["space-first", "time-first", "joint"] = "space-first"
    ffns: Literal[1, 2] = 2
    space_positions: Positions = "learned"
    time_positions: Positions = "rotary"
    stem_frames: int = 1
    stem_overlap: int = 0
    stem_lag: int = 0
    stem_filters: int = 0
    stem_depth: int = 0
    pixel_skip: bool = False
    stencil_filters: int = 0
    stencil_radius: int = 2
    sprites: int = 0
    dropout: float = 0.0
    backend: Literal["auto", "triton", "torch", "reference"] = "auto"

    def __post_init__(self) -> None:
        if isinstance(self.image_size, int | list):
            object.__setattr__(self, "image_size", tuple(self.size))
        for name in ("fields", "units", "extent", "constants"):
            if isinstance(names := getattr(self, name), list):
                object.__setattr__(self, name, tuple(names))
        _check_fields(self)
        step = self.patch_size << self.merges
        if any(side % step for side in self.size):
            raise InputError(
                f"Frames of {self.size[0]}x{self.size[1]} do not divide into patches of "
                f"{self.patch_size} merged {self.merges} times. Use multiples of {step}."
            )
        if self.stem_depth and not self.stem_filters:
            raise InputError("stem_depth needs stem_filters. Set both, or neither.")
        if self.stem_filters and self.patch_size % stem_stride(self):
            raise InputError(
                f"stem_filters needs a patch_size that is a multiple of {stem_stride(self)}, not "
                f"{self.patch_size}. Change it, or set stem_filters=0."
            )
        if self.head_dim % 2 or self.head_dim < 8 or self.width % 4:
            raise InputError("head_dim must be even and at least 8, and width a multiple of 4.")
        if self.patch_width and (self.patch_width % 4 or self.patch_width > self.width):
            raise InputError(
                f"patch_width must be a multiple of 4 and at most the width, {self.width}, "
                f"not {self.patch_width}."
            )
        if self.fields and len(self.fields) != self.channels:
            raise InputError(f"{self.channels} channels cannot have the names {self.fields}.")
        if self.masked and self.output != "linear":
            raise InputError("Only float fields can be masked. Set masked=false for pixels.")
        if self.reach != self.context and self.time_positions != "rotary":
            raise InputError("A window other than the context needs time_positions=rotary.")
        if self.stencil_filters and (self.pixel_skip or self.stem_lag):
            raise InputError("pixel_skip and stem_lag need stencil_filters=0.")
        if self.sprites:
            self._check_sprites()
        stencil_reach = self.stencil_filters and self.stencil_radius + (self.output == "linear")
        if max(self.stem_overlap, stencil_reach) > min(self.size):
            raise InputError("stem_overlap or stencil_radius reaches past a frame. Lower it.")

    def _check_sprites(self) -> None:
        unsuited = [name for name in _NEED_PATCHES if getattr(self, name)]
        unsuited += ["output=linear"] * (self.output == "linear")
        unsuited += ["periodic"] * (self.periodic != "none")
        unsuited += ["time_positions=rotary"] * (self.time_positions == "rotary")
        unsuited += ["stem_frames=1"] * (self.stem_frames == 1)
        if unsuited:
            raise InputError(
                f"sprites cannot go with {', '.join(unsuited)}. Start from the sprites preset, "
                "which is for pixels, or choose another."
            )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Return a preset's shape. An unknown name or a bad value raises `InputError`.

        Args:
            name: One that `train` takes as `preset`, other than `auto`.
            **changes: Fields to set in place of the preset's.
        """
        check_choice("preset", name, MODELS)
        check_names(changes, "model setting", cls)
        return cls(**{**MODELS[name], **changes})

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of a frame."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    @property
    def reach(self) -> int:
        """How many frames each temporal attention sees."""
        return self.window or self.context

    def grid(self, level: int = 0) -> tuple[int, int]:
        """Return the rows and columns of patches. Sprites stand in one row.

        Args:
            level: After this many merges.
        """
        side = self.patch_size << level
        return (1, self.sprites) if self.sprites else (self.size[0] // side, self.size[1] // side)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model is trained. Give exactly one budget; bad values raise `InputError`.

    Attributes:
        steps: The budget, in optimiser steps.
        minutes: Or in minutes, which a short timing turns into steps once.
        epochs: Or in passes over the data.
        seed: Decides the first weights, the order of examples, the noise and the dropout.
        loss: By default `cross-entropy` for pixels and `mse` for float fields.
        loss_power: Each frame's loss is raised to this. Below 1, easy frames count for more.
        optimiser: `muon` trains the matrices with Muon and the rest with Adam.
        learning_rate: The peak rate. By default 30 / steps, kept within 0.001 to 0.01.
        weight_decay: It applies to the matrices alone.
        schedule: `linear` warms up, and then falls to zero.
        batch_size: The number of clips in a step, over all processes.
        extra_frames: Training clips run this far past the context, where time has RoPE.
        noise: The input noise. `wear` blurs and fades what moves, and `patches` is Gaussian.
        noise_share: The share of clips (`wear`) or of patches (`patches`) that get it.
        self_feeding: Scheduled sampling: the share of late steps fed the model's own rollout.
        self_feeding_from: The share of the run that passes before those steps begin.
        rollout_frames: What `extra_frames` is in those steps.
        damping: With the `video` preset, let validation choose how soon a rollout comes to rest.
        validations: How many times to validate. By default once in 500 steps, and ten at most.
        precision: `auto` is bf16 where the hardware has it, and otherwise fp32.
        accumulation: Gradient accumulation: the number of parts to cut a batch into.
        activation_checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Compile each layer with `torch.compile`.
        workers: Data loader processes. `train` uses up to 4 on a GPU or with much video.
    """

    steps: int | None = None
    minutes: float | None = None
    epochs: float | None = None
    seed: int = 0
    loss: Loss | None = None
    loss_power: float = 0.35
    optimiser: Literal["muon", "adamw", "adam"] = "muon"
    learning_rate: float | None = None
    weight_decay: float = 0.05
    schedule: Literal["linear", "constant"] = "linear"
    batch_size: int = 8
    extra_frames: int = 4
    noise: Literal["wear", "patches", "none"] = "wear"
    noise_share: float = 0.5
    self_feeding: float = 0.25
    self_feeding_from: float = 0.5
    rollout_frames: int = 4
    damping: bool = True
    validations: int | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    accumulation: int = 1
    activation_checkpointing: bool = False
    compile: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        _check_fields(self)
        if sum(getattr(self, name) is not None for name in BUDGETS) != 1:
            raise InputError("Give one of steps, minutes and epochs.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Return a preset's recipe. An unknown name or a bad value raises `InputError`.

        Args:
            name: One that `train` takes as `preset`, other than `auto`.
            **changes: Fields to set in place of the preset's. Any budget replaces its own.
        """
        check_choice("preset", name, RECIPES)
        check_names(changes, "training setting", cls)
        settings = dict(RECIPES[name])
        if any(changes.get(budget) is not None for budget in BUDGETS):
            settings |= dict.fromkeys(BUDGETS)
        return cls(**settings | changes)


def at_level(config: PSViTConfig, level: int) -> PSViTConfig:
    """With the widths that tokens and FFNs have after `level` merges."""
    if config.patch_width is None or level == config.merges:
        return config
    width = config.patch_width + (config.width - config.patch_width) * level // config.merges
    width -= width % 4
    ffn_dim = max(1, config.ffn_dim * width // config.width)
    return replace(config, width=width, ffn_dim=ffn_dim, patch_width=None)


def stem_stride(config: PSViTConfig) -> int:
    """The pixels between two outputs of the embedding's last convolution."""
    return 4 << max(config.stem_depth, 1)


def stem_ages(config: PSViTConfig) -> list[int]:
    """How far back each frame is that the embedding sees."""
    return [*[config.stem_lag] * bool(config.stem_lag), *reversed(range(config.stem_frames))]


def grid_of(config: PSViTConfig, tokens: int) -> tuple[int, int]:
    """The grid of the level whose frames have this many tokens, with the registers."""
    grids = map(config.grid, range(config.merges + 1))
    return next(grid for grid in grids if math.prod(grid) + config.registers == tokens)


def check_names(given: Iterable[str], label: str, *kinds: type) -> None:
    for name in given:
        check_choice(label, name, (f.name for kind in kinds for f in dataclasses.fields(kind)))


def _check_fields(settings: Any) -> None:
    """Against their annotations and their limits."""
    problems = []
    for name, hint in typing.get_type_hints(type(settings)).items():
        value = getattr(settings, name)
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        kinds = typing.get_args(hint) if is_union else (hint,)
        if not any(_is_a(value, kind) for kind in kinds):
            wanted = " or ".join(_described(kind) for kind in kinds if kind is not type(None))
            problems.append(f"{name} must be {wanted}, not {value!r}.")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            low, high = _LIMITS.get(name, (math.ulp(0), math.inf))
            span = f"from {low} to {high}" if high < math.inf else "above 0" if low else "0 or more"
            if not (low <= value <= high and math.isfinite(value)):
                problems.append(f"{name} must be {span}, not {value}.")
    if problems:
        raise InputError(" ".join(problems))


def _is_a(value: object, kind: Any) -> bool:
    if typing.get_origin(kind) is Literal:
        return value in typing.get_args(kind)
    if kind == tuple[str, ...]:
        return isinstance(value, tuple) and all(isinstance(name, str) for name in value)
    if kind == tuple[float, ...]:
        ends = value if isinstance(value, tuple) and all(_is_a(x, float) for x in value) else ()
        return value == () or (len(ends) == 6 and min(ends[2::3]) > 1)
    if typing.get_origin(kind) is tuple:
        sides = value if isinstance(value, tuple) else ()
        return len(sides) == 2 and all(isinstance(side, int) and side > 0 for side in sides)
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, int | float if kind is float else kind)


def _described(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(kind)))
    return _TYPE_NAMES.get(kind, "a height and a width in pixels")
