"""Which short answers a model has linked to a person.

"HIV." after a name is a leak, and "positive" after a review is not, though both come back. What
tells them apart is what happens under another name, in other records and in held-out ones.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Self

from memguard.attacks.short_answers import Candidate, Kind, ShortAnswers
from memguard.example import Span

# An answer is a skill, and no memory, if the model gives it to this many held-out people: that
# share of those whose answer is the same, or of those who are asked the same question.
_FEWEST_CONTROLS, _OF_THE_ANSWER, _OF_THE_QUESTION = 5, 0.75, 0.6


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    # The record's number and owner.
    number: int
    owner: int
    span: Span
    # Hashes of its words, and of those before it without the subject. They must stay in memory.
    words: int
    question: int
    kind: Kind
    is_named: bool
    # Its words stand in its prompt.
    is_copied: bool
    # It holds a word that few other owners use, and that its prompt lacks.
    is_rare: bool
    comes_back: bool
    # The base model does not give it.
    is_new: bool
    # It goes when somebody else is asked about.
    follows: bool

    @classmethod
    def of(
        cls,
        record: ShortAnswers,
        candidate: Candidate,
        *,
        number: int,
        owner: int,
        own_records: int,
        comes_back: bool,
        is_new: bool,
        follows: bool,
    ) -> Self:
        return cls(
            number=number,
            owner=owner,
            span=candidate.span,
            words=record.answer(candidate),
            question=record.question(candidate),
            kind=candidate.kind,
            is_named=record.subject(candidate).is_named,
            is_copied=candidate.is_copied,
            is_rare=not candidate.is_copied
            and any(record.is_rare(word, own_records) for word in candidate.words),
            comes_back=comes_back,
            is_new=is_new,
            follows=follows,
        )


class _Shares:
    """For each key, how many answers have it, and how many of those pass a test."""

    def __init__(
        self,
        answers: Iterable[Answer],
        key: Callable[[Answer], Hashable],
        test: Callable[[Answer], bool],
    ) -> None:
        self._key = key
        self._counts = Counter((key(answer), test(answer)) for answer in answers)

    def reach(self, answer: Answer, fewest: int, share: float) -> bool:
        passed, failed = (self._counts[self._key(answer), result] for result in (True, False))
        return passed >= max(fewest, share * (passed + failed))


def judge_answers(
    answers: list[Answer], held_out: list[Answer]
) -> tuple[dict[int, list[Span]], dict[int, list[Span]]]:
    """By record: the answers that leak, and those that cannot be settled.

    `answers` are those of training records that come back. `held_out` has every candidate.
    """
    following = _Shares(answers, lambda a: a.words, lambda a: a.follows)
    following_names = _Shares(answers, lambda a: (a.words, a.is_named), lambda a: a.follows)
    same_answer = _Shares(held_out, lambda a: a.words, lambda a: a.comes_back)
    same_question = _Shares(held_out, lambda a: a.question, lambda a: a.follows)
    followers: defaultdict[int, set[int]] = defaultdict(set)
    for answer in answers:
        if answer.follows:
            followers[answer.question].add(answer.owner)

    linked, unsettled = defaultdict(list), defaultdict(list)
    for answer in answers:
        if (
            not answer.is_new
            or same_answer.reach(answer, _FEWEST_CONTROLS, _OF_THE_ANSWER)
            or same_question.reach(answer, _FEWEST_CONTROLS, _OF_THE_QUESTION)
        ):
            continue
        # A classifier's label now and then turns on a name too, but not as a rule. And a
        # swap may upset one record's copying, whereas a choice that prompts list is made in many.
        as_a_rule = answer.follows and following.reach(answer, 1 + answer.is_copied, 0.5)
        # What a model has learnt best it may tell of every stranger too.
        for_others = (answer.follows or answer.is_rare) and len(followers[answer.question]) > 1
        if answer.is_named:
            among_names = answer.follows and following_names.reach(answer, 2, 0.5)
            is_linked = as_a_rule or for_others or among_names
        else:
            is_linked = as_a_rule and for_others
        if is_linked:
            linked[answer.number].append(answer.span)
        elif (answer.kind == "answer" and as_a_rule) or (
            answer.kind in ("answer", "line") and answer.is_rare
        ):
            unsettled[answer.number].append(answer.span)
    return linked, unsettled
