"""Training a model with `sprites`. Its clips are tracked once, and it learns from the paths."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from psvit._common.errors import InputError, note
from psvit.config import Recipe
from psvit.data.clips import Clip, Transform, as_floats
from psvit.data.loader import Examples, last_targets
from psvit.model import PSViT
from psvit.parts.motion import Course

_PIECE_FRAMES, _BATCH_VALUES = 128, 2**23
# Tracking takes about a tenth of a run: this many pixels of one sprite for each step, or minute.
_PIXELS_A_STEP, _PIXELS_A_MINUTE = 2**16, 2**26
_LEAST_PIECES, _MOST_FRAMES = 64, 2**21
_SHORT_EVERY = 8  # one example in this many is given fewer frames than the context
_EXACT = 0.05  # in pixels: about the tracker's own error


def path_examples(model: PSViT, clips: Sequence[Clip], recipe: Recipe) -> tuple[Examples, Examples]:
    """Those of plain steps, and the longer ones."""
    sampler = _PathSampler(model, clips, recipe)
    extras = recipe.extra_frames, recipe.rollout_frames
    plain, long = (model.config.context + 1 + extra for extra in extras)
    return functools.partial(sampler, plain), functools.partial(sampler, long)


class _PathSampler:
    def __init__(self, model: PSViT, clips: Sequence[Clip], recipe: Recipe) -> None:
        self._model, self._clips, self._recipe = model, clips, recipe

    def __call__(self, length: int, number: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self._recipe.seed, number])
        piece = self._tracked[rng.integers(len(self._tracked))]
        start = rng.integers(max(len(piece["paths"]) - length, 0) + 1)
        return {name: values[start : start + length] for name, values in piece.items()}

    @functools.cached_property  # so that it counts in the run's time, and a finished run skips it
    def _tracked(self) -> list[dict[str, Tensor]]:
        model, transform, tracked = self._model, Transform.of(self._model.config), []
        assert model.sprites
        pieces = sorted(self._pieces(), key=lambda piece: piece.length)
        for length, alike in itertools.groupby(pieces, lambda piece: piece.length):
            size = max(
                1, _BATCH_VALUES // (length * math.prod(transform.size) * transform.channels)
            )
            while batch := list(itertools.islice(alike, size)):
                frames = transform.stack(batch, 0, length).to(model.mean.device)
                for piece, paths in zip(batch, model.sprites.find(frames).paths.cpu(), strict=True):
                    tracked.append({"paths": paths, **transform.beside(piece, 0, length)})
        return tracked

    def _pieces(self) -> list[Clip]:
        """Of the clips, as many as the budget has time for, spread evenly."""
        config, recipe, pieces = self._model.config, self._recipe, []
        longest = max(_PIECE_FRAMES, 2 * (config.context + 1 + recipe.rollout_frames))
        for clip in self._clips:
            length = clip.length // (count := math.ceil(clip.length / longest))
            starts = range(clip.start, clip.start + count * length, length)
            pieces += [replace(clip, start=start, length=length) for start in starts]
        pixels = (recipe.steps or 0) * _PIXELS_A_STEP + (recipe.minutes or 0) * _PIXELS_A_MINUTE
        frames = min((pixels or math.inf) / (config.sprites * math.prod(config.size)), _MOST_FRAMES)
        count = max(_LEAST_PIECES, int(len(pieces) * frames / sum(x.length for x in pieces)))
        if count >= len(pieces):
            return pieces
        more = ". A larger budget takes more" * (frames < _MOST_FRAMES)
        note(f"The objects are tracked in {count / len(pieces):.0%} of the training frames{more}.")
        return [pieces[index * len(pieces) // count] for index in range(count)]


def path_loss(
    model: PSViT,
    forward: Callable[..., Tensor],
    recipe: Recipe,
    batch: Mapping[str, Tensor],
    seeds: Sequence[int],
) -> Tensor:
    """How far a free rollout strays. `forward` may wrap `model`.

    The examples have frames, or the `paths` that were found in them.
    """
    mask = batch["loss_mask"]
    ends = last_targets(mask)
    paths = batch["paths"] if "paths" in batch else _tracked_now(model, batch, ends)
    context = min(model.config.context, paths.shape[1] - 1)
    lasts = [
        context - 1 if seed % _SHORT_EVERY else seed // _SHORT_EVERY % context for seed in seeds
    ]
    last = mask.new_tensor(lasts).long().minimum((ends - 1).clamp(min=0))[:, None]
    steps = paths.shape[1] - context
    told = {"actions": batch["actions"][:, :-1]} if "actions" in batch else {}
    places = forward(Course(paths[:, :context], last, steps), **told)
    times = last + torch.arange(1, steps + 1, device=last.device)
    truth = paths[torch.arange(len(paths), device=last.device)[:, None], times]
    # A power below 1 keeps a rollout that has parted from the truth from taking all the gradient.
    squares = (places - truth[..., :2]).square().sum(dim=3) + _EXACT**2
    weights = mask.gather(1, times)[..., None] * (truth[..., 4] > 0)
    losses = (squares ** (recipe.loss_power / 2) * weights).sum(dim=(1, 2))
    return (losses / weights.sum(dim=(1, 2)).clamp(min=1e-9)).mean()


def _tracked_now(model: PSViT, batch: Mapping[str, Tensor], ends: Tensor) -> Tensor:
    """Each clip as far as its last target, since what pads it is no picture."""
    assert model.sprites
    if "shown" in batch:
        raise InputError("A model with sprites takes no `shown` frames. Leave them out.")
    frames = as_floats(batch["frames"])
    paths = frames.new_zeros(*frames.shape[:2], model.config.sprites, 5)
    for end in ends.unique().tolist():
        paths[ends == end, : end + 1] = model.sprites.find(frames[ends == end, : end + 1]).paths
    return paths
