"""The shape of a model, and the named presets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from psvit._common.errors import InputError, unknown
from psvit.checks import check_fields, check_names

Positions = Literal["learned", "sinusoidal", "rotary"]

_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "tiny": {
        "width": 64,
        "heads": 4,
        "head_dim": 16,
        "ffn_dim": 128,
        "ffns": 1,
        "merges": 0,
        "local_layers": 1,
        "global_layers": 3,
        "registers": 0,
        "stem_frames": 3,
        "stem_overlap": 2,
    },
    "hourglass": {
        "width": 96,
        "patch_width": 32,
        "heads": 3,
        "head_dim": 32,
        "ffn_dim": 192,
        "local_layers": 1,
        "local_attention": False,
        "global_layers": 3,
        "order": "joint",
        "registers": 0,
    },
    "small": {},
    "medium": {"global_layers": 12, "head_dim": 128},
    "thesis": {"time_positions": "learned"},
}
FILTER_STRIDE = 8
_MAY_BE_ZERO = ("local_layers", "registers", "stem_overlap", "stem_lag", "stem_filters", "radius")
_LIMITS = dict.fromkeys(_MAY_BE_ZERO, (0, math.inf)) | {"dropout": (0, 0.99), "merges": (0, 8)}


@dataclass(frozen=True, kw_only=True)
class PSViTConfig:
    """The defaults are the `small` preset."""

    image_size: int | tuple[int, int] = 128  # a side, or (height, width)
    channels: int = 3
    output: Literal["sigmoid", "linear"] = "sigmoid"  # linear for float fields
    context: int = 12  # the frames that temporal attention sees
    patch_size: int = 8
    width: int = 512
    patch_width: int | None = None  # before any merge; it grows by even steps to `width`
    heads: int = 12
    head_dim: int = 64
    ffn_dim: int = 2048
    merges: int = 2
    local_layers: int = 2  # before each merge, and after each unmerge
    local_attention: bool = True  # without it, a local layer is one FFN
    global_layers: int = 8
    radius: int = 1  # of "local": 1 is 3x3 patches
    registers: int = 4
    layout: Literal["GS+T", "GS+LT", "LS+LT"] = "GS+T"
    order: Literal["space-first", "time-first", "joint"] = "space-first"
    ffns: Literal[1, 2] = 2
    space_positions: Positions = "learned"
    time_positions: Positions = "rotary"
    # The embedding of a patch sees this many frames, and this many pixels beyond its edges.
    stem_frames: int = 1
    stem_overlap: int = 0
    stem_lag: int = 0  # it also sees the frame this far back, for clips that retell their start
    stem_filters: int = 0  # if any, it is convolutions that are pooled over the patch
    # Add the last frame, or the one `stem_lag` back, to the output, as detailed video needs.
    pixel_skip: bool = False
    dropout: float = 0.0
    backend: Literal["auto", "triton", "torch", "reference"] = "auto"

    def __post_init__(self) -> None:
        size = self.image_size
        if isinstance(size, int | list):
            object.__setattr__(
                self, "image_size", (size, size) if isinstance(size, int) else (*size,)
            )
        check_fields(self, _LIMITS)
        step = self.patch_size << self.merges
        if any(side % step for side in self.size):
            raise InputError(
                f"Frames of {self.size[0]}x{self.size[1]} do not divide into patches of "
                f"{self.patch_size} merged {self.merges} times. Use multiples of {step}."
            )
        if self.stem_filters and self.patch_size % FILTER_STRIDE:
            raise InputError(
                f"stem_filters needs a patch_size that is a multiple of {FILTER_STRIDE}, not "
                f"{self.patch_size}. Change it, or set stem_filters=0."
            )
        if self.head_dim % 2 or self.head_dim < 8 or self.width % 4:
            raise InputError("head_dim must be even and at least 8, and width a multiple of 4.")
        if self.patch_width and (self.patch_width % 4 or self.patch_width > self.width):
            raise InputError(
                f"patch_width must be a multiple of 4 and at most the width, {self.width}, "
                f"not {self.patch_width}."
            )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        if name not in _PRESETS:
            raise unknown("preset", name, _PRESETS)
        check_names(cls, changes, "model setting")
        return cls(**{**_PRESETS[name], **changes})

    @property
    def size(self) -> tuple[int, int]:
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    def grid(self, level: int = 0) -> tuple[int, int]:
        """Rows and columns of patches after `level` merges."""
        side = self.patch_size << level
        return self.size[0] // side, self.size[1] // side


def at_level(config: PSViTConfig, level: int) -> PSViTConfig:
    """With the widths that tokens and FFNs have after `level` merges."""
    if config.patch_width is None or level == config.merges:
        return config
    width = config.patch_width + (config.width - config.patch_width) * level // config.merges
    width -= width % 4
    ffn_dim = max(1, config.ffn_dim * width // config.width)
    return replace(config, width=width, ffn_dim=ffn_dim, patch_width=None)


def stem_ages(config: PSViTConfig) -> list[int]:
    """How far back each frame is that the embedding sees."""
    return [*[config.stem_lag] * bool(config.stem_lag), *reversed(range(config.stem_frames))]


def grid_of(config: PSViTConfig, tokens: int) -> tuple[int, int]:
    """The grid of the level whose frames have this many tokens, with the registers."""
    grids = map(config.grid, range(config.merges + 1))
    return next(grid for grid in grids if math.prod(grid) + config.registers == tokens)
