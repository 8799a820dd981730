"""Likeness of frames, (..., C, H, W) from 0 to 1. Each function gives a number a frame."""

import torch
from torch import Tensor

MOST_PSNR = 100.0
_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
# Above zero, because a power of zero has no gradient and a ReLU's is none.
_LEAST_TERM = 1e-4


def _gaussian(size: int) -> Tensor:
    bell = torch.exp(-((torch.arange(size) - size // 2) ** 2) / (2 * 1.5**2))
    return bell / bell.sum()


def _sliding(window: Tensor, side: int) -> Tensor:
    """Each placing of the window along a side, as a matrix: far faster than a convolution."""
    offsets = torch.arange(side) - torch.arange(side - len(window) + 1)[:, None]
    inside = (offsets >= 0) & (offsets < len(window))
    return window[offsets.clamp(0, len(window) - 1)] * inside


def _terms(
    x: Tensor, y: Tensor, window: Tensor, span: float, unbiased: bool
) -> tuple[Tensor, Tensor]:
    """The means of the whole index and of its contrast-structure part, for each channel."""
    with torch.autocast(x.device.type, enabled=False):
        x, y = x.float(), y.float()
        rows, columns = (_sliding(window, side).to(x.device) for side in x.shape[-2:])
        mx, my, squares, product = rows @ torch.stack([x, y, x * x + y * y, x * y]) @ columns.T
        count = len(window) ** 2
        correction = count / (count - 1) if unbiased else 1
        c1, c2 = (0.01 * span) ** 2, (0.03 * span) ** 2
        powers, cross = mx * mx + my * my, mx * my
        structure = (2 * correction * (product - cross) + c2) / (
            correction * (squares - powers) + c2
        )
        whole = (2 * cross + c1) / (powers + c1) * structure
        return whole.mean(dim=(-2, -1)), structure.mean(dim=(-2, -1))


def _odd_at_most(size: int, limit: int) -> int:
    return min(size, limit - 1 + limit % 2)


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """With a Gaussian window of 11 and a deviation of 1.5, or of the frame's side if smaller."""
    window = _gaussian(_odd_at_most(11, min(x.shape[-2:])))
    return _terms(x, y, window, 1, unbiased=False)[0].mean(dim=-1)


def openstl_ssim(x: Tensor, y: Tensor) -> Tensor:
    """As OpenSTL calls scikit-image: a uniform window of 7, and a range of 2."""
    return _terms(x, y, torch.full((7,), 1 / 7), 2, unbiased=True)[0].mean(dim=-1)


def ms_ssim(x: Tensor, y: Tensor) -> Tensor:
    """Five scales with the widest window that fits the last, or fewer where even 3 does not."""
    side = min(x.shape[-2:])
    scales = max(1, min(5, (side // 3).bit_length()))
    window = _gaussian(_odd_at_most(11, side >> scales - 1))
    weights, score = _SCALE_WEIGHTS[:scales], torch.ones((), device=x.device)
    for scale, weight in enumerate(weights):
        whole, structure = _terms(x, y, window, 1, unbiased=False)
        term = whole if scale == scales - 1 else structure
        # The clamp changes the value, and lets the gradient through.
        term = term + (term.clamp(min=_LEAST_TERM) - term).detach()
        score = score * term ** (weight * sum(_SCALE_WEIGHTS) / sum(weights))
        x, y = (_halved(frames) for frames in (x, y))
    return score.mean(dim=-1)


def _halved(frames: Tensor) -> Tensor:
    pooled = torch.nn.functional.avg_pool2d(frames.flatten(0, -3), 2)
    return pooled.view(*frames.shape[:-2], *pooled.shape[-2:])


def mean_over_frame(values: Tensor) -> Tensor:
    return values.float().mean(dim=(-3, -2, -1))


def psnr(x: Tensor, y: Tensor) -> Tensor:
    return (-10 * mean_over_frame((x - y) ** 2).log10()).clamp(max=MOST_PSNR)


def vrmse(predicted: Tensor, truth: Tensor) -> Tensor:
    """The Well's score for fields: each channel's error over its spread within the frame."""
    error = ((predicted - truth) ** 2).mean(dim=(-2, -1))
    return (error / (truth.var(dim=(-2, -1)) + 1e-7)).sqrt().mean(dim=-1)
