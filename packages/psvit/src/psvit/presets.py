"""The named presets: how each differs from the defaults of `PSViTConfig` and `Recipe`."""

from collections.abc import Mapping
from typing import Any

_TINY = {"width": 64, "heads": 4, "head_dim": 16, "ffn_dim": 128, "ffns": 1, "merges": 0}
_TINY |= {"local_layers": 1, "global_layers": 3, "registers": 0, "stem_frames": 3}
_SCHEME = {"width": 32, "heads": 2, "ffn_dim": 64, "global_layers": 1, "window": 6}
_SPRITES: dict[str, Any] = {"sprites": 4, "stem_frames": 12, "time_positions": "learned"}
_SPRITES |= {"heads": 2, "head_dim": 32, "global_layers": 2, "order": "joint"}
_HOURGLASS: Mapping[str, Any] = {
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
}
MODELS: Mapping[str, Mapping[str, Any]] = {
    "tiny": _TINY | {"stem_overlap": 2},
    "video": _TINY | {"global_layers": 2, "stencil_filters": 24},
    "fields": _TINY | _SCHEME | {"stem_frames": 2, "stencil_filters": 32},
    "sprites": _TINY | _SPRITES,
    "object": {**_HOURGLASS, "window": 64},
    "hourglass": _HOURGLASS,
    "small": {},
    "medium": {"global_layers": 12, "head_dim": 128},
    "thesis": {"time_positions": "learned"},
}
RECIPES: Mapping[str, Mapping[str, Any]] = {
    "tiny": {"steps": 5000},
    # Every pixel is an example for a stencil, so its batches can be small.
    "video": {"steps": 5000, "batch_size": 2, "extra_frames": 0, "noise": "none"},
    "fields": {
        "steps": 16_000,
        "batch_size": 1,
        "learning_rate": 0.007,
        "extra_frames": 49,
        "noise_share": 1.0,
        "self_feeding": 0.0,
    },
    "sprites": {
        "steps": 3000,
        "loss_power": 0.5,
        "batch_size": 48,
        "noise": "none",
        "extra_frames": 15,
        "rollout_frames": 49,
        "self_feeding": 0.4,
        "self_feeding_from": 0.3,
        "validations": 2,
        "precision": "fp32",
    },
    "object": {"steps": 10_000, "batch_size": 6, "extra_frames": 36, "rollout_frames": 36},
    "hourglass": {"steps": 10_000, "batch_size": 12, "extra_frames": 12, "rollout_frames": 12},
    "small": {"steps": 50_000, "batch_size": 32, "learning_rate": 1e-3},
    "medium": {"steps": 50_000, "batch_size": 32, "learning_rate": 1e-3},
    "thesis": {
        "epochs": 500,
        "loss": "ssim",
        "loss_power": 1.0,
        "optimiser": "adam",
        "learning_rate": 3e-5,
        "weight_decay": 1e-4,
        "schedule": "constant",
        "batch_size": 32,
        "extra_frames": 0,
        "noise": "patches",
        "noise_share": 0.2,
        "self_feeding": 0.0,
    },
}
PRESETS = tuple(MODELS)
