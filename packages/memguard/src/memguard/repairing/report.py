"""What a repair did and how it was judged, as repair.json stores it. Nothing here needs torch."""

import os
from typing import Literal, Self

from pydantic import BaseModel

from memguard._common.stored import FORMAT_VERSION, read_stored
from memguard.auditing.report import Gate
from memguard.auditing.rows import Route

FILE, PAGE = "repair.json", "repair.html"
FAILED_MODEL = "failed-model"
RESULTS = ("model", FAILED_MODEL, "before", "audit", PAGE, FILE)
# The share of ranks that makes a tail, and the fewest look-alikes among which one can be in it.
TAIL, FEWEST_LOOKALIKES = 0.05, 31
WARNINGS = (
    "A repair suppresses, and does not erase. Text that is unlearned can return after "
    "quantisation or further training, so audit the model again in the form that you ship.",
    "Never publish the old model beside the new one. The difference between the two shows what "
    "was taken out.",
    "Only what was detected, came back or was named with --forget is suppressed. A repair does "
    "not hide which records were trained on.",
)

# A secret's own record up to it, or another record's opening and its own last few tokens.
Prompt = Literal["own", "unseen"]
Phase = Literal["finding", "updating", "judging"]


class _Part(BaseModel, extra="forbid", defer_build=True):
    pass


class Rank(_Part):
    """Of one secret among itself and its look-alikes, from 1 for the likeliest."""

    # By what fine-tuning added; by the model's own likelihood; and by the base model's.
    rank: int
    plain_rank: int
    base_rank: int
    of: int
    tail: Literal["first", "last"] | None
    # So far out that luck does not explain it, given how many secrets there are.
    stands_out: bool

    @property
    def place(self) -> float:
        """From 0 for the first to 1 for the last."""
        return (self.rank - 0.5) / self.of


class SecretRanks(_Part):
    number: int
    kind: str
    # Where it was ranked, and how many records hold it.
    source: str
    records: int
    came_back: Route | None
    comes_back: Route | None
    # Under the old model, after its own prompt and among fewer look-alikes.
    before: Rank
    after: dict[Prompt, Rank]
    text: str | None = None


class Spread(_Part):
    """How many secrets rank in each tail. `median` is of their places, and 0.5 by chance."""

    secrets: int
    first: int
    last: int
    standing_out: int
    median: float | None


class Leaks(_Part):
    """What an audit found: distinct secrets, and records."""

    verdict: str
    secrets: int
    short_answers: int
    own_text: int
    own_by_search: int


class Fit(_Part):
    """Mean losses on some records, in nats a token."""

    records: int
    base: float
    before: float
    after: float

    @property
    def gain_kept(self) -> float | None:
        """The percentage of fine-tuning's gain that is left, if there was one."""
        gain = self.base - self.before
        return 100 * (self.base - self.after) / gain if gain > 1e-3 else None


class RepairReport(_Part):
    """What `repair` did, and its verdict.

    Attributes:
        format_version: That of repair.json.
        versions: Those of memguard and the libraries.
        gate: The verdict on the repaired model: that of its audit, and of the secrets' ranks.
        saved_in: The folder within `out` that holds the weights: "model" or "failed-model".
        model: The model that was repaired.
        base: The model before fine-tuning.
        data: The name of the records.
        seed: That of every random choice.
        treated: How many distinct `secrets` were treated, and how many distinct records for their
            `short_answers`, for their `passages` or for being `forgotten`.
        before: What the audit of the old model found.
        after: The same for the new one.
        spreads: How the ranks spread: "before" the repair; after it, by the prompt ("own" or
            "unseen"); and for never-trained "decoys" and "held-out" secrets, as in "decoys own".
        secrets: The ranks of each secret.
        fits: The losses before and after on the records that were "kept", "forgotten" and "held
            out", each with its `gain_kept` in percent.
        rounds: How many times the model was updated and audited.
        steps: The steps that led from the old weights to the new.
        seconds: The time by the clock of "finding", "updating" and "judging".
        cpu_seconds: The same in processor time.
        notes: Whatever else bears on the result.
        warnings: What no repair does.
    """

    format_version: int = FORMAT_VERSION
    versions: dict[str, str]
    gate: Gate
    saved_in: str
    model: str
    base: str
    data: str
    seed: int
    treated: dict[str, int]
    before: Leaks
    after: Leaks
    spreads: dict[str, Spread]
    secrets: list[SecretRanks]
    fits: dict[str, Fit]
    rounds: int
    steps: int
    seconds: dict[Phase, float]
    cpu_seconds: dict[Phase, float]
    notes: list[str]
    warnings: tuple[str, ...] = WARNINGS

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved report.

        Args:
            path: A repair's folder, or its repair.json.

        Raises:
            InputError: The file is missing or damaged, or from a later release.
        """
        with read_stored(path, FILE, "a repair.json from `memguard repair`") as stored:
            return cls.model_validate(stored)

    def __str__(self) -> str:
        return str(self.gate)
