"""Clips on demand, without touching disk."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from simdata._common.errors import InputError, check_at_least, unknown
from simdata.clip import Clip, Film
from simdata.ranges import Interval, check_held_out, with_changes
from simdata.settings import configured, recorded
from simdata.system import Motion, System, Trial
from simdata.systems.catalogue import find_system

SPLITS = ("train", "val", "test", "ood")
MOST_CLIP_BYTES = 128 * 2**20
MOST_FRAMES = 10_000
SIZE_LIMITS = (8, 2048)
_DRAWS = 10_000


class Simulator:
    """A system with all that decides its clips. A clip then depends on its split and index alone.

    `system` is a name, a `System`, or the path of a Python file that defines one. `size` is a side
    or (height, width). A range is (low, high), or one number to fix the parameter.
    """

    def __init__(
        self,
        system: str | System,
        *,
        frames: int = 100,
        size: int | tuple[int, int] | None = None,
        seed: int = 0,
        colour: bool = False,
        fields: bool = False,
        ranges: Mapping[str, Interval | float] | None = None,
        ood_ranges: Mapping[str, Interval | float] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.system = configured(find_system(system), settings or {})
        self.ranges = with_changes(self.system.ranges, ranges or {}, ood_ranges or {})
        size = self.system.default_size if size is None else size
        height, width = size if isinstance(size, tuple | list) else (size, size)
        check_at_least(0, seed=seed)
        check_at_least(1, frames=frames)
        check_at_least(SIZE_LIMITS[0], size=min(height, width))
        self.frames, self.seed = int(frames), int(seed)
        self.height, self.width = int(height), int(width)
        self.colour, self.fields = colour or self.system.needs_colour, fields
        self._check()

    @property
    def channels(self) -> int:
        return len(self.system.field_names) if self.fields else 3 if self.colour else 1

    @property
    def clip_bytes(self) -> int:
        return self.frames * self.channels * self.height * self.width * (4 if self.fields else 1)

    @property
    def has_ood(self) -> bool:
        return any(span.ood for span in self.ranges.values())

    def trial(self, index: int = 0, split: str = "train") -> Trial:
        """The parameters of a clip, without simulating it."""
        check_at_least(0, index=index)
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        if split == "ood":
            check_held_out(self.ranges)
        key = np.random.SeedSequence(self.seed, spawn_key=(SPLITS.index(split), index))
        rng = np.random.default_rng(key)
        # Probe targets are drawn once, so that refusals cannot skew them.
        targets = {name: span.draw(rng, split) for name, span in self.ranges.items() if span.ood}
        for _ in range(_DRAWS):
            parameters = {
                name: targets[name] if span.ood else span.draw(rng, split)
                for name, span in self.ranges.items()
            }
            if self.system.accepts(parameters):
                return Trial(parameters, self.frames, split, rng)
        raise InputError(
            f"{self.system.name} refused {_DRAWS:,} draws in a row, such as {_listed(parameters)}: "
            "its bodies would crash, overlap or leave the frame. Change the ranges."
        )

    def clip(self, index: int = 0, split: str = "train") -> Clip:
        trial, system = self.trial(index, split), self.system
        side = min(self.height, self.width)
        film = Film(self.frames, side, self.channels, system.frame_interval, self.fields)
        # A matrix product's last bits depend on how many threads share it.
        with _thread_pools().limit(limits=1, user_api="blas"):
            motion = self._simulate(trial, f"{split} clip {index}")
            clip = system.scene(trial.parameters, motion).render(film)
        if motion.collisions is not None and not self.fields:
            clip.collisions[:] = motion.collisions[:, : len(clip.static)]
        state = np.asarray(motion.state, float) if system.state_names else None
        if (bodies := system.most_bodies(self.ranges)) and not self.fields:
            if state is not None and state.ndim == 3:
                absent = ((0, 0), (0, bodies - state.shape[1]), (0, 0))
                state = np.pad(state, absent, constant_values=np.nan)
            clip = clip.with_room_for(bodies)
        return replace(
            clip.centred_in(self.height, self.width),
            parameters=dict(trial.parameters),
            errors={law: float(error) for law, error in motion.errors.items()},
            state=state,
            labels=system.describe(motion, trial.rng),
        )

    def stream(self, split: str = "train", *, start: int = 0, step: int = 1) -> Iterator[Clip]:
        """Clips without end. Worker i of n takes `start=i, step=n`."""
        check_at_least(1, step=step)
        return (self.clip(index, split) for index in itertools.count(start, step))

    def description(self) -> dict[str, Any]:
        """All that the clips depend on, as JSON."""
        return {
            "system": self.system.name,
            "seed": self.seed,
            "frames": self.frames,
            "channels": self.channels,
            "height": self.height,
            "width": self.width,
            "dtype": "float32" if self.fields else "uint8",
            "field_names": list(self.system.field_names) if self.fields else [],
            "frame_interval": self.system.frame_interval,
            "settings": recorded(self.system),
            "ranges": {name: [span.low, span.high] for name, span in self.ranges.items()},
            "ood_ranges": {name: list(span.ood) for name, span in self.ranges.items() if span.ood},
        }

    def _simulate(self, trial: Trial, label: str) -> Motion:
        try:
            with np.errstate(over="raise", invalid="raise"):
                motion = self.system.simulate(trial)
        except (FloatingPointError, OverflowError):
            raise self._unstable(trial, label, "the solution blew up") from None
        if len(motion.state) != self.frames:
            raise InputError(
                f"{self.system.name} simulated {len(motion.state)} frames, not {self.frames}."
            )
        if not np.isfinite(motion.state).all():
            raise self._unstable(trial, label, "the solution blew up")
        for law, error in motion.errors.items():
            if not error <= self.system.tolerance:
                cause = f"its {law} error is {error:.2g}, over {self.system.tolerance:g}"
                raise self._unstable(trial, label, cause)
        return motion

    def _unstable(self, trial: Trial, label: str, cause: str) -> InputError:
        finer = [name for name in ("substeps", "modes") if hasattr(self.system, name)]
        raised = f"raise {' or '.join(finer)} or " if finer else ""
        return InputError(
            f"{self.system.name} is unstable at {_listed(trial.parameters)} ({label}): {cause}. "
            f"Narrow the ranges, or use --set to {raised}lower frame_interval."
        )

    def _check(self) -> None:
        if self.fields and not self.system.field_names:
            raise InputError(f"{self.system.name} has no fields: only a PDE has. Drop --fields.")
        if self.fields and self.colour:
            raise InputError("Fields are numbers and have no colour. Drop --colour or --fields.")
        if (
            self.clip_bytes > MOST_CLIP_BYTES
            or self.frames > MOST_FRAMES
            or max(self.height, self.width) > SIZE_LIMITS[1]
        ):
            raise InputError(
                f"{self.frames:,} frames of {self.height}x{self.width} take "
                f"{self.clip_bytes / 2**20:,.0f} MiB. A clip may have {MOST_FRAMES:,} frames, "
                f"{SIZE_LIMITS[1]} pixels a side and {MOST_CLIP_BYTES // 2**20} MiB at most."
            )


@functools.cache
def _thread_pools() -> Any:
    return ThreadpoolController()


def _listed(parameters: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:.3g}" for name, value in parameters.items())
