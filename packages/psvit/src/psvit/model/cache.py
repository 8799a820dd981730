"""What a rollout remembers between steps."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Cache:
    """The last few frames of each stream of keys, values or pixels. Axis 1 is time."""

    frames: int = 0  # seen so far
    _streams: dict[Hashable, tuple[Tensor, int]] = field(default_factory=dict)

    def extended(self, name: Hashable, new: Tensor, past: int) -> Tensor:
        """Remember `new`, and return it after at most `past` earlier frames."""
        buffer, end = self._streams.get(name, (new[:, :0], 0))
        kept, count = min(past, end), new.shape[1]
        if torch.is_grad_enabled():
            buffer, end = torch.cat([buffer[:, end - kept : end], new], dim=1), kept
        else:
            if end + count > buffer.shape[1]:
                # With room for `past` more steps, the window is copied once in that many.
                roomy = new.new_empty(len(new), kept + count + past, *new.shape[2:])
                roomy[:, :kept] = buffer[:, end - kept : end]
                buffer, end = roomy, kept
            buffer[:, end : end + count] = new
        self._streams[name] = buffer, end + count
        return buffer[:, end - kept : end + count]
