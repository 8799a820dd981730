"""DP-SGD (Abadi et al. 2016) on a Trainer, with Opacus's noise and its PRV accountant.

A step draws each unit by a coin toss, clips each one's gradient, adds Gaussian noise to the sum,
and divides by a constant. Nothing else of the records reaches the optimiser.
"""

import json
import logging
import math
import secrets
import warnings
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from memguard._common.devices import seeded
from memguard._common.errors import InputError, require
from memguard._common.files import write_text
from memguard._common.stored import FORMAT_VERSION, read_stored
from memguard.auditing.origin import OUTSIDE, Guarantee
from memguard.distributed import Ranks, warn
from memguard.surrogates import Surrogates
from memguard.tuning.private_surrogates import PrivateSurrogates
from memguard.tuning.recipe import Privacy
from memguard.tuning.splits import Split, TrainingRows
from memguard.tuning.unit_gradients import Unit, UnitGradients
from memguard.tuning.units import check_sound, units_of

_ACCOUNTANT = "accountant.json"
# Where a CPU generator's state holds the Mersenne twister's 624 words, of 8 bytes each.
_TWISTER = slice(24, 24 + 624 * 8)


def check_private(model: str, split: Split, privacy: Privacy) -> None:
    """Every refusal that needs no weights."""
    _opacus()
    if Ranks.current().count > 1:
        raise InputError("--epsilon runs in one process. Start it without a launcher.")
    check_sound(model, split, privacy)
    _delta(privacy, len(units_of(split)))


def make_private(
    trainer: Any, split: Split, privacy: Privacy, surrogates: Surrogates | None = None
) -> "PrivateSteps":
    """For a trainer of `build_trainer`, with `privacy.tuned(recipe)`, after `check_private`."""
    args, examples = trainer.args, units_of(split)
    units, replaced = [list(TrainingRows(unit, split)) for unit in examples], Counter[str]()
    if surrogates:
        replacing = PrivateSurrogates(surrogates, split, trainer.model.config)
        units = [list(map(replacing, *pair)) for pair in zip(examples, units, strict=True)]
        replaced = replacing.replacer.counts
        warn(replacing.replacer.summary)
    # A whole number of steps to an epoch, so that the Trainer's count of epochs is right.
    per_epoch = max(round(len(units) / (privacy.batch_units or 5 * math.sqrt(len(units)))), 1)
    steps = math.ceil(args.num_train_epochs * per_epoch)
    delta = _delta(privacy, len(units))
    noise, epsilon = _calibrated(privacy.epsilon, delta, 1 / per_epoch, steps)
    guarantee = Guarantee(
        epsilon=epsilon,
        delta=delta,
        group_by=split.group_by,
        noise_multiplier=noise,
        sample_rate=1 / per_epoch,
        steps=steps,
    )
    private = PrivateSteps(trainer, units, guarantee, privacy.clip_norm)
    private.replaced = dict(replaced)
    # The Trainer's own batches only count the steps, and hold nothing.
    ticks: Any = range(per_epoch)
    trainer.get_train_dataloader = lambda: DataLoader(ticks, collate_fn=lambda _: {})
    trainer.training_step = private.training_step
    args.max_steps, args.max_grad_norm = steps, 0
    return private


