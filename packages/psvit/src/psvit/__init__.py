"""Predict video in pixel space."""

import importlib
from typing import TYPE_CHECKING, Any

from psvit._common.errors import InputError
from psvit.version import __version__

if TYPE_CHECKING:
    from psvit.data.footage import Footage
    from psvit.evaluation import evaluate
    from psvit.exporting import export
    from psvit.inspection import inspect
    from psvit.intervention import intervene
    from psvit.model.config import PSViTConfig
    from psvit.model.network import PSViT, Trace
    from psvit.prediction import predict
    from psvit.probing import probe
    from psvit.scoring.similarity import psnr, ssim
    from psvit.storage import load, read_run
    from psvit.training.recipe import Recipe
    from psvit.training.trainer import Run, Validation, fit
    from psvit.training.video import train

__all__ = [
    "Footage",
    "InputError",
    "PSViT",
    "PSViTConfig",
    "Recipe",
    "Run",
    "Trace",
    "Validation",
    "__version__",
    "evaluate",
    "export",
    "fit",
    "inspect",
    "intervene",
    "load",
    "predict",
    "probe",
    "psnr",
    "read_run",
    "ssim",
    "train",
]

# Imported on first use: torch takes seconds, and `psvit --help` must not.
_HOMES = {
    "Footage": "data.footage",
    "PSViT": "model.network",
    "PSViTConfig": "model.config",
    "Recipe": "training.recipe",
    "Run": "training.trainer",
    "Trace": "model.network",
    "Validation": "training.trainer",
    "evaluate": "evaluation",
    "export": "exporting",
    "fit": "training.trainer",
    "inspect": "inspection",
    "intervene": "intervention",
    "load": "storage",
    "predict": "prediction",
    "probe": "probing",
    "psnr": "scoring.similarity",
    "read_run": "storage",
    "ssim": "scoring.similarity",
    "train": "training.video",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'psvit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"psvit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
