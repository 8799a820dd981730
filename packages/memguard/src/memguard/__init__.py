"""Find and limit what a fine-tuned language model memorises."""

import importlib
from typing import TYPE_CHECKING, Any

from memguard.errors import InputError, UnfinishedError
from memguard.version import __version__

if TYPE_CHECKING:
    from memguard.auditing.policy import Policy
    from memguard.auditing.report import Report
    from memguard.auditing.rows import Row
    from memguard.auditing.run import audit
    from memguard.data.inspection import inspect
    from memguard.data.options import DataOptions
    from memguard.defending.guard import Guard
    from memguard.defending.lightning import LightningGuard
    from memguard.defending.trainer import protect
    from memguard.detecting.options import Secrets
    from memguard.form import Form
    from memguard.loading import load_model, load_tokenizer
    from memguard.method.extraction import Extraction
    from memguard.method.goldfish import Goldfish, goldfish_mask
    from memguard.method.ngrams import ngram_score
    from memguard.method.penalty import Regulariser, ngram_penalty
    from memguard.monitoring.callback import MemGuardCallback
    from memguard.monitoring.checks import Check, Outcome
    from memguard.monitoring.monitor import Monitor
    from memguard.monitoring.rules import ExcessRule, ThesisRule
    from memguard.monitoring.settings import MonitorSettings, RunSize
    from memguard.remedies.canaries import Canaries
    from memguard.remedies.cleaning import clean
    from memguard.remedies.differences import diff
    from memguard.remedies.planting import plant_canaries
    from memguard.serving.endpoint import Endpoint
    from memguard.tuning.compare import compare
    from memguard.tuning.finetune import finetune
    from memguard.tuning.recipe import Recipe
    from memguard.tuning.trials import Arm

__all__ = [
    "Arm",
    "Canaries",
    "Check",
    "DataOptions",
    "Endpoint",
    "ExcessRule",
    "Extraction",
    "Form",
    "Goldfish",
    "Guard",
    "InputError",
    "LightningGuard",
    "MemGuardCallback",
    "Monitor",
    "MonitorSettings",
    "Outcome",
    "Policy",
    "Recipe",
    "Regulariser",
    "Report",
    "Row",
    "RunSize",
    "Secrets",
    "ThesisRule",
    "UnfinishedError",
    "__version__",
    "audit",
    "clean",
    "compare",
    "diff",
    "finetune",
    "goldfish_mask",
    "inspect",
    "load_model",
    "load_tokenizer",
    "ngram_penalty",
    "ngram_score",
    "plant_canaries",
    "protect",
]

# Imported on first use: torch takes seconds, and `memguard --help` must not.
_HOMES = {
    "Arm": "tuning.trials",
    "Canaries": "remedies.canaries",
    "Check": "monitoring.checks",
    "DataOptions": "data.options",
    "Endpoint": "serving.endpoint",
    "ExcessRule": "monitoring.rules",
    "Extraction": "method.extraction",
    "Form": "form",
    "Goldfish": "method.goldfish",
    "Guard": "defending.guard",
    "LightningGuard": "defending.lightning",
    "MemGuardCallback": "monitoring.callback",
    "Monitor": "monitoring.monitor",
    "MonitorSettings": "monitoring.settings",
    "Outcome": "monitoring.checks",
    "Policy": "auditing.policy",
    "Recipe": "tuning.recipe",
    "Regulariser": "method.penalty",
    "Report": "auditing.report",
    "Row": "auditing.rows",
    "RunSize": "monitoring.settings",
    "Secrets": "detecting.options",
    "ThesisRule": "monitoring.rules",
    "audit": "auditing.run",
    "clean": "remedies.cleaning",
    "compare": "tuning.compare",
    "diff": "remedies.differences",
    "finetune": "tuning.finetune",
    "goldfish_mask": "method.goldfish",
    "inspect": "data.inspection",
    "load_model": "loading",
    "load_tokenizer": "loading",
    "ngram_penalty": "method.penalty",
    "ngram_score": "method.ngrams",
    "plant_canaries": "remedies.planting",
    "protect": "defending.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memguard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"memguard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
