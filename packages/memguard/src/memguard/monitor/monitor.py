"""The monitor, for any training loop."""

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sized
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard.attacks.language_model import LanguageModel, evaluating, unwrapped
from memguard.data.corpus import Corpus
from memguard.data.options import DataOptions, Entries
from memguard.data.public import Public
from memguard.data.sources import Records
from memguard.data.tokens import Example
from memguard.distributed import Ranks, sharding_of
from memguard.errors import VerdictError
from memguard.hf_compat import forbid_repacking
from memguard.monitor import messages
from memguard.monitor.rollback import SaveLock, Snapshots, check_can_restore
from memguard.monitor.rules import (
    Check,
    Evidence,
    Level,
    Outcome,
    Reading,
    could_fail,
    failures,
    metrics_of,
    names_at,
    names_of_shared,
)
from memguard.monitor.schedule import Machine, MonitorSettings, RunSize
from memguard.monitor.selection import Selection
from memguard.monitor.state import State
from memguard.monitor.watchlist import Watched, probe


class Monitor:
    """Checks a fixed sample of records as training goes, and keeps the last weights that passed.

        monitor = Monitor(model, tokenizer, records, held_out=others)
        for step, batch in enumerate(batches, 1):
            ...
            if monitor.due(step) and not monitor.check(step).passed:
                break
        print(monitor.finish(step).message)

    In a process group, every rank makes every call, with all the records, and gets one answer.
    Unless `settings.stop` is false, the model's `save_pretrained` writes only weights that passed,
    and raises `VerdictError` for others.

    Args:
        records: The training set, best as the very token ids and labels that the loop uses.
        held_out: Records like them that are not trained on. Without, step 0 is the reference.
        public: What the model is meant to learn, as in `DataOptions`. It is not watched.
        run: The size of the run, from which `due` gets its interval unless `settings` has one.
        folder: Where to keep the weights that passed. Without, they stay in CPU memory.
        state: A `state_dict()` to resume from.
        already_tuned: The model has seen these records before, so it is no reference for them
            and nothing to go back to.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        records: Records,
        *,
        held_out: Records | None = None,
        public: Entries | Public = (),
        settings: MonitorSettings | None = None,
        run: RunSize | None = None,
        folder: str | os.PathLike[str] | None = None,
        state: dict[str, Any] | None = None,
        already_tuned: bool = False,
    ) -> None:
        self._model, self._ranks = unwrapped(model), Ranks.current()
        self.settings = settings = settings or MonitorSettings()
        check_can_restore(self._model)
        forbid_repacking(self._model)
        self._sharded = sharding_of(self._model) is not None
        public = Public.of(public, tokenizer)
        training, unseen = (
            map(public.private, _examples(some, tokenizer)) for some in (records, held_out)
        )
        selection = Selection(training, unseen, tokenizer, settings)
        chosen = asdict(settings) | {"rule": repr(settings.rule)}
        with evaluating(self._model) as reader:
            if state is None:
                self._state = State(chosen, selection.schedule(run, self._machine(reader)))
            else:
                self._state = State.from_json(state)
            self._watched = selection.watchlist(self._state.schedule.sample, reader.context)
            for watched in [*self._watched.training, *self._watched.held_out]:
                example = watched.plan.example
                reader.check_id(int(example.ids.max()), example.source)
        self._snapshots = Snapshots(
            self._model,
            None if folder is None else Path(folder).expanduser(),
            self._state.run,
            self._ranks,
        )
        # Fingerprints of the weights at the start, at the latest check, and that may be saved.
        self._untuned: list[int] | None = None
        self._checked: list[int] | None = None
        self._approved: list[int] | None = None
        # Steps whose weights a saved checkpoint may need.
        self._pinned: Collection[int] = ()
        self._step = 0
        self._lost: int | None = None
        self.lock = SaveLock(self._model)
        # How the owner of the loop checks weights that are about to be saved. The model keeps
        # its monitor alive, and must not keep an optimiser alive with it.
        self.on_demand: weakref.WeakMethod[Callable[[], object]] | None = None

        digest = self._watched.digest(self._state.key)
        if state is None:
            self._state.digest = digest
            if not already_tuned:
                self._begin()
        else:
            self._resume(chosen, digest)
        if not settings.stop:
            self.lock.open(whoever_closed=True)
        self._close_lock()
        for note in [
            *selection.notes,
            *public.notes,
            *messages.schedule_notes(self._state.schedule),
        ]:
            messages.warn(note)

    @property
    def every(self) -> int | None:
        return self._state.schedule.every

    @property
    def history(self) -> list[Check]:
        return list(self._state.history)

    @property
    def should_stop(self) -> bool:
        return self._state.stopped_at is not None

    @property
    def can_roll_back(self) -> bool:
        return self._state.fallback is not None

    def due(self, step: int) -> bool:
        if self.every is None:
            raise InputError(
                "This monitor has no interval. Give it run=RunSize(...) or "
                "settings=MonitorSettings(every=...), or call check() when you choose."
            )
        self._snapshots.track()  # some weights may train only between two checks
        self._step = step
        self._close_lock()
        return self._state.schedule.is_due(step)

    def check(self, step: int) -> Check:
        """Probe the weights as they are now, and keep them if they pass."""
        if step < 1:
            raise InputError("Steps count from 1: step 0 is the model before training.")
        check = self._judge(step)
        for warning in messages.check_warnings(check, self._state.history):
            messages.warn(warning)
        history = self._state.history
        if check.passed and history and history[-1].passed and history[-1].step == step:
            history.pop()  # checked again, as on a resume
        history.append(check)
        self._checked = self._snapshots.fingerprint()
        self._approved = self._checked if check.passed else None
        self._close_lock()
        if self.settings.stop and not self.should_stop:
            if not check.passed:
                self._state.stopped_at = step
            # A warm-up's first step changes nothing, and must not pass for a tuned model.
            elif any(self._ranks.each(lambda: self._checked != self._untuned)):
                self._keep(step)
        return check

    def finish(self, step: int) -> Outcome:
        """Check the loaded weights, those of `step`, and go back if they fail."""
        state = self._state
        if step and not self.is_checked() and not self._follows_stop(step):
            self.check(step)
        last = state.history[-1] if state.history else None
        rolled_back = last is not None and not last.passed and self.can_roll_back
        if rolled_back:
            step = self.roll_back()
        outcome = Outcome(
            passed=step > 0 and (rolled_back or state.history[-1].passed),
            step=step,
            stopped_at=state.stopped_at,
            rolled_back=rolled_back,
            message=messages.ending(state.history, step, rolled_back=rolled_back),
        )
        if self._lost is not None and not (outcome.passed or rolled_back):
            messages.warn(f"The kept weights of step {self._lost} are no longer there.")
        if rolled_back or not outcome.passed or (last and last.leaking):
            messages.warn(outcome.message)
        if outcome.passed:
            self.lock.open()
        elif self.settings.stop:
            self.lock.seal(self._snapshots.weights(), messages.not_saved(outcome.message))
        return outcome

    def is_checked(self) -> bool:
        """Whether the loaded weights are those of the latest check."""
        return all(self._ranks.each(lambda: self._snapshots.fingerprint() == self._checked))

    def roll_back(self) -> int:
        """Load the last weights that passed, or else the starting ones, and give their step."""
        if (step := self._state.fallback) is None:
            raise InputError("The monitor has kept no weights to go back to.")
        self._snapshots.restore(step)
        self._approved = self._snapshots.fingerprint() if step else None
        return step

    def pin(self, steps: Iterable[int]) -> None:
        """Keep what a resume from a checkpoint saved at any of these steps would go back to."""
        kept = [0, *(check.step for check in self._state.history if check.passed)]
        self._pinned = {max(step for step in kept if step <= saved) for saved in steps}

    def state_dict(self) -> dict[str, Any]:
        return self._state.to_json()

    def _close_lock(self) -> None:
        if self.settings.stop:
            self.lock.close(self._before_saving)

    def _before_saving(self) -> None:
        """Often only the main rank saves, so this must wait for no other."""
        if self._snapshots.fingerprint() == self._approved:
            return
        if self._ranks.count == 1 and self.on_demand and (check := self.on_demand()):
            check()
        elif self._ranks.count == 1 and not self.should_stop:
            self.check(max([self._step, 1, *(check.step + 1 for check in self.history[-1:])]))
        if self._snapshots.fingerprint() != self._approved:
            raise VerdictError(messages.FAILED if self.should_stop else messages.UNCHECKED)

    def _follows_stop(self, step: int) -> bool:
        """Weights trained on past a failing check are not given a second chance."""
        state = self._state
        is_later = state.stopped_at is not None and step >= state.stopped_at
        return is_later and not state.history[-1].passed

    def _machine(self, reader: LanguageModel) -> Machine:
        sizes = [(weight.numel(), weight.requires_grad) for weight in self._model.parameters()]
        trainable = sum(size for size, trains in sizes if trains) / sum(size for size, _ in sizes)
        return Machine(reader.device.type == "cpu", self._ranks.count, trainable)

    def _begin(self) -> None:
        if not self._watched.held_out:
            with evaluating(self._model) as reader:
                readings = self._probe(reader, self._watched.training)
            self._state.at_start = list(readings.values())
            if known := names_at({w.name: read for w, read in readings.items()}, Level.LEAKS):
                messages.warn(messages.known_at_start(known))
        if self.settings.stop:
            self._keep(0)
            self._approved = self._untuned = self._snapshots.fingerprint()

    def _resume(self, settings: dict[str, Any], digest: str) -> None:
        state = self._state
        changed = [name for name, value in settings.items() if state.settings[name] != value]
        if not changed and digest != state.digest:
            changed = ["the training or held-out records, or what is public in them"]
        if changed:
            raise InputError(
                f"The monitor cannot resume, because these have changed: {', '.join(changed)}. "
                "Restore them, or start a new run from these weights."
            )
        if state.fallback is not None and not self._snapshots.has(state.fallback):
            self._lost, state.fallback = state.fallback, None

    def _keep(self, step: int) -> None:
        self._snapshots.save(step)
        self._state.fallback = step
        self._snapshots.keep_only({step, *self._pinned})

    def _judge(self, step: int) -> Check:
        watched, rule = self._watched, self.settings.rule
        frugal = self._state.schedule.frugal and bool(watched.held_out)
        before = dict(zip(watched.training, self._state.at_start, strict=False))
        with evaluating(self._model) as reader:
            now = self._probe(reader, watched.training + ([] if frugal else watched.held_out))
            evidence = Evidence(
                sample=[now[record] for record in watched.sample],
                repeated=[now[record] for record in watched.repeated],
                sample_at_start=[before[record] for record in watched.sample if before],
                repeated_at_start=[before[record] for record in watched.repeated if before],
            )
            if frugal and could_fail(rule, evidence, len(watched.held_out)):
                now |= self._probe(reader, watched.held_out)
        held_out = [now[record] for record in watched.held_out if record in now]
        evidence = replace(evidence, held_out=held_out)
        is_spared = bool(watched.held_out) and not held_out
        named = {record.name: now[record] for record in watched.training}
        return Check(
            step=step,
            failures=[] if is_spared else failures(rule, evidence),
            metrics=metrics_of(evidence),
            leaking=names_at(named, Level.LEAKS),
            at_risk=names_at(named, Level.NEARLY, Level.RISING),
            shared=names_of_shared(named),
        )

    def _probe(self, reader: LanguageModel, records: list[Watched]) -> dict[Watched, Reading]:
        return probe(reader, records, self._ranks, share=not self._sharded)


def _examples(records: Records | None, tokenizer: Any) -> Iterable[Example]:
    if records is None or (isinstance(records, Sized) and not len(records)):
        return ()
    return Corpus(records, tokenizer, DataOptions()).read()
