"""Finding people's names, with a model that the user chooses."""

from collections.abc import Callable
from typing import Any

from memguard._common.errors import InputError, require
from memguard.pii.detectors import Match

NameFinder = Callable[[str], list[Match]]

_SPACY_MODELS = ("en_core_web_lg", "en_core_web_md", "en_core_web_sm")


def name_finder(model: str | None) -> NameFinder:
    """`model` is a token-classification model or "presidio". With None, no name is found."""
    if not model:
        return lambda text: []
    return _presidio() if model == "presidio" else _token_classifier(model)


def _token_classifier(name: str) -> NameFinder:
    from transformers import pipeline

    from memguard.hf_compat import explained

    with explained(name, "name finder"):
        tagger: Any = pipeline("token-classification", name)
    if not any(map(_is_person, tagger.model.config.id2label.values())):
        raise InputError(f"{name} has no label for people's names, such as PER. Choose another.")
    window = min(tagger.tokenizer.model_max_length, 512)
    tagger.tokenizer.model_max_length = window

    def find(text: str) -> list[Match]:
        if not text.strip():
            return []
        entities = tagger(text, aggregation_strategy="first", stride=window // 4)
        return [
            Match("name", e["start"], e["end"]) for e in entities if _is_person(e["entity_group"])
        ]

    return find


def _is_person(label: str) -> bool:
    kind = label.upper().removeprefix("B-").removeprefix("I-")
    return kind in ("PER", "PERSON", "PATIENT") or kind.endswith("NAME")


def _presidio() -> NameFinder:
    presidio = require("presidio_analyzer", "--names presidio")
    spacy = require("spacy", "--names presidio")
    # Presidio would download a model that is missing, and the gate must run with no network.
    installed = next(filter(spacy.util.is_package, _SPACY_MODELS), None)
    if installed is None:
        raise InputError(f"Presidio needs a model: python -m spacy download {_SPACY_MODELS[0]}")
    engine = presidio.nlp_engine.SpacyNlpEngine([{"lang_code": "en", "model_name": installed}])
    analyzer = presidio.AnalyzerEngine(nlp_engine=engine)
    return lambda text: [
        Match("name", found.start, found.end) for found in analyzer.analyze(text, "en", ["PERSON"])
    ]
