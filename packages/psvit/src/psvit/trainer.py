"""`fit`: the training loop and its step, for any examples and any validation."""

import contextlib
import copy
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit import checkpoint
from psvit._common import files
from psvit._common.devices import seeded
from psvit._common.errors import InputError, note
from psvit._common.progress import progress_bar
from psvit.checkpoint import Progress, RunFolder
from psvit.config import Recipe
from psvit.data.clips import FIRST_TIMING_EXAMPLE
from psvit.data.loader import Examples, batches
from psvit.distributed import Processes, gathered, sharded_like
from psvit.losses import batch_loss, chosen_loss
from psvit.model import PSViT
from psvit.optim import Optimiser, learning_rate
from psvit.parts.layers import Layer
from psvit.paths import path_loss

_SAVE_SECONDS, _LOG_STEPS = 60, 10
_TIMING_SECONDS, _SPARE_TIME = 6.0, 0.04
_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# fp16 needs a scaled loss, and an overflow then means only that the scale is too high.
_FIRST_SCALE, _GROWTH_STEPS = 2.0**14, 1000


@dataclass(frozen=True)
class Validation:
    """What the `validate` of `fit` may return, to log more than its score.

    Attributes:
        score: The checkpoint with the lowest score is kept.
        figures: Other numbers for the history and for TensorBoard, by name.
        picture: An image for TensorBoard, (C, H, W) from 0 to 1.
    """

    score: float
    figures: Mapping[str, float] | None = None
    picture: Tensor | None = None


@dataclass(frozen=True)
class Run:
    """A finished run, as `train` and `fit` return it.

    Attributes:
        folder: Where it is. `load` takes this.
        steps: The number of steps trained.
        minutes: The time that they took, over all resumes.
        parameters: The number of the model's parameters.
        best_step: The step of the checkpoint that was kept.
        best_score: That checkpoint's validation score.
        history: For each validation, its `step`, `loss`, `score` and other figures.
    """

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
    last_facts: Callable[[PSViT], Mapping[str, Any]] | None = None,
    epoch: int | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> Run:
    """Train a model on your own examples, and return the run. The same call resumes a stopped one.

    Args:
        model: The model to train. It ends with its best weights.
        examples: Gives example n, the same each time: frames (T, C, H, W), or a dict of `frames`,
            a `loss_mask` (T,) that weights them as targets, and `shown` frames to feed instead.
            For a model that takes them, it also has `actions` (T, A) and `constants` (K, H, W).
        out: The run's folder.
        recipe: The budget, the optimiser and the other training settings.
        validate: Scores a model. The lowest score marks the best checkpoint.
        long_examples: Used in place of `examples` in the steps of scheduled sampling.
        inputs: JSON values that identify the data. A resume is refused if they differ.
        facts: JSON values to store with the run, which `read_run` returns.
        last_facts: Given the best model when training ends, returns values that update `facts`.
        epoch: The number of examples in an epoch, for a budget in epochs.
        device: Where to train. `auto` takes a GPU if there is one.
        overwrite: Move a run that is in `out` aside, and start again.

    Raises:
        InputError: If `out` holds another run, an example is malformed, or the loss is NaN.
    """
    began, processes = time.monotonic(), Processes(device)
    folder, on_main = RunFolder(out, overwrite=overwrite), processes.on_main
    chosen_loss(recipe.loss, model.config.output)
    if model.config.sprites and recipe.loss:
        raise InputError("Sprites learn from their places, and take no loss. Leave it out.")
    if recipe.epochs and not epoch:
        raise InputError("This data has no end, and so no epochs. Give --steps or --minutes.")
    settings = {"model": asdict(model.config), "recipe": asdict(recipe), "inputs": inputs or {}}
    parameters = sum(weight.numel() for weight in model.parameters())
    engine = Engine(model.to(processes.device), recipe, processes)
    loop = _Loop(model, (examples, long_examples or examples), validate, recipe, engine, folder)
    with contextlib.ExitStack() as stack:
        on_main(lambda: bool(stack.enter_context(folder.output)))
        if (stored := on_main(folder.resumable, settings)) is None:
            steps = recipe.steps or loop.budget_in_steps(epoch, began)
            stored = {**settings, **(facts or {}), "steps": steps, "parameters": parameters}
            on_main(folder.start, stored)
        elif processes.is_main and (new := (inputs or {}).keys() - stored["inputs"].keys()):
            names = " or the ".join(sorted(new))
            note(f"This run has no record of the {names}, so a change there cannot be seen.")
        on_main(folder.write_json, checkpoint.CONFIG, {"model": settings["model"]})
        done = on_main(folder.finished) or loop.run(stored["steps"], began)
        model.load_state_dict(checkpoint.read_tensors(folder.path / checkpoint.WEIGHTS)[0])
        if last_facts:
            model.eval()
            on_main(lambda: folder.write_json(checkpoint.RUN, {**stored, **last_facts(model)}))
    best = done.best_step, done.best_score
    return Run(folder.path, done.step, done.seconds / 60, parameters, *best, done.history)


