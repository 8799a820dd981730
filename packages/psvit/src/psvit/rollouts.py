"""Rolling a model out over clips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from psvit._common.errors import note
from psvit.data.clips import Clip
from psvit.data.framing import Framing, as_floats
from psvit.data.splitting import long_enough
from psvit.data.tracks import Tracks
from psvit.model.config import PSViTConfig
from psvit.model.network import PSViT

_BATCH_TOKENS, _BATCH_VALUES = 2048, 2**25
# Without true positions and with fewer clips than this, a long clip gives several rollouts.
_FEW_CLIPS = 20


@dataclass(frozen=True)
class Trials:
    """Clips of `context + steps` frames, which do not overlap."""

    clips: list[Clip]
    context: int
    steps: int

    @classmethod
    def cut(
        cls, clips: Sequence[Clip], context: int, steps: int, *, quiet: bool = False
    ) -> "Trials":
        """Where most clips are too short for `steps`, the rollouts are as long as they allow."""
        lengths = sorted(clip.length for clip in long_enough(clips, context + 1, "clips"))
        allowed = min(steps, lengths[(len(lengths) - 1) // 2] - context)
        span = context + allowed
        kept = [clip for clip in clips if clip.length >= span]
        if allowed < steps and not quiet:
            note(f"The clips allow {allowed} of the {steps} steps after a context of {context}.")
        if len(kept) < len(lengths) and not quiet:
            note(f"{len(lengths) - len(kept):,} clips of under {span} frames are left out.")
        is_few = len(kept) < _FEW_CLIPS
        parts = [
            replace(clip, start=clip.start + part * span, length=span)
            for clip in kept
            for part in range(clip.length // span if is_few and not clip.tracks else 1)
        ]
        return cls(parts, context, allowed)

    def only(self, indices: Sequence[int]) -> "Trials":
        return replace(self, clips=[self.clips[index] for index in indices])

    def at_most(self, count: int) -> "Trials":
        total = len(self.clips)
        return self if total <= count else self.only([i * total // count for i in range(count)])

    def batches(self, config: PSViTConfig) -> Iterator[tuple[Tensor, list[Tracks | None]]]:
        """The true clips, and their tracks."""
        span, framing, (rows, columns) = (
            self.context + self.steps,
            Framing.of(config),
            config.grid(),
        )
        values = span * config.channels * config.size[0] * config.size[1]
        size = max(1, min(_BATCH_TOKENS // (rows * columns), _BATCH_VALUES // values))
        for first in range(0, len(self.clips), size):
            batch = self.clips[first : first + size]
            truth = torch.stack([as_floats(framing.read(clip, 0, span)) for clip in batch])
            yield truth, [framing.tracks(clip, 0, span) for clip in batch]

    def continued(self, model: PSViT, truth: Tensor) -> Tensor:
        given = truth[:, : self.context].to(model.mean.device)
        return model.rollout(given, self.steps).float().cpu()

    def rolled_out(self, model: PSViT) -> Iterator[tuple[Tensor, Tensor, list[Tracks | None]]]:
        """Batches of the true clips, their predicted ends, and their tracks."""
        for truth, tracks in self.batches(model.config):
            yield truth, self.continued(model, truth), tracks
