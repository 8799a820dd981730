"""The path at full resolution, for frames with more detail than a patch's token can carry.

The next frame is the last one plus a change. At each pixel, the change is a weighted sum of small
filters of the last frames, like the stencil of a numerical scheme. The weights come from the
pixel's neighbourhood and from its patch's token, which knows the motion. Fields have
`scheme.Scheme` in its place.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from psvit.config import PSViTConfig
from psvit.parts.inputs import input_planes, moments, padded, whitener

_LEAST_CHANGE = 1e-3  # of a channel's spread. Less is not magnified any further
_QUIET = 0.1  # nor are a patch's products, below this
_LEAST_VARIANCE = 0.03  # nor is a pattern within a filter's reach
_FADING_RATE, _CLEARLY = 0.95, 0.8


class Filters(nn.Module):
    """What `Stencil` and `Scheme` share: the scales and the walls of their normalised inputs."""

    change_std: Tensor
    mirror: Tensor
    whitening: Tensor

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        self.config, planes, side = config, input_planes(config), 2 * config.stencil_radius + 1
        self.register_buffer("change_std", torch.ones(config.channels, 1, 1))
        self.register_buffer("mirror", torch.ones(2, planes, 1, 1))
        self.register_buffer("whitening", torch.eye(side**2).repeat(planes, 1, 1))

    def fit(self, clips: Tensor) -> None:
        """Find the changes' root mean square, and the kind of each wall, in (N, T, C, H, W)."""
        changes = clips.diff(dim=1)
        self.change_std[:, 0, 0] = torch.hypot(*moments(changes, 2)).clamp(min=_LEAST_CHANGE)
        # Neighbours are nearly equal, and their differences would be learned very slowly.
        side, each = 2 * self.config.stencil_radius + 1, []
        for planes in (changes / self.change_std, clips):
            tiles = padded(planes.nan_to_num(), side // 2, "none", self.mirror[:, :1])
            rows = tiles.unfold(3, side, side).unfold(4, side, side).movedim(2, 0)
            each.append(whitener(rows.flatten(-2).flatten(1, -2), _LEAST_VARIANCE))
        found = torch.cat([*[each[0]] * (self.config.stem_frames - 1), each[1]])
        self.whitening[: len(found)] = found
        for axis in (-2, -1) if self.config.output == "linear" and min(clips.shape[3:]) > 2 else ():
            # A field that is held fixed at a wall continues beyond it with the opposite sign.
            a, b, c = torch.cat([changes, changes.flip(axis)]).narrow(axis, 0, 3).unbind(axis)
            is_fixed = (a * (3 * a - 3 * b + c)).nansum(dim=(0, 1, 3)) < 0
            signs = (1 - 2 * is_fixed).repeat(self.config.stem_frames)
            self.mirror[axis, : len(signs), 0, 0] = signs

    def as_changes(self, seen: Tensor) -> Tensor:
        """In (B, T, ages, C, H, W), all but the last frame become the change that followed them."""
        last = seen[:, :, -1]
        for earlier in seen.unbind(2)[-2::-1] if self.config.masked else ():
            last = last.where(~last.isnan(), earlier)
        return torch.cat([seen.diff(dim=2) / self.change_std, last[:, :, None]], dim=2)

    def filtered(self, layer: nn.Conv2d, planes: Tensor) -> Tensor:
        """Whiten and filter as many of (N, P, H, W) as the layer takes. The filters come last."""
        count = layer.in_channels
        weight = torch.einsum("fpi,pij->fpj", layer.weight.flatten(2), self.whitening[:count])
        given = planes[:, :count].contiguous(memory_format=torch.channels_last)
        return functional.conv2d(given, weight.reshape_as(layer.weight), layer.bias).movedim(1, -1)


class Stencil(Filters):
    """For pixels. Its features are (B, T, rows, patch, columns, patch, filters)."""

    damping: Tensor  # see `damped`
    fading: Tensor

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__(config)
        count, side = config.stencil_filters, 2 * config.stencil_radius + 1
        planes, changes = input_planes(config), (config.stem_frames - 1) * config.channels
        # In footage, what has not moved stays exactly as it is, unless an action can move it.
        is_inert = not config.actions and changes > 0
        self.register_buffer("damping", torch.tensor(1.0))
        self.register_buffer("fading", torch.tensor(0.0))
        self.values = nn.Conv2d(changes if is_inert else planes, count, side, bias=not is_inert)
        self.surroundings = nn.Conv2d(planes, count, side)
        self.to_token = nn.Linear(count, config.patch_width or config.width)
        self.gate = nn.Linear(count, count)
        self.proj = nn.Linear(count, config.channels, bias=False)

    def features(self, planes: Tensor) -> tuple[Tensor, ...]:
        config, (rows, columns) = self.config, self.config.grid()
        x = padded(planes.flatten(0, 1), config.stencil_radius, config.periodic, self.mirror)
        shape = (*planes.shape[:2], rows, config.patch_size, columns, config.patch_size, -1)
        return tuple(self.filtered(f, x).reshape(shape) for f in (self.values, self.surroundings))

    def summary(self, values: Tensor, surroundings: Tensor) -> Tensor:
        """For each token. A flow is a ratio of such means of products."""
        means = (values * surroundings).mean(dim=3).mean(dim=4).flatten(2, 3)
        scaled = functional.rms_norm(means, means.shape[-1:], eps=_QUIET**2)
        return self.to_token(scaled)  # type: ignore[no-any-return]

    def forward(self, values: Tensor, surroundings: Tensor, tokens: Tensor) -> Tensor:
        """The change, (B, T, C, H, W), from tokens of twice as many numbers as filters."""
        shift, gain = tokens.unflatten(2, self.config.grid())[:, :, :, None, :, None].chunk(2, -1)
        # Bounded weights keep a rollout from growing faster than its inputs.
        weights = self.gate(functional.silu(surroundings + shift)).tanh() + (1 + gain)
        change = self.proj(values * weights).flatten(4, 5).flatten(2, 3).permute(0, 1, 4, 2, 3)
        return change * self.change_std  # type: ignore[no-any-return]


def damped(context: Tensor, rollout: Tensor, damping: float, fading: float) -> Tensor:
    """Keep `damping ** n` of the nth change in (B, T, C, H, W), and fade to the context's mean.

    Footage is seldom foreseeable for long, and a rollout that goes on moving ends further from the
    truth than one that comes to rest. Nor will what was moving be found where it stopped, so the
    mean's share slowly rises to `fading`. A damping of 1 turns off both.
    """
    if damping == 1:
        return rollout
    last, steps = context[:, -1:], torch.arange(rollout.shape[1]).to(rollout)[:, None, None, None]
    resting = last + (rollout.diff(dim=1, prepend=last) * damping**steps).cumsum(dim=1)
    shares = fading * (1 - _FADING_RATE**steps)
    return resting.lerp(context.mean(dim=1, keepdim=True), shares).clamp(0, 1)


def outruns(pairs: Tensor, radius: int) -> bool:
    """Whether in most of (N, 2, C, H, W) the whole picture moves further than `radius` pixels."""
    reach = min(4 * radius, min(pairs.shape[-2:]) // 4)
    before, after = pairs.mean(dim=2).unbind(1)
    middle = after[:, reach : after.shape[1] - reach, reach : after.shape[2] - reach]
    shifted = before.unfold(1, middle.shape[1], 1).unfold(2, middle.shape[2], 1)
    each = zip(shifted, middle, strict=True)
    errors = torch.stack([(x - y).abs().mean(dim=(2, 3)) for x, y in each])
    near = slice(max(0, reach - radius), reach + radius + 1)
    is_far = errors.amin(dim=(1, 2)) < _CLEARLY * errors[:, near, near].amin(dim=(1, 2))
    return bool(is_far.float().mean() > 0.5)
