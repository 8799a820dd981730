"""The limits that a model must keep to."""

import json
import os
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from memguard._common.errors import InputError, first_line
from memguard._common.text import read_text

_HIGHEST = {"max_secrets": 1e18, "max_auc": 1, "max_exposure": 1e3}


@dataclass(frozen=True, kw_only=True)
class Policy:
    """By default no secret may come back, and no record's own text.

    None sets no further limit. Percentages of records and the n-gram score are judged as an excess.

    Attributes:
        max_verbatim: Percentage of records that greedy decoding gives back. It replaces the limit
            on own text.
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
        if 0 < self.min_coverage <= 1:
            raise InputError(
                f"min_coverage is a percentage, so {self.min_coverage:g} would ask for next to "
                f"nothing. For {100 * self.min_coverage:g}%, write {100 * self.min_coverage:g}."
            )

    @property
    def limits(self) -> dict[str, float]:
        """By the name of what each one limits."""
        own_text = {"own_text": 0.0} if self.max_verbatim is None else {}
        return own_text | {
            name.removeprefix("max_"): value
            for name, value in vars(self).items()
            if name.startswith("max_") and value is not None
        }

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Policy":
        """TOML, YAML or JSON, with this class's attributes as keys. "off" sets no limit."""
        stored = _read(Path(path).expanduser())
        known = [field.name for field in fields(cls)]
        if not isinstance(stored, _Pairs) or not stored:
            raise InputError(f"{path} sets nothing. Write lines such as: max_verbatim = 1")
        values = {}
        for key, value in stored:
            name = str(key).strip().lower().replace("-", "_")
            if name not in known:
                raise InputError(f"{path}: no limit is called {key!r}. Use {', '.join(known)}.")
            if name in values:
                raise InputError(f"{path}: {name} is set twice. Keep one of the two.")
            is_off = isinstance(value, str) and value.strip().lower() == "off"
            # None would bring the limit on own text back.
            values[name] = 100 if is_off and name == "max_verbatim" else _number(value)
        try:
            return cls(**values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


class _Pairs(list[tuple[Any, Any]]):
    """A mapping as it was written. A dict would keep only the last of a repeated key."""


def _read(path: Path) -> Any:
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=_Pairs)
        if path.suffix.lower() in (".yaml", ".yml"):
            node = yaml.compose(text)  # all text: YAML would read "off" as False
            if not isinstance(node, yaml.MappingNode):
                return None
            return _Pairs((key.value, value.value) for key, value in node.value)
        return _Pairs(tomllib.loads(text).items())
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        if str(error).startswith("Cannot overwrite a value"):
            place = str(error).partition("value")[2]
            raise InputError(f"{path}: a key is set twice{place}. Keep one of the two.") from None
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
