"""Find and limit what a fine-tuned language model memorises."""

import importlib
from typing import TYPE_CHECKING, Any

from memguard._common.errors import InputError
from memguard.errors import UnfinishedError, VerdictError
from memguard.version import __version__

if TYPE_CHECKING:
    from memguard.attacks.extraction import Extraction
    from memguard.attacks.ngrams import ngram_score
    from memguard.auditing.endpoint.address import Endpoint
    from memguard.auditing.policy import Policy
    from memguard.auditing.report import Report
    from memguard.auditing.rows import Row
    from memguard.auditing.run import audit
    from memguard.canaries import Canaries, plant_canaries
    from memguard.cleaning import clean
    from memguard.data.inspection import inspect
    from memguard.data.options import DataOptions
    from memguard.defences.goldfish import Goldfish, goldfish_mask
    from memguard.defences.guard import Guard
    from memguard.defences.lightning import LightningGuard
    from memguard.defences.regulariser import Regulariser, ngram_penalty
    from memguard.defences.trainer import protect
    from memguard.form import Form
    from memguard.model_loading import load_model, load_tokenizer
    from memguard.monitor.callback import MemGuardCallback
    from memguard.monitor.checks import Check, Outcome
    from memguard.monitor.monitor import Monitor
    from memguard.monitor.rules import ExcessRule, ThesisRule
    from memguard.monitor.settings import MonitorSettings, RunSize
    from memguard.pii.options import Secrets
    from memguard.reports.diff import diff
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
    "VerdictError",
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
    "Canaries": "canaries",
    "Check": "monitor.checks",
    "DataOptions": "data.options",
    "Endpoint": "auditing.endpoint.address",
    "ExcessRule": "monitor.rules",
    "Extraction": "attacks.extraction",
    "Form": "form",
    "Goldfish": "defences.goldfish",
    "Guard": "defences.guard",
    "LightningGuard": "defences.lightning",
    "MemGuardCallback": "monitor.callback",
    "Monitor": "monitor.monitor",
    "MonitorSettings": "monitor.settings",
    "Outcome": "monitor.checks",
    "Policy": "auditing.policy",
    "Recipe": "tuning.recipe",
    "Regulariser": "defences.regulariser",
    "Report": "auditing.report",
    "Row": "auditing.rows",
    "RunSize": "monitor.settings",
    "Secrets": "pii.options",
    "ThesisRule": "monitor.rules",
    "audit": "auditing.run",
    "clean": "cleaning",
    "compare": "tuning.compare",
    "diff": "reports.diff",
    "finetune": "tuning.finetune",
    "goldfish_mask": "defences.goldfish",
    "inspect": "data.inspection",
    "load_model": "model_loading",
    "load_tokenizer": "model_loading",
    "ngram_penalty": "defences.regulariser",
    "ngram_score": "attacks.ngrams",
    "plant_canaries": "canaries",
    "protect": "defences.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memguard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"memguard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
