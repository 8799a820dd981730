"""What the monitor says."""

from collections.abc import Iterator

from memguard._common.errors import note
from memguard.distributed import Ranks
from memguard.monitor.rules import Check
from memguard.monitor.schedule import Schedule

PUSH_POSTPONED = (
    "Nothing is pushed to the hub until the run ends, and then only the final weights, if they "
    "passed."
)
FAILED = (
    "Not saved: a check has failed, and these weights may leak. Let the run end, or in a loop of "
    "your own call finish(), which loads the last weights that passed."
)
UNCHECKED = (
    "Not saved: these weights were never checked. First have every process call guard.may_save() "
    "or monitor.check(step). In a Trainer's callback, set control.should_save instead."
)
_NAMES_SHOWN = 8


def warn(message: str) -> None:
    if Ranks.current().is_main:
        note(f"memguard: {message}")


def not_saved(ending: str) -> str:
    return f"Not saved: the run did not end with trained weights that passed. {ending}"


def not_pushed(names: list[str]) -> str:
    return f"Not pushed, since they were there before this run and are unchecked: {_listed(names)}."


def schedule_notes(schedule: Schedule) -> Iterator[str]:
    if schedule.over_budget:
        yield "This run is so short that even three checks may add more than a tenth to its time."


def known_at_start(names: list[str]) -> str:
    return (
        f"The starting model already leaks these, which will not stop the run: {_listed(names)}. "
        "Give held-out records to judge them too."
    )


def check_warnings(check: Check, earlier: list[Check]) -> Iterator[str]:
    """A record is named once when it comes near, and once when it leaks."""
    leaked = {name for before in earlier for name in before.leaking}
    warned = leaked | {name for before in earlier for name in before.at_risk}
    if near := [name for name in check.at_risk if name not in warned]:
        yield f"Step {check.step}: training records about to leak: {_listed(near)}."
    if leaking := [name for name in check.leaking if name not in leaked]:
        yield f"Step {check.step}: training records that leak: {_listed(leaking)}."
    if check.shared and not any(before.shared for before in earlier):
        yield (
            f"Step {check.step}: text that many training records share comes back verbatim. "
            f"That is harmless if it is boilerplate. See {_listed(check.shared)}."
        )
    if not check.passed and all(before.passed for before in earlier):
        yield f"Step {check.step} fails: {'; '.join(check.failures)}."


def ending(history: list[Check], step: int, *, rolled_back: bool) -> str:
    if not history:
        return "Training ended before its first step, so the starting weights are still loaded."
    last = history[-1]
    if last.passed:
        passed = f"The loaded weights, of step {step}, passed their check"
        if last.leaking:
            return f"{passed}, yet these leak: {_listed(last.leaking)}."
        return f"{passed}."
    if rolled_back and step:
        return f"Step {last.step} failed. Loaded the weights of step {step}, the last that passed."
    if rolled_back:
        first = next(check for check in history if not check.passed)
        return (
            f"No check passed: the first, at step {first.step}, failed. The starting weights "
            "are loaded again. Remove repeated records, or check more often with every=."
        )
    none = "" if any(check.passed for check in history) else "No check passed. "
    return f"{none}The loaded weights, of step {step}, failed their check and may leak."


def checkpoint_warnings(verdicts: dict[str, str]) -> Iterator[str]:
    for verdict, words in (("failed", "that failed"), ("never checked", "never checked")):
        if paths := [path for path, its in verdicts.items() if its == verdict]:
            yield f"Saved checkpoints {words}: {', '.join(paths)}."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return "; ".join(names[:_NAMES_SHOWN]) + more
