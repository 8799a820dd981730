"""How memguard made a model, as recorded beside its weights for every later audit."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from memguard._common.files import write_text
from memguard._common.stored import FORMAT_VERSION, read_stored

_FILE = "memguard_origin.json"

OUTSIDE = (
    "The guarantee covers the saved weights. It does not cover audits, logs or run.json, a choice "
    "made by looking at them, other models trained on the same data, what the starting model "
    "knew, the number of units, or a fact that several units hold."
)


class Guarantee(BaseModel, extra="forbid", defer_build=True):
    """Of differential privacy, for adding or removing one unit."""

    epsilon: float
    delta: float
    # The field that says whose a record is. Without one, a unit is a record with its copies.
    group_by: str | None
    # Enough for another accountant to work out epsilon.
    noise_multiplier: float
    sample_rate: float
    steps: int

    @property
    def unit(self) -> str:
        if self.group_by is None:
            return "one record with its exact copies"
        return f"one person, with all records of the same {self.group_by!r}"

    def __str__(self) -> str:
        """In ASCII, for any terminal."""
        return f"epsilon {self.epsilon:g}, delta {self.delta:g}, for {self.unit}"


class Origin(BaseModel, extra="forbid", defer_build=True):
    """It ships with the model, so it holds nothing of the records, not even a hash."""

    made_by: Literal["finetune", "repair"]
    privacy: Guarantee | None = None
    # The folder's weights are no longer those that were recorded, so nothing is known of them.
    is_stale: bool = False

    @property
    def explains_poor_fit(self) -> bool:
        """Whether the model may fit its own training data no better than its base does."""
        return not self.is_stale and (self.privacy is not None or self.made_by == "repair")


def save_origin(origin: Origin, model_folder: Path) -> None:
    """Once the weights are there, since it vouches for those alone."""
    from memguard.provenance import stored_hashes  # reading a report needs no torch

    record = {"format_version": FORMAT_VERSION, **origin.model_dump(exclude={"is_stale"})}
    record["files"] = stored_hashes(model_folder, None)
    write_text(model_folder / _FILE, json.dumps(record, indent=1))


def read_origin(model_folder: Path, files: dict[str, str]) -> Origin | None:
    """`files` are the model's `stored_hashes`."""
    if not (path := model_folder.expanduser() / _FILE).is_file():
        return None
    with read_stored(path, _FILE, "memguard's record of how the model was made") as record:
        origin = Origin(made_by=record["made_by"], privacy=record["privacy"])
        own = {name: value for name, value in files.items() if not name.startswith("base/")}
        return origin if own == record["files"] else Origin(made_by=origin.made_by, is_stale=True)