@dataclass(frozen=True)
class _Loop:
    model: PSViT
    examples: Sequence[Examples]  # for plain steps, and for those of scheduled sampling
    validate: Callable[[PSViT], Validation | float]
    recipe: Recipe
    engine: "Engine"
    folder: RunFolder

    def run(self, steps: int, began: float) -> Progress:
        recipe, engine, processes = self.recipe, self.engine, self.engine.processes
        progress = self._resume()
        began, saved, losses = began - progress.seconds, time.monotonic(), []
        count = self._validations(steps)
        stops = {math.ceil(steps * (i + 1) / count) for i in range(count)}

        def is_sampled(step: int) -> bool:
            share, first = recipe.self_feeding, recipe.self_feeding_from * steps
            return step >= first and int((step + 1) * share) > int(step * share)

        bar = progress_bar("Training", steps, done=progress.step, shown=processes.is_main)
        logs = self.folder.path / checkpoint.LOGS
        is_logging = processes.is_main and progress.step < steps
        with bar as advance, _tensorboard(logs if is_logging else None, progress.step + 1) as log:
            source = self._batches(range(progress.step, steps), is_sampled)
            for step, batch in enumerate(source, progress.step):
                rate = learning_rate(recipe, step, steps)
                losses.append(engine.step(batch, step, rate, scheduled_sampling=is_sampled(step)))
                if math.isnan(losses[-1]):
                    raise self._not_finite(step + 1, progress)
                progress.step, progress.seconds = step + 1, time.monotonic() - began
                is_stop, is_logged = progress.step in stops, progress.step % _LOG_STEPS == 0
                if is_logged or is_stop:
                    loss, losses = float(np.mean(losses)), []
                    log({"train/loss": loss, "train/learning_rate": rate}, progress.step)
                if is_stop:
                    self.model.load_state_dict(engine.weights())
                    progress = processes.on_main(self._keep_best, progress, loss, log)
                    progress.seconds = time.monotonic() - began
                if is_stop or (is_logged and self._seconds_since(saved) > _SAVE_SECONDS):
                    self._save(progress)
                    saved = time.monotonic()
                advance(1)
        if progress.best_step is None:
            raise self._not_finite(steps, progress)
        processes.on_main(self.folder.finish, progress)
        return progress

    def _resume(self) -> Progress:
        state, progress = self.engine.processes.on_main(self.folder.read_state)
        if state:
            self.engine.restore(state)
        return progress

    def _save(self, progress: Progress) -> None:
        state = self.engine.state()
        if not all(value.isfinite().all() for value in state.values()):
            raise self._not_finite(progress.step, progress)
        self.engine.processes.on_main(self.folder.save_state, state, progress)

    def _keep_best(self, progress: Progress, loss: float, log: Callable[..., None]) -> Progress:
        result, best = self._validation(), progress.best_score
        figures = {"score": result.score, **(result.figures or {})}
        log({f"validation/{name}": x for name, x in figures.items()}, progress.step, result.picture)
        progress.history.append({"step": progress.step, "loss": loss, **figures})
        if math.isfinite(result.score) and (best is None or result.score <= best):
            progress.best_step, progress.best_score = progress.step, result.score
            path = self.folder.path / checkpoint.WEIGHTS
            checkpoint.write_tensors(path, self.model.state_dict(), {"step": progress.step})
        return progress

    @torch.no_grad()
    def _validation(self) -> Validation:
        result = self.validate(self.model.eval())
        return result if isinstance(result, Validation) else Validation(float(result))

    def _validations(self, steps: int) -> int:
        return min(steps, self.recipe.validations or min(10, math.ceil(steps / 500)))

    def budget_in_steps(self, epoch: int | None, began: float) -> int:
        recipe, on_main = self.recipe, self.engine.processes.on_main
        if recipe.minutes is None:
            return math.ceil((recipe.epochs or 1) * (epoch or 1) / recipe.batch_size)
        step, start = self._step_seconds(min(_TIMING_SECONDS, 3 * recipe.minutes)), time.monotonic()
        on_main(lambda: self._validation().score)
        validation = time.monotonic() - start
        left = (1 - _SPARE_TIME) * 60 * recipe.minutes - (time.monotonic() - began)
        left -= validation * self._validations(max(1, int(left / step)))
        return on_main(lambda: max(1, int(left / step)))

    def _step_seconds(self, limit: float) -> float:
        """Time both kinds of step in turn. A rate of zero leaves the weights alone."""
        recipe, first = self.recipe, FIRST_TIMING_EXAMPLE // self.recipe.batch_size + 1
        state = {name: value.cpu().clone() for name, value in self.engine.state().items()}
        times: dict[bool, list[float]] = {False: [], True: []}
        warm = last = time.monotonic()

        def is_sampled(step: int) -> bool:
            return bool(recipe.self_feeding) and (step - first) % 2 == 1

        for step, batch in enumerate(self._batches(range(first, 2 * first), is_sampled)):
            self.engine.step(batch, step, 0.0, scheduled_sampling=is_sampled(first + step))
            if step < 2:  # the first of each kind warms up, or compiles
                warm = time.monotonic()
            else:
                times[is_sampled(first + step)].append(time.monotonic() - last)
            if step >= 3 and self._seconds_since(warm) > limit:
                break
            last = time.monotonic()
        self.engine.restore(state)
        share = recipe.self_feeding * (1 - recipe.self_feeding_from)
        return float((1 - share) * np.mean(times[False]) + share * np.mean(times[True] or 0))

    def _batches(self, steps: range, is_sampled: Callable[[int], bool]) -> Iterator[Any]:
        orders = ((is_sampled(step), self.engine.examples_of(step)) for step in steps)
        return batches(self.examples, orders, self.recipe.workers or 0, self.engine.device)

    def _seconds_since(self, moment: float) -> float:
        """The same in every process, so that they decide alike."""
        seconds = torch.tensor(time.monotonic() - moment, device=self.engine.device)
        return self.engine.processes.mean(seconds)

    def _not_finite(self, step: int, progress: Progress) -> InputError:
        best = progress.best_step
        kept = f" {self.folder.path} keeps the model of step {best:,}." if best else ""
        return InputError(
            "The loss, the weights or the validation score became NaN or infinite at step "
            f"{step:,}.{kept} Lower the learning rate, use fp32, or look for NaN in the data."
        )


