"""The records that a monitor probes, fixed for the whole run."""

import hmac
import itertools
from dataclasses import dataclass, replace

from memguard.attacks.extraction import measure
from memguard.attacks.language_model import LanguageModel
from memguard.attacks.prompts import PREFIX_LENGTHS, Plan, plan_probes
from memguard.data.tokens import Example, Mask
from memguard.distributed import Ranks
from memguard.monitor.repetition import Repetition
from memguard.monitor.rules import Reading, read

_BATCH_TOKENS = 4096


@dataclass(frozen=True, eq=False)
class Watched:
    plan: Plan
    own: Mask

    @property
    def name(self) -> str:
        return str(self.plan.example.source)


@dataclass(frozen=True)
class Watchlist:
    sample: list[Watched]
    repeated: list[Watched]
    held_out: list[Watched]

    @property
    def training(self) -> list[Watched]:
        """Each once, although a repeated record may be in the sample too."""
        return list(dict.fromkeys([*self.sample, *self.repeated]))

    def digest(self, key: str) -> str:
        everything = [*self.sample, *self.repeated, *self.held_out]
        content = b"".join(watched.plan.example.content() for watched in everything)
        return hmac.digest(key.encode(), content, "sha256").hex()


def make_watchlist(
    groups: list[list[Example]], repetition: Repetition, *, seed: int, context: int, every_k: bool
) -> Watchlist:
    """`groups` are the sample, the most repeated records and the held-out ones."""
    distinct = {example.identity(): example for example in itertools.chain(*groups)}
    masks = repetition.own_tokens(list(distinct.values()))
    watched = {
        identity: Watched(_plan(example, number, seed, context, every_k), own)
        for number, ((identity, example), own) in enumerate(
            zip(distinct.items(), masks, strict=True)
        )
    }
    return Watchlist(*([watched[example.identity()] for example in group] for group in groups))


def _plan(example: Example, number: int, seed: int, context: int, every_k: bool) -> Plan:
    """The scan covers every position. One decoded probe is enough for a mean over many records."""
    plan = plan_probes(example, seed=f"{seed}:{number}", context=context)
    counted = [probe for probe in plan.probes if probe.counted]
    plain = [probe for probe in counted if probe.kind == "plain"]
    if plain:
        decoded = plain if every_k else [plain[number % len(PREFIX_LENGTHS) % len(plain)]]
    else:
        decoded = [max(counted, key=lambda probe: probe.target.size)]
    # An answer's verdict comes free with the scan.
    undecoded = [probe for probe in counted if probe.kind != "plain" and probe not in decoded]
    return replace(plan, probes=decoded + undecoded, undecoded=frozenset(undecoded))


def probe(
    model: LanguageModel, records: list[Watched], ranks: Ranks, *, share: bool
) -> dict[Watched, Reading]:
    """The same readings on every rank.

    Unless they `share` the records, all ranks make the same forward calls, as FSDP needs.
    """
    mine = records[ranks.index :: ranks.count] if share else records

    def measure_mine() -> list[Reading]:
        plans = [watched.plan for watched in mine]
        results = measure(model, plans, depth="ngram", batch_tokens=_BATCH_TOKENS)
        return [read(result, watched.own) for result, watched in zip(results, mine, strict=True)]

    by_rank = ranks.each(measure_mine)
    if not share:
        return dict(zip(records, by_rank[0], strict=True))
    return {
        watched: by_rank[index % ranks.count][index // ranks.count]
        for index, watched in enumerate(records)
    }
