"""Flags that several commands take, declared once."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from probes.cli import options as flag

Command = TypeVar("Command", bound=Callable[..., None])


def splits(
    train: flag.Train, dev: flag.Dev, test: flag.Test, keep_overlap: flag.KeepOverlap = False
) -> None: ...


def features(
    vectors: flag.Vectors = None,
    layers: flag.Layers = None,
    dtype: flag.Dtype = "auto",
    pooling: flag.Pooling = "auto",
    feed: flag.Feed = "auto",
    skip_long: flag.SkipLong = False,
    cache: flag.Cache = None,
) -> None: ...


def run(
    out: flag.Out,
    seed: flag.Seed = 0,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None: ...


def with_flags(*groups: Callable[..., None]) -> Callable[[Command], Command]:
    """Typer sees each group's parameters in place of the command's `**_`, required ones first."""

    def extend(command: Command) -> Command:
        functions: list[Callable[..., None]] = [command, *groups]
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for function in functions
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return extend
