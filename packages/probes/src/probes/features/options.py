"""What decides the vectors that a model gives."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from probes._common.errors import InputError, check_choice
from probes._common.files import PathLike

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
WordPooling = Literal["auto", "first", "last", "mean"]
Pooling = Literal[WordPooling, "last-turn", "assistant", "user", "system", "tool"]
Feed = Literal["auto", "text", "words"]
ProbeKind = Literal["linear", "mlp", "mean-difference", "attention", "ridge"]
# A name or path, a (model, tokenizer) pair, or arrays under "train", "dev" and "test".
Model = PathLike | tuple[Any, Any] | Mapping[str, Any]


class FeatureOptions(TypedDict, total=False):
    """The keywords that every study of a model's layers takes."""

    layers: Sequence[int] | None
    dtype: Dtype
    pooling: Pooling
    feed: Feed
    skip_long: bool
    cache: PathLike | None
    cache_key: str | None
    device: str


@dataclass(frozen=True)
class FeatureSettings:
    """Those keywords, checked and with their defaults."""

    layers: Sequence[int] | None = None
    dtype: Dtype = "auto"
    pooling: Pooling = "auto"
    feed: Feed = "text"
    skip_long: bool = False
    cache: PathLike | None = None
    cache_key: str | None = None
    device: str = "auto"
    # The rest is each study's to set.
    start_token: bool = True
    unit: Literal["word", "text", "token"] = "word"  # what has a vector. Tokens are a text's

    @property
    def whole_sentences(self) -> bool:
        return self.unit != "word"

    @classmethod
    def of(cls, given: Mapping[str, Any], **defaults: Any) -> "FeatureSettings":
        """The user's options, over a study's defaults for those left at "auto"."""
        for name in given:
            check_choice("option", name, (field.name for field in fields(cls)[:-2]))
        chosen = {name: value for name, value in given.items() if str(value) != "auto"}
        options = cls(**defaults | chosen)
        for name, kind in (("dtype", Dtype), ("pooling", Pooling), ("feed", Feed)):
            check_choice(name, getattr(options, name), get_args(kind))
        return options

    @property
    def cache_folder(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return Path(self.cache or os.environ.get("PROBES_CACHE") or home / "probes").expanduser()

    def chosen_layers(self, count: int, name: str) -> list[int]:
        """Out of `count`. Negative ones count from the end."""
        wanted = list(range(count) if self.layers is None else self.layers)
        if not wanted or not all(hasattr(n, "__index__") and -count <= n < count for n in wanted):
            raise InputError(f"{name} has layers 0 to {count - 1}, not {wanted[:20]}.")
        return sorted({int(layer) % count for layer in wanted})
