"""One record's result, as the report stores it."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from memguard.data.tokens import Source, Span
from memguard.pii.detectors import UNCERTAIN

# A piece of text, and whether it matches the other side.
Marked = list[tuple[str, bool]]
Action = Literal["drop", "redact"]
# The ways to get a secret back, easiest first.
Route = Literal["greedy", "beam", "sampling"]
ROUTES: tuple[Route, ...] = get_args(Route)
# The ways to get a record back, and the attribute that holds the tokens of each.
MEASURES = {"verbatim": "leaks", "near_verbatim": "near", "sampled": "sampled", "beam": "beam"}


@dataclass(frozen=True)
class ProbeResult:
    kind: str
    start: int
    k: int
    target_tokens: int
    counted: bool
    verbatim: bool
    ngram: float | None


@dataclass(frozen=True)
class Excerpt:
    prompt: str
    target: Marked
    continuation: Marked


@dataclass(frozen=True, kw_only=True)
class SecretResult:
    """One occurrence, from token `start` to `stop`. It is `added` unless the base gives it too."""

    number: int
    kind: str
    start: int
    stop: int
    place: list[int] | None
    extracted: Route | None
    chance: float | None
    base_extracted: Route | None = None
    base_chance: float | None = None
    added: bool = False
    text: str | None = field(default=None, repr=False)

    @property
    def counts(self) -> bool:
        """Whether the gate holds it against the model. An uncertain kind only warns."""
        return self.added and self.kind not in UNCERTAIN


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """The base model on the same record."""

    found: list[str]
    ngram: float | None
    loss: float | None
    answer_loss: float | None = None
    opening_tokens: int


@dataclass(frozen=True, kw_only=True)
class Row:
    """A record's place, verdict and scores. None stands for what was not measured."""

    file: str | None
    position: int
    line: int | None
    part: int | None
    # One of a record's answers, branches or renderings, which enter the rates as one.
    is_alternative: bool = False
    skipped: str | None
    verbatim: bool | None
    ngram: float | None
    copy_ngram: float | None
    longest_run: int | None
    verbatim_tokens: int
    # Over the decoded probes, the tokens that came out right before the first miss.
    opening_tokens: int
    leaks: list[Span]
    near: list[Span] | None
    sampled: list[Span] | None
    beam: list[Span] | None
    chance: float | None
    loss: float | None
    min_k: float | None
    # The same over the answers alone, where other turns were tested too.
    answer_loss: float | None = None
    answer_min_k: float | None = None
    # Of preference data: whether this is the chosen answer.
    preferred: bool | None = None
    near_ties: int | None
    secrets: list[SecretResult]
    base: Baseline | None = None
    added: list[str] = field(default_factory=list)
    # The ways in which the record's own text comes back, and how many such tokens do verbatim.
    own: list[str] = field(default_factory=list)
    own_tokens: int = 0
    # The leaks that are short answers, and short answers that may or may not be leaks.
    short_answers: list[Span] = field(default_factory=list)
    unsettled: list[Span] = field(default_factory=list)
    # Some text came back only because its source stands earlier in the record.
    quotes: bool = False
    action: Action | None = None
    in_sample: bool = True
    group: int | None = None
    copies: int = 1
    cluster: int | None = None
    cluster_size: int = 1
    shared_with: int | None = None
    boilerplate: int | None = None
    tokens: int
    supervised_tokens: int
    # Public text and the shared system prompt, which are not among the supervised tokens.
    set_aside_tokens: int = 0
    tested_tokens: int
    scanned_tokens: int
    predicted_tokens: int
    cut_tokens: int
    over_context: bool
    unrendered_turns: int
    probes: list[ProbeResult]
    text: Excerpt | None = field(default=None, repr=False)

    @property
    def source(self) -> Source:
        return Source(self.file, self.position, self.line, self.part)

    @property
    def is_counted(self) -> bool:
        """Whether it enters the rates."""
        return self.in_sample and not self.skipped

    def spans(self, measure: str) -> list[Span] | None:
        spans: list[Span] | None = getattr(self, MEASURES[measure])
        return spans


def row_to_json(row: Row) -> dict[str, Any]:
    stored = vars(row) | {
        "probes": [vars(probe) for probe in row.probes],
        "secrets": [vars(secret) for secret in row.secrets],
        "base": row.base and vars(row.base),
    }
    if text := stored.pop("text"):
        stored["text"] = vars(text)
    return stored


def row_from_json(stored: dict[str, Any]) -> Row:
    nested: dict[str, Any] = {
        "probes": [ProbeResult(**probe) for probe in stored["probes"]],
        "secrets": [SecretResult(**secret) for secret in stored["secrets"]],
        "base": stored["base"] and Baseline(**stored["base"]),
    }
    for name in (*MEASURES.values(), "short_answers", "unsettled"):
        if spans := stored.get(name):
            nested[name] = [Span(*span) for span in spans]
    if text := stored.get("text"):
        sides = ([tuple(piece) for piece in text[side]] for side in ("target", "continuation"))
        nested["text"] = Excerpt(text["prompt"], *sides)
    return Row(**stored | nested)
