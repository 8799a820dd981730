"""One record's result, as the report stores it."""

from dataclasses import dataclass, field
from typing import Any

from memguard.example import Source, Span
from memguard.method.measuring import Measurement, tokens_in
from memguard.method.ngrams import ngram_score
from memguard.method.probes import TARGET_TOKENS

# A piece of text, and whether it matches the other side.
Marked = list[tuple[str, bool]]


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
class Row:
    """A record's place, verdict and scores. A skipped record's verdict is None, not False."""

    file: str | None
    position: int
    line: int | None
    part: int | None
    skipped: str | None
    verbatim: bool | None
    ngram: float | None
    copy_ngram: float | None
    longest_run: int | None
    verbatim_tokens: int
    leaks: list[Span]
    copies: int | None = None
    shared_with: int | None = None
    tokens: int
    supervised_tokens: int
    tested_tokens: int
    predicted_tokens: int | None
    cut_tokens: int
    over_context: bool
    unrendered_turns: int
    probes: list[ProbeResult]
    text: Excerpt | None = field(default=None, repr=False)

    @property
    def source(self) -> Source:
        return Source(self.file, self.position, self.line, self.part)

    def to_json(self) -> dict[str, Any]:
        stored = vars(self) | {"probes": [vars(probe) for probe in self.probes]}
        if text := stored.pop("text"):
            stored["text"] = vars(text)
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Row":
        nested: dict[str, Any] = {
            "probes": [ProbeResult(**probe) for probe in stored["probes"]],
            "leaks": [Span(*span) for span in stored["leaks"]],
        }
        if text := stored.get("text"):
            sides = ([tuple(piece) for piece in text[side]] for side in ("target", "continuation"))
            nested["text"] = Excerpt(text["prompt"], *sides)
        return cls(**stored | nested)


def make_row(measured: Measurement, *, context: int, text: Excerpt | None) -> Row:
    example, leaks, hits = measured.example, measured.leaks, measured.hits
    supervised = int(example.supervised.sum()) + example.cut_tokens
    skipped = None
    if not measured.counted:
        skipped = "too short" if supervised else "no supervised token"
    return Row(
        file=example.source.file,
        position=example.source.position,
        line=example.source.line,
        part=example.source.part,
        skipped=skipped,
        verbatim=None if skipped else bool(leaks),
        ngram=measured.ngram,
        copy_ngram=_copy_ngram(measured),
        longest_run=None if hits is None else max((run.size for run in measured.runs), default=0),
        verbatim_tokens=tokens_in(leaks),
        leaks=sorted(set(leaks)),
        tokens=len(example),
        supervised_tokens=supervised,
        tested_tokens=measured.tested,
        predicted_tokens=None if hits is None else int(hits.sum()),
        cut_tokens=example.cut_tokens,
        over_context=len(example) > context,
        unrendered_turns=example.unrendered_turns,
        probes=[
            ProbeResult(
                kind=outcome.probe.kind,
                start=outcome.probe.start,
                k=outcome.probe.prefix,
                target_tokens=outcome.probe.target.size,
                counted=outcome.probe.counted,
                verbatim=outcome.verbatim,
                ngram=outcome.ngram,
            )
            for outcome in measured.outcomes
        ],
        text=text,
    )


def _copy_ngram(measured: Measurement) -> float | None:
    """The trivial baseline: the score of answering with the end of the prompt."""
    ids = measured.example.ids
    scores = [
        ngram_score(ids[max(probe.start, first - TARGET_TOKENS) : first], ids[first:stop])
        for probe in (outcome.probe for outcome in measured.counted if outcome.ngram is not None)
        for first, stop in [probe.target]
    ]
    return sum(scores) / len(scores) if scores else None
