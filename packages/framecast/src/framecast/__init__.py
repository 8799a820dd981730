"""Text, image, audio and video tasks as next-frame prediction."""

import importlib
from typing import TYPE_CHECKING, Any

from framecast._common import errors as _errors
from framecast.version import __version__
from psvit import InputError

if TYPE_CHECKING:
    from framecast.attending import attention
    from framecast.codecs.audio import Audio
    from framecast.codecs.base import AnswerCodec, Codec
    from framecast.codecs.image import Image
    from framecast.codecs.labels import Label, Labels
    from framecast.codecs.text import Text
    from framecast.codecs.video import Video
    from framecast.evaluation import evaluate
    from framecast.example import Example
    from framecast.exporting import export
    from framecast.prediction import predict
    from framecast.previewing import preview
    from framecast.tasks.baselines import Baseline
    from framecast.tasks.catalogue import TASKS
    from framecast.tasks.metrics import Judged, Metrics
    from framecast.tasks.task import Task
    from framecast.training import train

# framecast runs on psvit, so one `except` must catch the bad input of both.
_errors.InputError = InputError  # type: ignore[misc,assignment]

__all__ = [
    "TASKS",
    "AnswerCodec",
    "Audio",
    "Baseline",
    "Codec",
    "Example",
    "Image",
    "InputError",
    "Judged",
    "Label",
    "Labels",
    "Metrics",
    "Task",
    "Text",
    "Video",
    "__version__",
    "attention",
    "evaluate",
    "export",
    "predict",
    "preview",
    "train",
]

# Imported on first use: torch takes seconds, and `framecast --help` must not.
_HOMES = {
    "AnswerCodec": "codecs.base",
    "Audio": "codecs.audio",
    "Baseline": "tasks.baselines",
    "Codec": "codecs.base",
    "Example": "example",
    "Image": "codecs.image",
    "Judged": "tasks.metrics",
    "Label": "codecs.labels",
    "Labels": "codecs.labels",
    "Metrics": "tasks.metrics",
    "TASKS": "tasks.catalogue",
    "Task": "tasks.task",
    "Text": "codecs.text",
    "Video": "codecs.video",
    "attention": "attending",
    "evaluate": "evaluation",
    "export": "exporting",
    "predict": "prediction",
    "preview": "previewing",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'framecast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"framecast.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
