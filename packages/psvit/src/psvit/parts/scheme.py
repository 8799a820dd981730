"""The path at full resolution for fields: a learned numerical scheme, fitted to each clip.

A small convolutional network gives each cell's change, and a few modes by which that change differs
from clip to clip, as it does with a wave's speed. How much of each mode a clip has is not guessed
but solved for, by least squares on the changes seen so far.
A predicted frame agrees with that solution and so leaves it alone: a rollout keeps its physics.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from psvit._common.errors import note
from psvit.config import PSViTConfig
from psvit.parts.inputs import input_planes, moments, padded, whitener
from psvit.parts.layers import KVCache, Pass
from psvit.parts.stencil import Filters

_MODES = 4  # more would also fit what is peculiar to the frames seen, and not to the clip
_RIDGE, _ROUNDING = 1e-2, 1e-6
_LEAST_VARIANCE = 0.01  # a mix of fields with less is not magnified any further
_MARGIN = 0.5  # of a field's range
_PROBES, _PROBE_CELLS, _PROBE_RIDGE, _MOST_UNEXPLAINED = 256, 4096, 1e-8, 0.07


class Scheme(Filters):
    """Works on normalised fields."""

    extremes: Tensor  # (2, C): the least and the greatest in the training sample
    mixing: Tensor

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__(config)
        count, side = config.stencil_filters, 2 * config.stencil_radius + 1
        self._has_warned = False
        unbounded = torch.tensor([[-torch.inf], [torch.inf]]).nan_to_num()
        self.register_buffer("extremes", unbounded.repeat(1, config.channels))
        self.register_buffer("mixing", torch.eye(input_planes(config)))
        self.values = nn.Conv2d(input_planes(config), count, side)
        self.surroundings = nn.Conv2d(input_planes(config), count, side)
        self.neighbours = nn.Conv2d(count, count, 3)
        self.gates = nn.ModuleList(nn.Linear(count, count) for _ in range(2))
        self.terms = nn.ModuleList(nn.Linear(count, count) for _ in range(3))
        self.proj = nn.Linear(count, config.channels, bias=False)
        self.modes = nn.Linear(count, (1 + _MODES) * config.channels, bias=False)

    def fit(self, clips: Tensor) -> None:
        super().fit(clips)
        self.extremes[:] = _extremes(clips.movedim(2, 0).flatten(1))
        # Fields that rise and fall together hide their balance, which is what tells the physics.
        if clips.shape[1] >= (ages := self.config.stem_frames):
            planes = self.as_changes(clips.unfold(1, ages, 1).movedim(-1, 2)).flatten(2, 3)
            rows = planes.nan_to_num().movedim(2, -1).flatten(0, -2)
            self.mixing[: rows.shape[1], : rows.shape[1]] = whitener(rows, _LEAST_VARIANCE)

    def forward(self, planes: Tensor, tokens: Tensor, shared: Pass) -> Tensor:
        """The change, (B, T, C, H, W), from tokens of twice as many numbers as filters."""
        hidden = self._hidden(planes, tokens).flatten(1, 2)
        drawn = torch.cat([self.proj.weight, self.modes.weight]) @ hidden.mT
        drawn = drawn.view(*planes.shape[:2], 2 + _MODES, -1).to(planes.dtype)
        with torch.autocast(planes.device.type, enabled=False):
            usual, _, modes = drawn.split([1, 1, _MODES], dim=2)
            amounts = self._amounts(planes, drawn, shared.cache)
            if shared.paired:
                amounts = amounts[:, -1:].unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
            change = usual + amounts.mT @ modes
        return change.view(*planes.shape[:2], -1, *self.config.size) * self.change_std  # type: ignore[no-any-return]

    def limits(self, context: Tensor, steps: int) -> Tensor:
        """The least and the greatest that each step of a rollout may be, (2, B, steps, C, 1, 1).

        They lie well outside all that training and the context showed, and move with any trend.
        """
        each = _extremes(context.flatten(3))
        low = each[0].amin(dim=1, keepdim=True).minimum(self.extremes[0])
        high = each[1].amax(dim=1, keepdim=True).maximum(self.extremes[1])
        rates = (each[:, :, -1:] - each[:, :, :1]) / max(1, context.shape[1] - 1)
        trends = 2 * rates * torch.arange(1, steps + 1).to(rates)[:, None]
        margin = _MARGIN * (high - low)
        limits = low - margin + trends[0].clamp(max=0), high + margin + trends[1].clamp(min=0)
        return torch.stack(limits)[..., None, None]

    def clamped(self, frame: Tensor, limits: Tensor) -> Tensor:
        """Says so the first time that it changes a value, since that is then no forecast."""
        low, high = limits
        if not self._has_warned and ((frame < low) | (frame > high)).any():
            self._has_warned = True
            note("A rollout went far beyond the fields' known range, and is held at a limit there.")
        return frame.clamp(low, high)

    def _hidden(self, planes: Tensor, tokens: Tensor) -> Tensor:
        """(B * T, H, W, filters). Bounded gates keep it from growing faster than its inputs."""
        config, (rows, columns) = self.config, self.config.grid()
        x = padded(planes.flatten(0, 1), config.stencil_radius + 1, config.periodic, self.mirror)
        x = (self.mixing @ x.flatten(2)).view_as(x).contiguous(memory_format=torch.channels_last)
        x = self.filtered(self.values, x) * self.filtered(self.surroundings, x).sigmoid()
        gate = self.neighbours(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        x = x[:, 1:-1, 1:-1].contiguous()
        x = x + self.terms[0](x) * gate.tanh()
        x = x.view(-1, rows, config.patch_size, columns, config.patch_size, x.shape[-1])
        shifts = tokens.reshape(-1, rows, 1, columns, 1, tokens.shape[-1]).chunk(2, dim=-1)
        for layer, term, shift in zip(self.gates, self.terms[1:], shifts, strict=True):
            x = x + term(x) * (layer(x) + shift).tanh()
        return x.view(-1, *config.size, x.shape[-1])  # type: ignore[no-any-return]

    def _amounts(self, planes: Tensor, drawn: Tensor, cache: KVCache | None) -> Tensor:
        """Of each mode, (B, T, modes, 1), by ridge regression on the changes up to each frame."""
        config, count = self.config, planes.shape[1]
        first = (config.stem_frames - 1) * config.channels
        state = planes[:, :, first : first + (1 + config.masked) * config.channels]
        if cache:
            drawn, state = cache.extended("drawn", drawn, 1), cache.extended("state", state, 1)
        usual, trust, modes = drawn[:, :-1].split([1, 1, _MODES], dim=2)
        seen = state[:, :, : config.channels].diff(dim=1) / self.change_std
        # The network says where the modes can be trusted: not at a front too sharp for the grid.
        weights = trust.sigmoid() / trust.shape[-1]
        if config.masked:
            known = 1 - state[:, :, config.channels :].flatten(2)[:, :, None]
            weights = weights * known[:, 1:] * known[:, :-1]
        each = (modes * weights) @ torch.cat([modes, seen.flatten(2)[:, :, None] - usual], 2).mT
        each = functional.pad(each, [0, 0, 0, 0, count - each.shape[1], 0])
        # A change that was predicted with no past, by a scheme that reads one, says little.
        times = torch.arange(count, device=each.device) + (cache.frames - count if cache else 0)
        sums = (each * (times >= min(2, config.stem_frames))[:, None, None]).cumsum(dim=1)
        if cache:
            cache.sums = (sums := sums + cache.sums)[:, -1:]
        gram, right = sums.split([_MODES, 1], dim=-1)
        ridge = torch.diag_embed(_RIDGE + _ROUNDING * gram.diagonal(dim1=-2, dim2=-1))
        return torch.linalg.solve_ex(gram + ridge, right).result  # type: ignore[no-any-return]


def is_whole_state(clips: Tensor) -> bool:
    """Whether one frame of (N, T, C, H, W) settles the next, given its clip's physics.

    A scheme that needs no earlier frame is better without: it would learn to carry on the last
    change, errors and all, and so never return to a steady state that it has missed.
    """
    return min(clips.shape[1], *clips.shape[3:]) > 3 and _unexplained(clips) < _MOST_UNEXPLAINED


def _unexplained(clips: Tensor) -> float:
    """The share of the worst field's changes that random functions of 3x3 cells do not give.

    They are fitted to the first half of each clip, and tried on the second.
    """
    mean, std = (x[:, None, None] for x in moments(clips, 2))
    generator, shares = torch.Generator().manual_seed(0), []
    inputs = 9 * clips.shape[2]
    weights = torch.randn(inputs + 1, _PROBES, generator=generator, dtype=torch.float64)
    weights[:-1] *= torch.logspace(-1, 0, _PROBES) / inputs**0.5
    weights[4::9] *= 5  # a reaction depends on the middle cell alone
    for clip in clips:
        fields = (clip - mean) / std.where(std > 0, 1)
        tiles = functional.unfold(fields[:-1].nan_to_num(), 3).mT
        rows = torch.cat([tiles, fields.diff(dim=0)[..., 1:-1, 1:-1].flatten(2).mT], dim=2)
        halves = []
        for half in rows.nan_to_num().chunk(2):
            cells = half.flatten(0, 1)
            cells = cells[torch.randperm(len(cells), generator=generator)[:_PROBE_CELLS]]
            probes = (cells[:, :inputs] @ weights[:-1] + weights[-1]).tanh()
            halves.append((probes, cells[:, inputs:]))
        (x, y), (later, truth) = halves
        fitted = torch.linalg.solve(x.T @ x + _PROBE_RIDGE * len(x) * torch.eye(_PROBES), x.T @ y)
        shares.append((later @ fitted - truth).square().sum(dim=0) / truth.square().sum(dim=0))
    return float(torch.stack(shares).nanmedian(dim=0).values.nan_to_num().max())


def _extremes(values: Tensor) -> Tensor:
    """The least and the greatest along the last axis, as a new first axis. Missing reads as 0."""
    return torch.stack(values.nan_to_num().aminmax(dim=-1))