class Engine:
    """One step, the same on any number of processes. It trains a copy, so `model` stays whole."""

    def __init__(self, model: PSViT, recipe: Recipe, processes: Processes) -> None:
        if recipe.batch_size % (parts := processes.count * recipe.accumulation):
            raise InputError(
                f"A batch of {recipe.batch_size} does not divide among {processes.count} processes "
                f"and {recipe.accumulation} accumulation steps. Use a multiple of {parts}."
            )
        self._recipe, self.processes, self.device = recipe, processes, processes.device
        self._dtype = _precision(recipe, self.device)
        self._scale = _FIRST_SCALE if self._dtype == torch.float16 else 1.0
        self._model = copy.deepcopy(model).to(self.device).train()
        self._model.checkpointing = recipe.activation_checkpointing
        for layer in self._model.modules():
            if recipe.compile and isinstance(layer, Layer):
                layer.compile(dynamic=False)
        self._wrapped: Any = processes.wrap(self._model)
        self._optimiser = Optimiser(self._model, recipe, is_bf16=self._dtype == torch.bfloat16)

    def examples_of(self, step: int) -> range:
        """This process's share of a step's examples."""
        share = self._recipe.batch_size // self.processes.count
        first = step * self._recipe.batch_size + self.processes.rank * share
        return range(first, first + share)

    def step(
        self, batch: Mapping[str, Tensor], step: int, rate: float, scheduled_sampling: bool = False
    ) -> float:
        """Returns the loss, or NaN, with nothing changed, where it or a gradient is not finite."""
        recipe, device, dtype, wrapped = self._recipe, self.device, self._dtype, self._wrapped
        sequences = (np.random.SeedSequence([recipe.seed, n, 1]) for n in self.examples_of(step))
        seeds = [int(sequence.generate_state(1)[0]) for sequence in sequences]
        size, total = len(seeds) // recipe.accumulation, torch.zeros((), device=device)
        if scheduled_sampling and device.type != "cpu" and size % 2 == 0:
            size //= 2  # its clips may be longer, and memory must not run out late in a run
        parts = len(seeds) // size
        self._model.zero_grad()
        for first in range(0, len(seeds), size):
            part = slice(first, first + size)
            waits = part.stop < len(seeds) and hasattr(wrapped, "no_sync")
            syncing = wrapped.no_sync() if waits else contextlib.nullcontext()
            with seeded(seeds[first] + 1, device), syncing:  # dropout's seed, to resume exactly
                given = {name: x[part].to(device, non_blocking=True) for name, x in batch.items()}
                # Weights cast without gradients, in a rollout, must not be used again.
                with torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
                    inputs = self._model, wrapped, recipe, given, seeds[part]
                    is_sprites = self._model.config.sprites
                    loss = (
                        path_loss(*inputs)
                        if is_sprites
                        else batch_loss(*inputs, scheduled_sampling)
                    )
                (loss * (self._scale / parts)).backward()
            total += loss.detach() / parts
        mean = self.processes.mean(total)
        return mean if math.isfinite(mean) and self._update(step, rate) else math.nan

    def _update(self, step: int, rate: float) -> bool:
        gradients = [weight.grad for weight in self._model.parameters() if weight.grad is not None]
        norm = float(gathered(torch.nn.utils.get_total_norm(gradients, foreach=True))) / self._scale
        if not math.isfinite(norm):
            self._scale /= 2
            return self._scale >= 1
        # The norm is clipped to 1. Muon ignores a gradient's size, but scheduled sampling's steps
        # would rule its momentum, so there a small norm is raised too.
        factor = 1 / (norm + 1e-12)
        factor = factor if self._recipe.optimiser == "muon" else min(1, factor)
        if (factor := factor / self._scale) != 1:
            for gradient in gradients:
                gradient.mul_(factor)
        self._optimiser.step(rate)
        if self._dtype == torch.float16 and (step + 1) % _GROWTH_STEPS == 0:
            self._scale *= 2
        return True

    def weights(self) -> dict[str, Tensor]:
        return {name: gathered(value) for name, value in self._model.state_dict().items()}

    def state(self) -> dict[str, Tensor]:
        parts = {"model": self.weights(), "optimiser": self._optimiser.state()}
        state = {f"{part}/{name}": x for part, named in parts.items() for name, x in named.items()}
        return state | {"loss_scale": torch.tensor(self._scale)}

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self._model.state_dict().items():
            value.copy_(sharded_like(state[f"model/{name}"], value))
        keys = (key for key in state if key.startswith("optimiser/"))
        self._optimiser.restore({key.removeprefix("optimiser/"): state[key] for key in keys})
        self._scale = float(state["loss_scale"])


