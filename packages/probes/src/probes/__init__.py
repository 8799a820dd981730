"""Find where a transformer's layers hold hierarchy."""

import importlib
from typing import TYPE_CHECKING, Any

from probes._common.errors import InputError
from probes.version import __version__

if TYPE_CHECKING:
    from probes.results import Result, Score, load_result
    from probes.studies.ancestors import ancestors
    from probes.studies.classify import classify
    from probes.studies.compare import compare
    from probes.studies.demo import demo
    from probes.studies.finetune import finetune
    from probes.studies.heads import heads
    from probes.studies.inspection import inspect
    from probes.studies.parse import Parse, parse
    from probes.studies.structure import structure
    from probes.studies.sweep import sweep
    from probes.studies.vision import vision

__all__ = [
    "InputError",
    "Parse",
    "Result",
    "Score",
    "__version__",
    "ancestors",
    "classify",
    "compare",
    "demo",
    "finetune",
    "heads",
    "inspect",
    "load_result",
    "parse",
    "structure",
    "sweep",
    "vision",
]

# Imported on first use: torch takes seconds, and `probes --help` must not.
_HOMES = {
    "Parse": "studies.parse",
    "Result": "results",
    "Score": "results",
    "ancestors": "studies.ancestors",
    "classify": "studies.classify",
    "compare": "studies.compare",
    "demo": "studies.demo",
    "finetune": "studies.finetune",
    "heads": "studies.heads",
    "inspect": "studies.inspection",
    "load_result": "results",
    "parse": "studies.parse",
    "structure": "studies.structure",
    "sweep": "studies.sweep",
    "vision": "studies.vision",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'probes' has no attribute {name!r}")
    return getattr(importlib.import_module(f"probes.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
