"""A probe's two files. They hold numbers, settings and the classes' names, and no data."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import safetensors.torch
from torch import Tensor

from probes._common.errors import InputError, first_line
from probes._common.files import PathLike, write_bytes
from probes._common.stored import read_json, reading
from probes.features.options import Feed, Pooling, ProbeKind
from probes.methods.readouts import Readout
from probes.results import PROBE_FOLDER, write_json
from probes.saved.identity import Identity

PROBE_FILES = ("probe.safetensors", "probe.json")


@dataclass(frozen=True)
class Settings:
    """probe.json, with the identity's two plain values."""

    kind: ProbeKind
    model: str  # what loads it
    layer: int
    pooling: Pooling
    feed: Feed
    form: str  # of the rows that it was trained on: texts, pairs or chats
    template: str | dict[str, str] | None
    label: str
    classes: list[str]  # none, if it predicts a number
    positive: str | None  # of two classes
    threshold: float | None  # the positive class's log odds at 1% false positives on dev
    # A file may lack these.
    negatives: int | None = None  # the rows of dev that the threshold was set on
    text_column: str | None = None  # if the user named one


@dataclass(frozen=True)
class Stored:
    settings: Settings
    readout: Readout
    identity: Identity
    centre: Tensor  # train's mean activation
    directions: Tensor  # [classes or 1, width], to steer along


def write_probe(stored: Stored, folder: Path) -> None:
    """probe.json comes last, so a folder that has it is whole."""
    identity = stored.identity
    tensors = stored.readout.tensors() | {"centre": stored.centre, "directions": stored.directions}
    tensors |= {"model.weights": identity.weights, "model.states": identity.states}
    apart = {name: own.contiguous().clone() for name, own in tensors.items()}
    write_bytes(folder / PROBE_FILES[0], safetensors.torch.save(apart))
    plain = {"tokenizer": identity.tokenizer, "rounding": identity.rounding}
    write_json(folder / PROBE_FILES[1], vars(stored.settings) | plain)


def read_probe(place: PathLike) -> Stored:
    """From its own folder, or from the run's that holds it."""
    given = Path(place).expanduser()
    folder = given if (given / PROBE_FILES[1]).is_file() else given / PROBE_FOLDER
    if not (path := folder / PROBE_FILES[1]).is_file():
        raise InputError(
            f"{given} holds no probe. Give the --out of `probes classify` on a transformer, with a "
            "label for each text or chat. Runs of probes 0.1.0 kept none: run those again."
        )
    fields = dataclasses.fields(Settings)
    needed = (own.name for own in fields if own.default is dataclasses.MISSING)
    plain = read_json(path, *needed, layer=int, classes=list, tokenizer=str, rounding=float)
    try:
        tensors = safetensors.torch.load_file(folder / PROBE_FILES[0])
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder} is damaged ({first_line(error)}). Copy it again.") from error
    with reading(folder, "a saved probe"):
        settings = Settings(**{own.name: plain[own.name] for own in fields if own.name in plain})
        readout = Readout.of(tensors)
        is_whole = len(readout.biases[-1]) == max(len(settings.classes), 1)
        is_whole &= settings.positive in (None, *settings.classes)
        is_whole &= settings.kind in get_args(ProbeKind) and settings.feed in get_args(Feed)
        is_whole &= settings.pooling in get_args(Pooling) and math.isfinite(settings.threshold or 0)
        is_whole &= isinstance(settings.negatives, int | None)
        is_whole &= isinstance(settings.text_column, str | None)
        if not is_whole:
            raise ValueError
        samples = tensors["model.weights"], tensors["model.states"]
        identity = Identity(plain["tokenizer"], plain["rounding"], *samples)
        return Stored(settings, readout, identity, tensors["centre"], tensors["directions"])
