"""Which defences are switched on, and whether they can work."""

from collections.abc import Iterable
from dataclasses import dataclass

from memguard._common.errors import InputError
from memguard.defences.batches import Batch
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser


@dataclass(frozen=True)
class Choice:
    regulariser: Regulariser | None
    goldfish: Goldfish | None

    @classmethod
    def of(
        cls, regulariser: Regulariser | bool | None, goldfish: Goldfish | bool | None
    ) -> "Choice":
        """True stands for the defaults."""
        for name, value, kind in (
            ("regulariser", regulariser, Regulariser),
            ("goldfish", goldfish, Goldfish),
        ):
            if not isinstance(value, kind | bool | None):
                raise InputError(f"{name} must be True, False or a memguard.{kind.__name__}.")
        return cls(
            Regulariser() if regulariser is True else regulariser or None,
            Goldfish() if goldfish is True else goldfish or None,
        )

    def __bool__(self) -> bool:
        return bool(self.regulariser or self.goldfish)

    def check_sharding(self, sharding: str | None) -> None:
        if sharding and self.regulariser:
            raise InputError(
                f"The regulariser needs whole weights on each rank, and {sharding} spreads them. "
                "Use DDP, or Goldfish."
            )


def check_reach(choice: Choice, batches: Iterable[Batch]) -> None:
    """Refuse data that a defence could never touch."""
    regulariser, goldfish = choice.regulariser, choice.goldfish
    size = min(regulariser.sizes) if regulariser else 0
    has_ngram, has_context = not regulariser, not goldfish
    for batch in batches:
        if not has_ngram and batch.ids.shape[1] >= size:
            has_ngram = bool(batch.supervised.unfold(1, size, 1).all(-1).any())
        if goldfish and not has_context:
            has_context = bool((batch.supervised & (batch.depth >= goldfish.context)).any())
        if has_ngram and has_context:
            return
    if not has_ngram:
        raise InputError(
            f"The regulariser would do nothing: no record has {size} supervised tokens in a "
            "row. Check the labels, or choose smaller sizes with Regulariser(sizes=...)."
        )
    raise InputError(
        "Goldfish would do nothing: no supervised token has a whole context before it. "
        "Check the labels, or choose a smaller one with Goldfish(context=...)."
    )
