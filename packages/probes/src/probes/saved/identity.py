"""Telling a probe's own model from any other, in any precision and on any device.

A digest of the weights would differ between bfloat16 on a GPU and float32 on a CPU, and takes
minutes for a large model. So a sample of each tensor is kept, and compared to within rounding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from probes._common.errors import InputError
from probes.features.models import SAMPLE_TEXT, TextModel, layer_weights

_SAMPLED = 64  # values of each tensor
_TOKENS = 12


@dataclass(frozen=True)
class Identity:
    tokenizer: str
    rounding: float  # the epsilon of the narrowest weights
    weights: Tensor  # [tensors, values]
    states: (
        Tensor  # of a fixed text at the probe's layer, which show a config's and a hook's effect
    )

    @classmethod
    def of(cls, model: TextModel, layer: int) -> "Identity":
        return cls(model.tokenizer_digest, _rounding(model), _sample(model), _states(model, layer))

    def check_tokenizer(self, model: TextModel, own: str) -> None:
        if model.tokenizer_digest != self.tokenizer:
            raise _refusal(model, "another tokenizer", own)

    def check_weights(self, model: TextModel, own: str) -> None:
        found, rounding = _sample(model), max(self.rounding, _rounding(model))
        if found.shape != self.weights.shape:
            raise _refusal(model, "other layers or another adapter", own)
        # Half a step of each precision, and float16's smallest step. Offloaded weights are nan.
        if ((found - self.weights).abs() > 0.6 * rounding * found.abs() + 1e-7).any():
            raise _refusal(model, "other weights", own)

    def check_states(self, model: TextModel, layer: int, own: str) -> None:
        gaps = (_states(model, layer) - self.states).norm(dim=1)
        allowed = 0.15 if max(self.rounding, _rounding(model)) > 1e-4 else 0.01
        if not (gaps <= allowed * self.states.norm(dim=1)).float().mean() > 0.5:
            raise InputError(
                f"{model.name} has the weights that this probe was trained on, and gives other "
                f"activations at layer {layer}: its config, hooks or active adapter differ. Give "
                f"{own} as it was then, with model=. To score under a new hook, add it afterwards."
            )


def _refusal(model: TextModel, what: str, own: str) -> InputError:
    return InputError(
        f"{model.name} has {what} than the model that this probe was trained on ({own}), so its "
        "scores would mean nothing. Give that model, or train a probe on this one."
    )


def _sample(model: TextModel) -> Tensor:
    rows = []
    for weight in layer_weights(model.layers.stack):
        # A step of a large prime visits every row and column alike.
        places = torch.arange(_SAMPLED) * 1_000_000_007 % max(weight.numel(), 1)
        is_there = weight.numel() and not weight.is_meta
        rows.append(weight.flatten()[places].float().cpu() if is_there else places * torch.nan)
    return torch.stack(rows)


def _rounding(model: TextModel) -> float:
    kinds = {own.dtype for own in layer_weights(model.layers.stack) if own.is_floating_point()}
    return max(torch.finfo(kind).eps for kind in kinds)


def _states(model: TextModel, layer: int) -> Tensor:
    ids = model.tokenizer(SAMPLE_TEXT, verbose=False)["input_ids"]
    ids = ids[: min(_TOKENS, model.max_tokens or _TOKENS)]
    return model.hidden_states(torch.tensor([ids]), [layer])[0][0].float().cpu()
