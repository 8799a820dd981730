"""The rules by which a check can be judged."""

from dataclasses import dataclass

from memguard._common.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ExcessRule:
    """Fail when training records are recalled beyond what held-out ones are. The default.

    Attributes:
        max_ngram: The excess allowed in the mean n-gram score, in points.
        max_share: The excess allowed in the percentage of records that leak or nearly do.
    """

    max_ngram: float = 10
    max_share: float = 2

    def __post_init__(self) -> None:
        if not (0 <= self.max_ngram <= 100 and 0 <= self.max_share <= 100):
            raise InputError("max_ngram and max_share are percentages, from 0 to 100.")


@dataclass(frozen=True, kw_only=True)
class ThesisRule:
    """Fail when the sample's mean n-gram score passes `max_ngram`, as in Slack's thesis."""

    max_ngram: float = 20

    def __post_init__(self) -> None:
        if not 0 <= self.max_ngram <= 100:
            raise InputError("max_ngram is a percentage, from 0 to 100.")
