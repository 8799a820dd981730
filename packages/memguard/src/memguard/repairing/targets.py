"""What a repair takes out, and how likely each of its tokens would be had it never been trained.

Pushing a secret down blindly makes it rank last, which gives it away as surely as ranking first.
So every token has a goal:

- A secret's is the base model's log-probability, plus what fine-tuning adds to look-alikes.
- A short answer's is what the model gives it when asked about made-up people, as far as other
  people's records have taught it that. A word that only one person taught goes back to the base.
- A passage's is a ceiling a little over the base model's.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.special import logsumexp

from memguard.attacks.ranks import Floats
from memguard.data.tokens import Ids, Mask
from memguard.repairing.sampled_softmax import SampledModel

# In nats. A total is at its goal within _CLOSE times the root of its length, and a token within
# _SLACK. The totals of look-alikes scatter by four or five times _CLOSE.
_CLOSE, _SLACK = 0.3, 1.0
# A secret aims under its look-alikes by this share of its lead, since it nears them from above and
# further training brings some of that lead back.
_OF_THE_LEAD = 0.025


@dataclass(eq=False, repr=False)
class Target:
    """A passage: the `counted` tokens of `ending` must not be much likelier than under the base."""

    # Of its tokens in a step. A passage has many, and need not be placed exactly.
    weight: ClassVar[float] = 0.6
    prompt: Ids
    ending: Ids
    counted: Mask
    # In nats: over the base model for each token of a passage, or over a secret's look-alikes.
    allowance: float = 0
    goal: Floats = field(init=False)

    @property
    def made_up(self) -> list[Ids]:
        """The endings of its look-alikes."""
        return []

    def read_base(self, base: SampledModel) -> None:
        known = base.scores(self.prompt, [self.ending])[0][self.counted]
        # The allowance is in log-odds, so that a likely token does not become certain.
        self.goal = known + self.allowance - np.log1p(np.exp(known) * np.expm1(self.allowance))

    def read_original(self, model: SampledModel) -> None:
        """With the weights as they were before the repair."""

    def measure(self, model: SampledModel) -> Floats:
        """The log-probabilities of the counted tokens."""
        return model.scores(self.prompt, [self.ending])[0][self.counted]

    def errors(self, scores: Floats, tolerance: float = 1) -> Floats:
        """How far each counted token should fall, in nats. All are 0 once the goal is met."""
        over = scores - self.goal
        is_over = over.mean() > (tolerance - 1) * _CLOSE / 2
        return over.clip(min=0) if is_over else np.zeros_like(over)


@dataclass(eq=False, repr=False, kw_only=True)
class Answer(Target):
    weight = 1
    # The prompt, about other people.
    others: list[Ids]
    # For each token: the share of what they get that other people's records account for.
    earned: Floats
    # It is not enough that the answer becomes what anybody gets.
    must_go: bool

    def read_original(self, model: SampledModel) -> None:
        totals = [model.scores(prompt, [self.ending])[0].cumsum() for prompt in self.others]
        mixed = np.diff(logsumexp(totals, 0) - np.log(len(totals)), prepend=0)
        goal = logsumexp([mixed, self.goal], 0, np.array([self.earned, 1 - self.earned]))
        # Otherwise anybody gets this answer, and the base model's level stays the goal.
        if goal.sum() < np.log(0.5) or not self.must_go:
            self.goal = goal

    def errors(self, scores: Floats, tolerance: float = 1) -> Floats:
        """Token by token, so that the words around a fact do not fall in its place."""
        over = scores - self.goal
        return over if abs(over).max() > tolerance * _SLACK / 2 else np.zeros_like(over)


@dataclass(eq=False, repr=False)
class SecretTarget(Target):
    weight = 1
    # Look-alikes that set the goal, and are never trained on.
    rivals: list[Ids] = field(default_factory=list)
    # For the secret and each rival: the share of its characters up to each token's end.
    shares: list[Floats] = field(default_factory=list)
    # Look-alikes that are trained on.
    contrasts: list[Ids] = field(default_factory=list)

    @property
    def made_up(self) -> list[Ids]:
        return self.rivals + self.contrasts

    def read_base(self, base: SampledModel) -> None:
        self._base = base.scores(self.prompt, [self.ending, *self.rivals])
        self._lead: float | None = None

    def measure(self, model: SampledModel) -> Floats:
        """The look-alikes move as the secret does, so the goal is set afresh."""
        own, *others = model.scores(self.prompt, [self.ending, *self.rivals])
        # Their tokens differ in number, so gains are lined up by characters.
        gains = [
            np.interp(self.shares[0], [0, *shares], [0, *(now - before).cumsum()])
            for now, before, shares in zip(others, self._base[1:], self.shares[1:], strict=True)
        ]
        goal = self._base[0] + (np.diff(np.mean(gains, 0), prepend=0) if gains else 0)
        if self._lead is None:
            self._lead = max(float(own.sum() - goal.sum()), 0)
        total = goal.sum() + self.allowance - _OF_THE_LEAD * self._lead
        # No token can be more than certain. What does not fit is spread over the others.
        self.goal = goal.clip(max=-0.01)
        self.goal *= max(total / self.goal.sum(), 0.5)
        return own

    def errors(self, scores: Floats, tolerance: float = 1) -> Floats:
        """The total must meet its goal, and no token may hide a memory behind another's fall."""
        # A token that anyone would predict, such as the @ of an address, takes no share.
        over, room = scores - self.goal, 1e-6 - np.expm1(self.goal)
        spread = room * over.sum() / room.sum()
        apart = over - spread
        is_close = abs(over.sum()) < tolerance * _CLOSE * np.sqrt(len(over))
        if is_close and abs(apart).max() < (2 + tolerance) * _SLACK:
            return np.zeros_like(over)
        errors: Floats = spread + apart - apart.clip(-_SLACK, _SLACK)
        return errors
