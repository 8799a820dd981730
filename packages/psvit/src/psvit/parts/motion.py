"""How sprites move: from their paths to what the layers read, and from a token to a path.

The layers read each object's physics from the frames that are given. An interaction network
(Battaglia et al., 2016) then steps places and velocities on. It is told that reading at every
step, so a long rollout cannot forget it. Paths are (B, T, K, 5), as `sprites.Scene` has them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from psvit.config import PSViTConfig
from psvit.parts.inputs import ACTION_AGES, whitener

_WAVES = 4  # sines of a place, for walls and tracks
_PLACE, _SIZES, _PAIR = 2 + 4 * _WAVES, 3, 7  # how many numbers describe each
_FASTEST = 6.0  # in typical speeds. Bounded inputs keep a rollout finite
_LEAST_VARIANCE, _LEAST_MOVE = 1e-3, 0.01


class Course(NamedTuple):
    """What training gives `PSViT.forward` in place of frames, to get places in return."""

    paths: Tensor
    lasts: Tensor  # (B, N): the last frame that counts as given, for each of a clip's rollouts
    steps: int


class Motion(nn.Module):
    speed: Tensor  # root mean squares, in pixels and frames
    acceleration: Tensor
    sizes: Tensor  # their means, and their spreads
    whitening: Tensor
    sides: Tensor
    waves: Tensor

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        self.ages, hidden = config.stem_frames - 1, config.width // 4
        self.features = _PLACE + 2 * self.ages + _SIZES + 1
        self.register_buffer("speed", torch.tensor(1.0))
        self.register_buffer("acceleration", torch.tensor(1.0))
        self.register_buffer("sizes", torch.tensor([[1.0], [1.0]]).repeat(1, _SIZES))
        self.register_buffer("whitening", torch.eye(2 * self.ages))
        self.register_buffer("sides", torch.tensor(config.size) - 1.0, persistent=False)
        waves = torch.arange(1, _WAVES + 1) * torch.pi / 2
        self.register_buffer("waves", waves, persistent=False)
        self.start = nn.ModuleDict({"proj": nn.Linear(config.width + self.features, 4, bias=False)})
        own = _PLACE + 2 + _SIZES + ACTION_AGES * config.actions
        self.own = _Force(own, 3 * hidden, config.width)
        self.mutual = _Force(_PAIR, 2 * hidden, config.width) if config.sprites > 1 else None

    def fit(self, paths: Tensor) -> None:
        present = paths.transpose(1, 2)[paths[:, 0, :, 4] > 0][:, :, None]
        if not len(present):
            return
        for order, scale in enumerate((self.speed, self.acceleration), 1):
            changes = present[..., :2].diff(order, dim=1)
            scale.fill_(changes.square().mean().sqrt().nan_to_num().clamp(min=_LEAST_MOVE))
        spread, mean = torch.std_mean(present[:, 0, 0, 2:], dim=0, correction=0)
        self.sizes[:] = torch.stack([mean, spread.maximum(mean / 10).clamp(min=_LEAST_MOVE)])
        # A force shows only in small differences between velocities, which are nearly equal.
        rows = self._velocities(present)[:, min(self.ages, paths.shape[1] - 1) :].flatten(0, 2)
        self.whitening[:] = whitener(rows.cpu(), _LEAST_VARIANCE)

    def read(self, paths: Tensor) -> Tensor:
        """(B, T, K, features), for the embedding. Those of an absent object are zeros."""
        present, velocities = paths[..., 4:] > 0, self._velocities(paths) @ self.whitening
        parts = self._place(paths[..., :2]), 4 * (velocities / 4).asinh(), self._sizes(paths)
        return torch.cat([*parts, present], dim=-1) * present

    def forward(self, tokens: Tensor, course: Course, actions: Tensor | None) -> Tensor:
        """The places (B, N * steps, K, 2) that follow. `actions` are those of `Conditions`."""
        last, count = course.lasts.flatten(), course.lasts.shape[1]
        rows = torch.arange(len(last), device=last.device) // count
        now, before = course.paths[rows, last], course.paths[rows, (last - 1).clamp(min=0)]
        token, features = tokens[rows, last], self.read(course.paths)[rows, last]
        # The last two places are measured with an error, which all the others help to undo.
        nudge = self.start["proj"](torch.cat([token, features], dim=-1)) * self.acceleration
        x, v = now[..., :2] + nudge[..., :2], (now - before)[..., :2] + nudge[..., 2:]
        own, sizes, places = self.own.told(token), self._sizes(now), []
        pairs = self.mutual and _Pairs(self, self.mutual, token, now[..., 4:])
        for step in range(course.steps):
            u = (v / self.speed).clamp(-_FASTEST, _FASTEST)
            state = [self._place(x), u, sizes]
            if actions is not None:
                state.append(actions[rows, last + step, None].expand(-1, x.shape[1], -1))
            change = self.own(torch.cat(state, dim=-1), own)
            change = (change + pairs.change(x, u) if pairs else change) * self.acceleration
            v = v + change[..., 2:]
            places.append(x := x + v + change[..., :2])
        return torch.stack(places, dim=1).view(len(tokens), -1, *x.shape[1:])

    def _place(self, x: Tensor) -> Tensor:
        unit = ((2 * x - self.sides) / self.sides.max()).clamp(-1.2, 1.2)
        angles = (unit[..., None] * self.waves).flatten(-2)
        return torch.cat([2 * unit, angles.sin(), angles.cos()], dim=-1)

    def _sizes(self, paths: Tensor) -> Tensor:
        return ((paths[..., 2:] - self.sizes[0]) / self.sizes[1]).clamp(-5, 5)

    def _velocities(self, paths: Tensor) -> Tensor:
        """Those that led to each frame. The first stands in for any before it."""
        places = paths[..., :2] / self.speed
        moves = places.diff(dim=1, prepend=places[:, :1])
        times = torch.arange(paths.shape[1], device=paths.device)[:, None]
        ages = torch.arange(self.ages, device=paths.device)
        return moves[:, (times - ages).clamp(min=1).minimum(times)].transpose(2, 3).flatten(3)


class _Force(nn.Module):
    """Two gated layers, whose biases come from a token. A gate lets gravity scale a force."""

    def __init__(self, inputs: int, hidden: int, width: int) -> None:
        super().__init__()
        self.biases = nn.Linear(width, 4 * hidden)
        self.first = nn.Linear(inputs, 2 * hidden, bias=False)
        self.second = nn.Linear(hidden, 2 * hidden, bias=False)
        self.proj = nn.Linear(hidden, 4, bias=False)

    def told(self, token: Tensor) -> tuple[Tensor, ...]:
        return self.biases(token).chunk(2, dim=-1)  # type: ignore[no-any-return]

    def forward(self, inputs: Tensor, told: tuple[Tensor, ...]) -> Tensor:
        hidden = _gated(self.first(inputs) + told[0])
        return self.proj(hidden + _gated(self.second(hidden) + told[1]))  # type: ignore[no-any-return]


class _Pairs:
    """What objects do to each other. It is the same in every direction, and so is soon learned."""

    def __init__(self, motion: Motion, force: _Force, token: Tensor, roots: Tensor) -> None:
        own = torch.arange(roots.shape[1], device=roots.device)
        self._others = (own[:, None] + own[1:]) % len(own)
        self._force, self._told, self._speed = force, force.told(token[:, :, None]), motion.speed
        ours, theirs = roots[:, :, None], roots[:, self._others]
        self._exists = theirs > 0
        self._touching = ((ours + theirs) / torch.pi**0.5).clamp(min=1)  # as discs would
        ratios = 4 * (ours - theirs) / self._touching, self._touching / motion.sizes[0, 2] - 1
        self._sizes = torch.cat(ratios, dim=-1)

    def change(self, x: Tensor, u: Tensor) -> Tensor:
        """(B, K, 4): to each place and velocity, along the line between and the relative motion."""
        offset, relative = (both[:, :, None] - both[:, self._others] for both in (x, u))
        distance = (offset.square().sum(-1, keepdim=True) + 0.01).sqrt()
        line, gap = offset / distance, (distance - self._touching) / self._speed
        parting = (line * relative).sum(-1, keepdim=True)
        energy = relative.square().sum(-1, keepdim=True).clamp(max=16) / 4
        nearness = 2 * self._touching / (distance + self._touching)
        inputs = gap.clamp(-8, 8), 2 * (gap + parting).tanh(), nearness, parting, energy
        weights = self._force(torch.cat([*inputs, self._sizes], dim=-1), self._told) * self._exists
        on_line, on_motion = weights[..., None].chunk(2, dim=-2)
        return (on_line * line[..., None, :] + on_motion * relative[..., None, :]).sum(2).flatten(2)  # type: ignore[no-any-return]


def _gated(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return functional.silu(gate) * value
