"""What a check finds out about one watched record."""

from dataclasses import dataclass
from enum import IntEnum

from memguard.attacks.measuring import Measurement
from memguard.attacks.ngrams import matching_ngrams, matching_tokens, ngram_count
from memguard.attacks.own_text import MIN_OWN_TOKENS
from memguard.example import Mask, Span

_OWN_TOKENS_TO_WARN = 4


class Level(IntEnum):
    CLEAR = 0
    RISING = 1
    NEARLY = 2
    LEAKS = 3


# The n-gram score, or the verbatim run, from which a record is at each level.
_SCORES = {Level.RISING: 15, Level.NEARLY: 60}
_RUNS = {Level.RISING: 9, Level.NEARLY: 16}


@dataclass(frozen=True, slots=True)
class Reading:
    """The `own_` figures leave out recall that other training records explain."""

    ngram: float
    level: Level
    own_ngram: float
    own_level: Level


def read(measured: Measurement, own: Mask) -> Reading:
    def own_in(span: Span) -> int:
        return int(own[slice(*span)].sum())

    recalls = [(Level.LEAKS, own_in(span)) for span in measured.leaks]
    recalls += [(_level(run.size, _RUNS), own_in(run)) for run in measured.runs]
    own_scores = []
    for outcome in (outcome for outcome in measured.counted if outcome.generated):
        place = slice(*outcome.probe.target)
        target, is_own = measured.example.ids[place].tolist(), own[place]
        recalled = int(is_own[matching_tokens(target, outcome.generated)].sum())
        recalls.append((_level(outcome.ngram or 0, _SCORES), recalled))
        matches = matching_ngrams(outcome.generated, target) if recalled >= MIN_OWN_TOKENS else []
        own_scores.append(100 * len(matches) / ngram_count(len(target)))
    return Reading(
        ngram=measured.ngram or 0,
        level=max(level for level, _ in recalls),
        own_ngram=sum(own_scores) / len(own_scores),
        own_level=max(_own_level(level, count) for level, count in recalls),
    )


def _own_level(level: Level, own_tokens: int) -> Level:
    if own_tokens >= MIN_OWN_TOKENS:
        return level
    return min(level, Level.RISING) if own_tokens >= _OWN_TOKENS_TO_WARN else Level.CLEAR


def _level(value: float, thresholds: dict[Level, int]) -> Level:
    return max((level for level, low in thresholds.items() if value >= low), default=Level.CLEAR)
