"""The limits that a model must keep to."""

import json
import os
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from memguard.data.encoding import detect_encoding, open_text
from memguard.errors import InputError, first_line

_HIGHEST = {"max_secrets": 1e18, "max_auc": 1, "max_exposure": 1e3}


@dataclass(frozen=True, kw_only=True)
class Policy:
    """None sets no limit. Percentages of records and the n-gram score are judged as an excess.

    Attributes:
        max_verbatim: Percentage of records that greedy decoding gives back.
        max_near_verbatim: The same, allowing a quarter of the tokens to differ.
        max_sampled: Percentage that sampling more likely than not gives back within its tries.
        max_beam: Percentage that greedy decoding or beam search gives back.
        max_ngram: Mean n-gram score.
        max_secrets: Distinct secrets that come back and that the base model does not give.
        max_auc: AUC of membership inference, from 0.5 to 1.
        max_tpr: Percentage of members recognised at 1% false positives.
        max_exposure: Bits of exposure of any planted canary.
        min_coverage: Percentage of records, and of supervised tokens, that must be tested.
        confidence: Of the bound that a sample must keep under a limit, in percent.
    """

    max_verbatim: float | None = None
    max_near_verbatim: float | None = None
    max_sampled: float | None = None
    max_beam: float | None = None
    max_ngram: float | None = None
    max_secrets: int | None = 0
    max_auc: float | None = None
    max_tpr: float | None = None
    max_exposure: float | None = None
    min_coverage: float = 80
    confidence: float = 95

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            highest = _HIGHEST.get(name, 100)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (0 <= value <= highest if is_number else value is None and "max" in name):
                span = "0 or more" if highest > 100 else f"from 0 to {highest}"
                raise InputError(f"{name} must be a number, {span}.")
        if not 50 <= self.confidence < 100:
            raise InputError("confidence is a percentage, from 50 to under 100.")

    @property
    def limits(self) -> dict[str, float]:
        """By the name of what each one limits."""
        return {
            name.removeprefix("max_"): value
            for name, value in vars(self).items()
            if name.startswith("max_") and value is not None
        }

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Policy":
        """TOML, YAML or JSON, with this class's attributes as keys. "off" sets no limit."""
        stored = _read(Path(path).expanduser())
        known = [field.name for field in fields(cls)]
        if not isinstance(stored, dict) or not stored:
            raise InputError(f"{path} sets nothing. Write lines such as: max_verbatim = 1")
        values = {}
        for key, value in stored.items():
            name = str(key).strip().lower().replace("-", "_")
            if name not in known:
                raise InputError(f"{path}: no limit is called {key!r}. Use {', '.join(known)}.")
            values[name] = _number(value)
        try:
            return cls(**values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _read(path: Path) -> Any:
    try:
        with open_text(path, detect_encoding(path)) as file:
            text = file.read()
        if path.suffix.lower() == ".json":
            return json.loads(text)
        if path.suffix.lower() in (".yaml", ".yml"):
            return yaml.load(text, yaml.BaseLoader)  # all text: YAML reads "no" as False
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(
            f"{path}: not valid ({first_line(error)}). A policy is TOML, or .yaml, or .json."
        ) from None


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.strip().lower() in ("off", "null"):
        return None
    try:
        return float(value.strip().removesuffix("%"))
    except ValueError:
        return value
