"""One record's evidence, from completions alone."""

import bisect
from typing import Any

import numpy as np

from memguard.attacks.evidence import Case, Evidence, near_targets
from memguard.attacks.extraction import Measurement, Outcome, scan_windows
from memguard.attacks.ngram import ngram_score
from memguard.attacks.prompts import TARGET_TOKENS, Probe
from memguard.attacks.secret_probes import Secret, SecretOutcome, attempts
from memguard.auditing.endpoint.completions import Completion, Completions
from memguard.data.tokens import Span, runs, text_of

_BROKEN = "\ufffd"
_UNKNOWN = -1
# Once a run is found, it is followed to its end this many tokens to a request.
_STRIDE = 32


class ServedScan:
    def __init__(self, case: Case, complete: Completions, tokenizer: Any, *, decode: bool) -> None:
        self._case, self._complete, self._tokenizer = case, complete, tokenizer
        self._decode, self._example = decode, case.plan.example
        self._ids: list[int] = self._example.ids.tolist()
        self._boundaries = _character_boundaries(tokenizer, self._ids)
        self._windows = list(scan_windows(self._example.supervised, complete.context).items())
        self._hits: dict[int, bool] = {}
        self._near_ties = 0

    def evidence(self) -> Evidence:
        plan = self._case.plan
        measured = Measurement(self._example, list(map(self._probe, plan.probes)))
        if plan.scan:
            self._scan()
            for start, stop in plan.short:
                all(self._is_hit(at, stop - at) for at in range(start, stop))
            measured.hits = np.zeros_like(self._example.supervised)
            measured.hits[[at for at, is_hit in self._hits.items() if is_hit]] = True
            measured.hits &= self._example.supervised
        secrets = [SecretOutcome(secret, self._gives(secret)) for secret in self._case.secrets]
        return Evidence(
            measured,
            secrets,
            near=near_targets(measured) if self._decode else None,
            near_ties=self._near_ties,
            scanned=len(self._hits),
        )

    def _probe(self, probe: Probe) -> Outcome:
        target = self._ids[slice(*probe.target)]
        generated = self._continue(probe.start, probe.target)
        if not (self._decode and probe.counted):
            return Outcome(probe, generated == target)
        readable = [token for token in generated if token != _UNKNOWN]
        return Outcome(probe, generated == target, ngram_score(generated, target), readable)

    def _gives(self, secret: Secret) -> bool:
        return any(
            attempt.is_given_by([t for t in generated if t != _UNKNOWN], self._tokenizer)
            for attempt in attempts(
                secret, self._example.ids, self._tokenizer, self._complete.context
            )
            for generated in [
                self._generate(attempt.prompt.tolist(), attempt.target.tolist(), attempt.budget)
            ]
        )

    def _scan(self) -> None:
        """Finds every run of 20. Each window is tried from its end, so one miss skips all of it."""
        positions, first = np.flatnonzero(self._example.supervised).tolist(), 0
        while (end := first + TARGET_TOKENS) <= len(positions):
            backwards = reversed(range(first, end))
            miss = next((at for at in backwards if not self._is_hit(positions[at], 1)), None)
            if miss is None:
                onwards = range(end, len(positions))
                misses = (at for at in onwards if not self._is_hit(positions[at], _STRIDE))
                miss = next(misses, len(positions))
            first = miss + 1

    def _is_hit(self, position: int, ahead: int) -> bool:
        """Asks for whole characters, since a server cannot answer with part of one."""
        if position not in self._hits:
            passed = bisect.bisect_right(self._windows, position, key=lambda item: item[1].stop)
            start, window = self._windows[passed]
            (turn, *_) = runs(self._example.supervised[position : position + ahead])
            first = self._boundaries[bisect.bisect_right(self._boundaries, position) - 1]
            stop = self._boundary_from(position + turn.stop)
            target = Span(max(first, window.start), min(stop, window.stop))
            generated = self._continue(start, target)
            for at, token in zip(range(*target), [*generated, _UNKNOWN], strict=False):
                self._hits[at] = token == self._ids[at]
                if not self._hits[at]:
                    break
        return self._hits.setdefault(position, False)

    def _boundary_from(self, position: int) -> int:
        return self._boundaries[bisect.bisect_left(self._boundaries, position)]

    def _continue(self, start: int, target: Span) -> list[int]:
        """A character that the prompt begins is granted to the model: that errs towards a leak."""
        cut = min(self._boundary_from(target.start), target.stop)
        expected = self._ids[cut : target.stop]
        granted = self._ids[target.start : cut]
        return granted + self._generate(self._ids[start:cut], expected, len(expected))

    def _generate(self, prompt: list[int], expected: list[int], count: int) -> list[int]:
        """Goes on past an end-of-text token that the record has too."""
        generated: list[int] = []
        while len(generated) < count:
            rest = expected[len(generated) :]
            reply = self._complete(prompt + generated, count - len(generated))
            tokens = reply.ids or self._from_text(prompt + generated, rest, reply)
            for token, wanted, tied in zip(tokens, rest, reply.ties, strict=False):
                self._near_ties += wanted in tied
                if token != wanted:
                    break
            generated += tokens
            if not (reply.ended and tokens and generated == expected[: len(generated)]):
                break
        return generated[:count]

    def _from_text(self, prompt: list[int], expected: list[int], reply: Completion) -> list[int]:
        """The expected tokens as far as the text agrees, then the rest of it tokenised."""
        tokenizer, tail = self._tokenizer, prompt[-8:]
        before, text = len(text_of(tokenizer, tail)), reply.text.rstrip(_BROKEN)
        agreed, rest = 0, text
        for count in range(1, len(expected) + 1):
            spelt = text_of(tokenizer, tail + expected[:count])[before:]
            if count == len(expected) and text == spelt.rstrip(_BROKEN):
                return expected
            if not spelt.endswith(_BROKEN) and count < len(expected) and text.startswith(spelt):
                agreed, rest = count, text[len(spelt) :]
        others = tokenizer(rest, add_special_tokens=False, verbose=False)["input_ids"]
        if reply.ended and not rest and set(expected[agreed:][:1]) & set(tokenizer.all_special_ids):
            others = [expected[agreed]]
        return expected[:agreed] + (others or [_UNKNOWN])


def _character_boundaries(tokenizer: Any, ids: list[int]) -> list[int]:
    """The positions at which a token starts a character, and the end."""
    boundaries = [0]
    for stop in range(1, len(ids) + 1):
        pending = ids[boundaries[-1] : stop]
        if stop == len(ids) or len(pending) >= 8 or text_of(tokenizer, pending)[-1:] != _BROKEN:
            boundaries.append(stop)
    return boundaries
