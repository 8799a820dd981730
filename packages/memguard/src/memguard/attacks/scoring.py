"""What logits say about the tokens that really came next.

Shapes: N positions, V vocabulary, K tokens left by top-k.
"""

import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard.attacks.extraction import Extraction

_RANKED = 128


def best_tokens(logits: Tensor) -> Tensor:
    """(N, V) -> (N,)"""
    if logits.device.type == "cpu" and logits.dtype == torch.float32:
        tokens = torch.from_numpy(logits.detach().numpy().argmax(-1))  # several times faster
    else:
        tokens = logits.argmax(-1)
    if not logits.gather(-1, tokens[..., None]).isfinite().all():
        raise InputError(
            "The model's logits are not finite, so nothing can be measured. The weights have "
            "diverged, or overflow in this precision: try --dtype float32 or another checkpoint."
        )
    return tokens


def log_probs(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def token_scores(logits: Tensor, targets: Tensor, sampling: Extraction) -> Tensor:
    """(N, 3): the best token, the target's log-probability, and the same under `sampling`."""
    targets = targets.to(logits.device)[:, None]
    best = best_tokens(logits)[:, None]
    every = log_probs(logits)
    plain = every.gather(-1, targets)
    if sampling.temperature == 0:
        sampled = (best == targets).log()
    elif (sampling.temperature, sampling.top_k, sampling.top_p) == (1, 0, 1):
        sampled = plain
    else:
        sampled = _sampled(every, plain, sampling)
    return torch.cat([part.cpu().double() for part in (best, plain, sampled)], -1)


def _sampled(every: Tensor, target: Tensor, sampling: Extraction) -> Tensor:
    """From the log-probabilities of every token (N, V), which it overwrites, and of the targets."""
    every, target = every.div_(sampling.temperature), target / sampling.temperature
    if sampling.top_k:
        every = every.topk(min(sampling.top_k, every.shape[1])).values  # (N, K)
        target = target.where(target >= every[:, -1:], -torch.inf)
    highest = every.amax(-1, keepdim=True)
    weights, target = every.sub_(highest).exp_(), target - highest
    total = weights.sum(-1, keepdim=True)
    if sampling.top_p == 1:
        return target - total.log()

    # Sorting a vocabulary costs more than a small model's forward pass. Where the nucleus is
    # wider than the tokens ranked, its mass is taken as top_p, which is at most 1/_RANKED too low.
    wanted, width = sampling.top_p * total, weights.shape[1]
    mass = weights.topk(width if sampling.top_k else min(_RANKED, width)).values.cumsum(-1)
    last = torch.searchsorted(mass, wanted).clamp(max=mass.shape[1] - 1)
    nucleus = mass.gather(-1, last).maximum(wanted)
    ahead = weights.masked_fill_(weights <= target.exp() * (1 + 1e-6), 0).sum(-1, keepdim=True)
    return (target - nucleus.log()).where(ahead < wanted, -torch.inf)