def _precision(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    """`auto` takes bf16 only in hardware. Emulated, it is slower than float32."""
    if recipe.precision != "auto":
        return _DTYPES[recipe.precision]
    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        return _DTYPES[launched]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else None
    features: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.bfloat16 if device.type == "cpu" and features.get("avx512_bf16") else None


@contextlib.contextmanager
def _tensorboard(folder: Path | None, first_step: int) -> Iterator[Callable[..., None]]:
    """Yield a function that logs numbers by name at a step, and a picture if given.

    Not through `SummaryWriter`: on a full disk its thread dies, and the run waits on it for ever.
    """
    if folder is None:
        yield lambda *_: None
        return
    from tensorboardX import event_file_writer, summary
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    def log(values: Mapping[str, float], step: int, picture: Tensor | None = None) -> None:
        entries = [summary.scalar(name, value) for name, value in values.items()]
        if picture is not None:
            entries.append(summary.image("rollouts", picture.expand(3, -1, -1).cpu().numpy()))
        with files.writing(folder):
            for entry in entries:
                writer.write_event(Event(wall_time=time.time(), step=step, summary=entry))
            writer.flush()

    with files.writing(folder):
        folder.mkdir(exist_ok=True)
        writer = event_file_writer.EventsWriter(str(folder.absolute() / "events"))
        # This hides what a killed run logged after its last checkpoint.
        restart = SessionLog(status=SessionLog.START)
        writer.write_event(Event(wall_time=time.time(), step=first_step, session_log=restart))
    try:
        yield log
    finally:
        with contextlib.suppress(OSError):  # `log` has reported it
            writer.close()
