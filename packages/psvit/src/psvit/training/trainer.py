"""The training loop, for any examples and any validation."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit import storage
from psvit._common.errors import InputError, note
from psvit._common.progress import progress_bar
from psvit.data.clips import FIRST_REHEARSED
from psvit.model.network import PSViT
from psvit.training.batches import Examples, batches
from psvit.training.board import board
from psvit.training.engine import Engine
from psvit.training.losses import chosen_loss
from psvit.training.processes import Processes
from psvit.training.recipe import Recipe, is_self_fed, rate_at
from psvit.training.run_folder import LOGS, Progress, RunFolder

_SAVE_SECONDS, _LOG_STEPS = 60, 10
_CALIBRATION_SECONDS, _SPARE_TIME = 6.0, 0.04


@dataclass(frozen=True)
class Validation:
    """A model's showing on held-out data. The lowest `score` marks the best checkpoint."""

    score: float
    figures: Mapping[str, float] | None = None
    picture: Tensor | None = None  # (C, H, W) from 0 to 1, for TensorBoard


@dataclass(frozen=True)
class Run:
    folder: Path
    steps: int
    minutes: float
    parameters: int
    best_step: int | None
    best_score: float | None
    history: list[dict[str, float]]


def fit(
    model: PSViT,
    examples: Examples,
    out: str | Path,
    *,
    recipe: Recipe,
    validate: Callable[[PSViT], Validation | float],
    long_examples: Examples | None = None,
    inputs: Mapping[str, Any] | None = None,
    facts: Mapping[str, Any] | None = None,
    epoch: int | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> Run:
    """Train `model`, which ends with its best weights. The same call resumes a stopped run.

    `examples(n)` gives example n, the same each time: frames (T, C, H, W), or a dict of `frames`
    and a `loss_mask` (T,) that weights them as targets. Its `shown` frames, if it has them, are
    fed to the model in their place. A resume is refused if `inputs` differ;
    `facts` are only recorded. `epoch` is the number of examples in one. `long_examples` serve
    the steps that train on the model's own rollout.
    """
    began, processes = time.monotonic(), Processes(device)
    folder = RunFolder(out, overwrite=overwrite)
    chosen_loss(recipe.loss, model.config.output)
    if recipe.epochs and not epoch:
        raise InputError("This data has no end, and so no epochs. Give --steps or --minutes.")
    settings = {"model": asdict(model.config), "recipe": asdict(recipe), "inputs": inputs or {}}
    kinds = examples, long_examples or examples
    loop = _Loop(model.to(processes.device), kinds, validate, recipe, processes, folder)
    with contextlib.ExitStack() as stack:
        processes.on_main(lambda: bool(stack.enter_context(folder.output)))
        stored = processes.on_main(lambda: folder.stored(settings))
        parameters = sum(weight.numel() for weight in model.parameters())
        if stored is None:
            steps = recipe.steps or loop.budgeted_steps(epoch, began)
            stored = {**settings, **(facts or {}), "steps": steps, "parameters": parameters}
            processes.on_main(lambda: folder.start(stored))
        elif processes.is_main and (new := (inputs or {}).keys() - stored["inputs"].keys()):
            names = " or the ".join(sorted(new))
            note(f"This run has no record of the {names}, so a change there cannot be seen.")
        processes.on_main(lambda: storage.write_config(folder.path, model.config))
        progress = processes.on_main(folder.finished) or loop.run(stored["steps"], began)
    model.load_state_dict(storage.read_tensors(folder.path / storage.WEIGHTS)[0])
    best = progress.best_step, progress.best_score
    return Run(
        folder.path, progress.step, progress.seconds / 60, parameters, *best, progress.history
    )


class _Loop:
    def __init__(
        self,
        model: PSViT,
        examples: tuple[Examples, Examples],
        validate: Callable[[PSViT], Validation | float],
        recipe: Recipe,
        processes: Processes,
        folder: RunFolder,
    ) -> None:
        self._model, self._examples, self._validate = model, examples, validate
        self._recipe, self._processes, self._folder = recipe, processes, folder
        self._engine = Engine(model, recipe, processes)

    def budgeted_steps(self, epoch: int | None, began: float) -> int:
        recipe = self._recipe
        if recipe.minutes is None:
            return math.ceil((recipe.epochs or 1) * (epoch or 1) / recipe.batch_size)
        step, validation = self._calibrated(min(_CALIBRATION_SECONDS, 3 * recipe.minutes))

        def count() -> int:
            left = (1 - _SPARE_TIME) * 60 * (recipe.minutes or 0) - (time.monotonic() - began)
            validations = self._validations(max(1, int(left / step)))
            return max(1, int((left - validations * validation) / step))

        return self._processes.on_main(count)

    def run(self, steps: int, began: float) -> Progress:
        progress = self._resumed()
        began, saved, losses = began - progress.seconds, time.monotonic(), []
        count, main = self._validations(steps), self._processes.on_main
        stops = {math.ceil(steps * (i + 1) / count) for i in range(count)}
        bar = progress_bar("Training", steps, done=progress.step, shown=self._processes.is_main)
        with bar as advance, self._log(progress.step, steps) as log:
            is_fed = functools.partial(is_self_fed, self._recipe, steps=steps)
            for step, batch in enumerate(
                self._batches(progress.step, steps, is_fed), progress.step
            ):
                rate, self_fed = rate_at(self._recipe, step, steps), is_fed(step)
                losses.append(self._engine.step(batch, step, rate, self_fed=self_fed))
                if math.isnan(losses[-1]):
                    raise _not_finite(step + 1, progress, self._folder.path)
                progress.step, progress.seconds = step + 1, time.monotonic() - began
                is_stop, is_logged = progress.step in stops, progress.step % _LOG_STEPS == 0
                if is_logged or is_stop:
                    loss, losses = float(np.mean(losses)), []
                    log({"train/loss": loss, "train/learning_rate": rate}, progress.step)
                if is_stop:
                    self._model.load_state_dict(self._engine.weights())
                    progress = main(functools.partial(self._validated, progress, loss, log))
                    progress.seconds = time.monotonic() - began
                if is_stop or (is_logged and self._seconds_since(saved) > _SAVE_SECONDS):
                    self._save(progress)
                    saved = time.monotonic()
                advance(1)
        if progress.best_step is None:
            raise _not_finite(steps, progress, self._folder.path)
        main(lambda: self._folder.finish(progress))
        return progress

    def _seconds_since(self, moment: float) -> float:
        """The same in every process, so that they decide alike."""
        seconds = torch.tensor(time.monotonic() - moment, device=self._processes.device)
        return self._processes.mean(seconds)

    def _resumed(self) -> Progress:
        found = self._processes.on_main(self._folder.read_state)
        if found is None:
            return Progress()
        self._engine.restore(found[0])
        return found[1]

    def _save(self, progress: Progress) -> None:
        state = self._engine.state()
        if not all(value.isfinite().all() for value in state.values()):
            raise _not_finite(progress.step, progress, self._folder.path)
        self._processes.on_main(lambda: self._folder.save_state(state, progress))

    def _validation(self) -> Validation:
        with torch.no_grad():
            result = self._validate(self._model.eval())
        return result if isinstance(result, Validation) else Validation(float(result))

    def _validated(self, progress: Progress, loss: float, log: Callable[..., None]) -> Progress:
        result, best = self._validation(), progress.best_score
        figures = {"score": result.score, **(result.figures or {})}
        log({f"validation/{name}": x for name, x in figures.items()}, progress.step, result.picture)
        progress.history.append({"step": progress.step, "loss": loss, **figures})
        if math.isfinite(result.score) and (best is None or result.score <= best):
            progress.best_step, progress.best_score = progress.step, result.score
            path = self._folder.path / storage.WEIGHTS
            storage.write_tensors(path, self._model.state_dict(), {"step": progress.step})
        return progress

    def _validations(self, steps: int) -> int:
        return min(steps, self._recipe.validations or min(10, math.ceil(steps / 500)))

    def _batches(
        self, start: int, stop: int, is_fed: Callable[[int], bool]
    ) -> Iterator[dict[str, Tensor]]:
        orders = ((is_fed(step), self._engine.examples_of(step)) for step in range(start, stop))
        return batches(self._examples, orders, self._recipe.workers or 0, self._processes.device)

    def _calibrated(self, seconds: float) -> tuple[float, float]:
        """The seconds of a step and of a validation. A rate of zero leaves the weights alone."""
        state = {name: value.cpu().clone() for name, value in self._engine.state().items()}
        times: dict[bool, list[float]] = {False: [], True: []}
        last = time.monotonic()
        first = FIRST_REHEARSED // self._recipe.batch_size + 1

        def is_fed(step: int) -> bool:
            return bool(self._recipe.self_feeding) and (step - first) % 2 == 1

        for step, batch in enumerate(self._batches(first, 2 * first, is_fed)):
            self_fed = is_fed(first + step)
            self._engine.step(batch, step, 0.0, self_fed=self_fed)
            now = time.monotonic()
            if step >= 2:  # the first of each kind warms up, or compiles
                times[self_fed].append(now - last)
            else:
                warm = now
            if step >= 3 and self._seconds_since(warm) > seconds:
                break
            last = time.monotonic()
        self._engine.restore(state)
        fed_share = self._recipe.self_feeding * (1 - self._recipe.self_feeding_from)
        step_seconds = (1 - fed_share) * np.mean(times[False]) + fed_share * np.mean(
            times[True] or 0
        )
        last = time.monotonic()
        self._processes.on_main(lambda: self._validation().score)
        return float(step_seconds), time.monotonic() - last

    def _log(
        self, start: int, steps: int
    ) -> contextlib.AbstractContextManager[Callable[..., None]]:
        if not self._processes.is_main or start == steps:
            return contextlib.nullcontext(lambda *_: None)
        return board(self._folder.path / LOGS, start + 1)


def _not_finite(step: int, progress: Progress, folder: Path) -> InputError:
    kept = (
        f" {folder} keeps the model of step {progress.best_step:,}." if progress.best_step else ""
    )
    return InputError(
        f"The loss, the weights or the validation score became NaN or infinite at step {step:,}."
        f"{kept} Lower the learning rate, use fp32, or look for NaN in the data."
    )