class PrivateSteps:
    """Leaves a private gradient in each weight's `grad`, for the Trainer's own optimiser."""

    def __init__(
        self, trainer: Any, units: list[Unit], guarantee: Guarantee, clip_norm: float
    ) -> None:
        self.guarantee, self.units = guarantee, units
        # How many secrets got a surrogate, by kind.
        self.replaced: dict[str, int] = {}
        self._trainer, self._clip_norm = trainer, clip_norm
        self._gradients = UnitGradients(trainer.model, trainer.args.per_device_train_batch_size)
        self._accountant = _opacus().accountants.PRVAccountant()
        self._path: Path | None = None
        self._not_finite = 0

    @property
    def summary(self) -> dict[str, Any]:
        """For run.json."""
        words = {"unit": self.guarantee.unit, "units": len(self.units), "outside": OUTSIDE}
        return self.guarantee.model_dump() | words

    @property
    def notes(self) -> list[str]:
        """Once training has ended."""
        states = self._trainer.optimizer.state.values()
        taken = max((int(state["step"]) for state in states), default=0)
        counts = {
            "Steps lost to an interruption, and counted as spent": self.spent - taken,
            "Gradients left out as not finite (lower --learning-rate)": self._not_finite,
        }
        return [f"{what}: {count:,}." for what, count in counts.items() if count]

    @property
    def spent(self) -> int:
        return sum(steps for *_, steps in self._accountant.history)

    def keep_account(self, work: Path, resumed_at: int) -> None:
        """Restore the accountant from `work`, and save it there before each step.

        Steps that were spent after the checkpoint `resumed_at` stay spent, and are skipped.
        """
        self._path = work / _ACCOUNTANT
        if self._path.exists():
            with read_stored(self._path, _ACCOUNTANT, "the privacy accountant's state") as stored:
                self._accountant.history = list(map(tuple, stored["history"]))
                before = {(noise, rate) for noise, rate, _ in stored["history"]}
            if before != {(self.guarantee.noise_multiplier, self.guarantee.sample_rate)}:
                raise InputError(
                    f"{work.parent}: the unfinished run had other noise, as after an upgrade of "
                    "opacus. Go back to that version, or start again with --overwrite."
                )
        if self.spent < resumed_at:
            raise InputError(
                f"{self._path} is missing or out of date, so the privacy that has been spent is "
                "unknown. Start again with --overwrite."
            )

    def training_step(self, *_: Any, **__: Any) -> Tensor:
        """The Trainer's method. It returns the loss, for the log alone."""
        weights, guarantee = self._gradients.weights, self.guarantee
        if self._trainer.state.global_step < self.spent:
            # Someone may have seen its result, so taking it again would spend more.
            return torch.tensor(math.nan, device=weights[0].device)
        self._spend()
        # New entropy from the system at each step: no seed or checkpoint tells who was drawn.
        tosses = np.random.default_rng().random(len(self.units))
        drawn = np.flatnonzero(tosses < guarantee.sample_rate)
        totals, loss = self.clipped_sum([self.units[at] for at in drawn])
        self._add_noise(totals)
        for weight in weights:
            weight.grad /= guarantee.sample_rate * len(self.units)
        return loss

    def clipped_sum(self, units: list[Unit]) -> tuple[list[Tensor], Tensor]:
        """For each weight, the sum of the units' clipped gradients; and their mean loss."""
        weights = self._gradients.weights
        totals, loss = list(map(torch.zeros_like, weights)), weights[0].new_zeros(())
        self._trainer.model.train()
        # Under a known seed, dropout's masks for one unit would tell which others were drawn.
        with seeded(secrets.randbits(64), weights[0].device):
            _randomised(torch.default_generator)
            for losses, gradients in self._gradients(units):
                # Not Opacus's clipping: on a CPU, `norm` falls short by 2% on a large embedding.
                norms = torch.stack([g.flatten(1).square().sum(1) for g in gradients]).sum(0).sqrt()
                factors = (self._clip_norm / norms).clamp(max=1)
                if broken := int((~norms.isfinite()).sum()):  # to stop would give that unit away
                    self._not_finite += broken
                    factors = factors.nan_to_num(0)
                    gradients = [gradient.nan_to_num(0, 0, 0) for gradient in gradients]
                for total, gradient in zip(totals, gradients, strict=True):
                    total += torch.tensordot(factors, gradient, 1)
                loss += losses.sum()
        return totals, loss / len(units)

    def _add_noise(self, totals: list[Tensor]) -> None:
        weights = self._gradients.weights
        noiser = _opacus().optimizers.DPOptimizer(
            torch.optim.SGD(weights),
            noise_multiplier=self.guarantee.noise_multiplier,
            max_grad_norm=self._clip_norm,
            expected_batch_size=None,
            loss_reduction="sum",
            generator=_randomised(torch.Generator(weights[0].device)),
            secure_mode=True,
        )
        for weight, total in zip(weights, totals, strict=True):
            weight.summed_grad = total
        noiser.add_noise()
        for weight in weights:
            del weight.summed_grad

    def _spend(self) -> None:
        guarantee = self.guarantee
        self._accountant.step(
            noise_multiplier=guarantee.noise_multiplier, sample_rate=guarantee.sample_rate
        )
        if self._path:
            state = {"format_version": FORMAT_VERSION, "history": self._accountant.history}
            write_text(self._path, json.dumps(state))


def _randomised(generator: torch.Generator) -> torch.Generator:
    """From the system's entropy. A CPU's keeps only 32 bits of a seed, which could be searched."""
    generator.manual_seed(secrets.randbits(64))
    if generator.device.type == "cpu":
        state = generator.get_state()
        state[_TWISTER] = torch.tensor(list(secrets.token_bytes(len(state[_TWISTER]))))
        generator.set_state(state)
    return generator


def _delta(privacy: Privacy, units: int) -> float:
    if privacy.delta is None:
        return float(f"1e-{max(5, math.ceil(math.log10(10 * units)))}")
    if privacy.delta >= 1 / units:
        raise InputError(
            f"A --delta of {privacy.delta:g} would allow one of the {units:,} units to be "
            f"published whole. Leave it out, or keep it well under {1 / units:.1g}."
        )
    return privacy.delta


@cache
def _calibrated(target: float, delta: float, rate: float, steps: int) -> tuple[float, float]:
    """The least noise multiplier that keeps to `target`, and the epsilon of that, rounded up."""
    accountants, error = _opacus().accountants, target / 500
    with warnings.catch_warnings(action="ignore"):  # of the search's first, far-off guesses
        try:
            noise = accountants.utils.get_noise_multiplier(
                target_epsilon=target,
                target_delta=delta,
                sample_rate=rate,
                steps=steps,
                accountant="prv",
                epsilon_tolerance=error,
                eps_error=error,
            )
        except (ValueError, RuntimeError):
            raise InputError(
                f"Opacus cannot account for --epsilon {target:g} with a delta of {delta:g} over "
                f"{steps:,} steps. Choose values nearer to the usual 8 and 1e-5."
            ) from None
        accountant = accountants.PRVAccountant()
        accountant.history = [(noise, rate, steps)]
        epsilon = accountant.get_epsilon(delta, eps_error=error)
    return float(noise), min(math.ceil(1000 * epsilon) / 1000, target)


def _opacus() -> Any:
    # Importing it calls logging.basicConfig, which would print each of our notes twice.
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        return require("opacus", "--epsilon")
    finally:
        root.removeHandler(placeholder)
