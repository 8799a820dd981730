"""Moved. This goes once its last importers have followed."""

from typing import Any

from memguard.defences.log_probs import Head, LogProbs, sequence_log_probs


def score(model: Any, documents: list[Any]) -> list[LogProbs]:
    return sequence_log_probs(model, Head.of(model), [one.ids for one in documents])
