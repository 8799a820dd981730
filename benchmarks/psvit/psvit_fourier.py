"""A Fourier neural operator (Li et al., 2021) from `neuraloperator`, behind psvit's rollout.

It needs `pip install neuraloperator`, which psvit itself does not.
It reads the last few frames, so that it too can infer a clip's physics, and predicts the change.
Its weights are complex, which psvit's optimiser does not take, so it has a loop of its own.
"""

import time

import torch
from neuralop.models import FNO
from torch import nn

from psvit.data.clips import Transform
from psvit.data.loader import WindowSampler

_FRAMES, _BATCH, _RATE, _SAMPLE = 4, 8, 1e-2, 512
_MOST_NOISE = 0.2  # of the changes' spread, as psvit has


class Fourier(nn.Module):
    def __init__(self, config, sample):
        super().__init__()
        self.config, axes = config, {"dim": (0, 1, 3, 4), "keepdim": True}
        self.mean, self.std = sample.mean(**axes)[0], sample.std(**axes)[0]
        self.change_std = sample.diff(dim=1).std(**axes)[0]
        channels = config.channels
        # The padding is the library's remedy for walls, which a Fourier series wraps around.
        self.operator = FNO((16, 16), _FRAMES * channels, channels, 24, domain_padding=0.125)

    def forward(self, frames):
        """The change after the last frame, over its spread."""
        last, changes = frames[:, -1], frames[:, -_FRAMES:].diff(dim=1) / self.change_std
        return self.operator(torch.cat([changes.flatten(1, 2), (last - self.mean) / self.std], 1))

    @torch.no_grad()
    def rollout(self, context, steps):
        frames = list(context[:, -_FRAMES:].unbind(1))
        for _ in range(steps):
            frames.append(frames[-1] + self(torch.stack(frames[-_FRAMES:], 1)) * self.change_std)
        return torch.stack(frames[_FRAMES:], dim=1)


def trained(config, clips, minutes, seed):
    """With AdamW and the relative L2 loss, at a rate that falls to zero with the CPU time."""
    torch.manual_seed(seed)
    windows = WindowSampler(clips, Transform.of(config), [_FRAMES + 1], seed)

    def batch(numbers):
        return torch.stack([windows(_FRAMES + 1, number) for number in numbers])

    model, began, step = Fourier(config, batch(range(_SAMPLE))), time.process_time(), 0
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=1e-4)
    while (left := 1 - (time.process_time() - began) / (60 * minutes)) > 0:
        frames = batch(range(step * _BATCH, (step + 1) * _BATCH))
        levels = _MOST_NOISE * model.change_std * torch.rand(_BATCH, 1, 1, 1, 1)
        frames[:, :-1] += levels * torch.randn_like(frames[:, :-1])
        change = ((frames[:, -1] - frames[:, -2]) / model.change_std).flatten(1)
        errors = model(frames[:, :-1]).flatten(1) - change
        optimiser.zero_grad()
        (errors.norm(dim=1) / (change.norm(dim=1) + 1e-6)).mean().backward()
        step += 1
        optimiser.param_groups[0]["lr"] = _RATE * min(step / 30, left)
        optimiser.step()
    return model.eval(), step
