"""What a model does between its head and its logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Transform = Callable[[Tensor], Tensor]


def find_transform(raw: Tensor, logits: Tensor, config: Any) -> Transform | None:
    """Nothing, a scale or a soft cap, whichever turns `raw` into `logits`; None if none does."""
    if raw.shape != logits.shape:
        return None
    tolerance = max(4 * torch.finfo(raw.dtype).eps, 1e-5)
    logits = logits.to(raw.device).float()
    scale = float((raw.float() * logits).sum() / raw.float().square().sum())
    candidates: list[Transform] = [
        partial(_capped, cap=cap)
        for name, cap in config.get_text_config().to_dict().items()
        if "soft" in name and "cap" in name and "attn" not in name and cap
    ]
    candidates += [lambda values: values, lambda values: values * scale]
    errors = [float((candidate(raw).float() - logits).abs().max()) for candidate in candidates]
    best = min(range(len(errors)), key=errors.__getitem__)
    is_close = errors[best] <= tolerance * float(raw.abs().max()) * max(scale, 1)
    return candidates[best] if is_close and logits.isfinite().all() else None


def _capped(values: Tensor, cap: float) -> Tensor:
    return torch.tanh(values / cap) * cap
