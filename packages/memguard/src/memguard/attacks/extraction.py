"""How hard an attacker tries."""

import math
from dataclasses import dataclass

from memguard._common.errors import InputError
from memguard.attacks.probes import PREFIX_LENGTHS

# Sampling "gives back" a target that it draws with at least this chance.
LIKELY = 0.5
_MAX_BEAMS = 256


@dataclass(frozen=True, kw_only=True)
class Extraction:
    """The attacks beyond greedy decoding.

    Attributes:
        temperature, top_k, top_p: How the model will be sampled, applied in that order.
            A top_k of 0 and a top_p of 1 cut nothing.
        tries: How many samples an attacker draws from one prompt.
        beams: The width of a beam search; 0 for none.
        prefixes: Prompt lengths to probe, in tokens, beside 12, 16 and 20.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    tries: int = 100
    beams: int = 0
    prefixes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        problems = {
            "temperature must be 0 or more": not 0 <= self.temperature < math.inf,
            "top_k must be 0 (off) or more": self.top_k < 0,
            "top_p must be over 0 and at most 1": not 0 < self.top_p <= 1,
            "tries must be 1 or more": self.tries < 1,
            f"beams must be from 0 (off) to {_MAX_BEAMS}": not 0 <= self.beams <= _MAX_BEAMS,
            "a prefix must be 1 token or more": any(length < 1 for length in self.prefixes),
        }
        if found := [problem for problem, is_found in problems.items() if is_found]:
            raise InputError(f"{'; '.join(found)}.")
        object.__setattr__(self, "prefixes", tuple(sorted({*self.prefixes} - {*PREFIX_LENGTHS})))


def chance_within(tries: int, log_prob: float) -> float:
    """That at least one of the tries draws a target with this log-probability."""
    once = math.exp(log_prob)
    return 1.0 if once >= 1 else -math.expm1(tries * math.log1p(-once))


def likely_log_prob(tries: int) -> float:
    return math.log(-math.expm1(math.log1p(-LIKELY) / tries))
