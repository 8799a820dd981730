"""Give transformers' TimeSformer our temporal attention, check that nothing changed, and time it.

python timesformer.py [--device cuda] [--layers 12]

The model is built from its config, so nothing is downloaded. `swap` takes a trained one as well.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn
from transformers import TimesformerConfig, TimesformerModel

from psvit_kernels import temporal_attention


class TemporalAttention(nn.Module):
    """In place of `TimesformerSelfAttention`, with the same parameters under the same names."""

    def __init__(self, original):
        super().__init__()
        if original.attn_drop.p:
            raise ValueError("The kernels have no dropout: set attention_probs_dropout_prob=0.")
        self.qkv, self.heads, self.scale = original.qkv, original.num_heads, original.scale

    def forward(self, hidden_states, output_attentions=False):
        # TimeSformer has folded the patches into the batch, so a frame has one token.
        q, k, v = self.qkv(hidden_states).unflatten(-1, (1, 3, self.heads, -1)).unbind(3)
        # It never asks this layer for its weights: `output_attentions` returns the spatial ones.
        return (temporal_attention(q, k, v, causal=False, scale=self.scale).flatten(2),)


def swap(model):
    """Replace the temporal attention of every layer, in place, and return the model."""
    for layer in model.base_model.encoder.layer:
        layer.temporal_attention.attention = TemporalAttention(layer.temporal_attention.attention)
    return model


def step(module, inputs, trains=True):
    """The output, and the gradient of every parameter."""
    with torch.set_grad_enabled(trains):
        out = module(inputs)[0]
    if not trains:
        return [out]
    # The model ends in a LayerNorm, so a plain sum or a sum of squares would have no gradient.
    return [out, *torch.autograd.grad(out.sin().sum(), list(module.parameters()))]


def largest_difference(got, wanted):
    """Over all the tensors, relative to the largest value in each."""
    pairs = zip(got, wanted, strict=True)
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs)


def milliseconds(modules, inputs, trains, rounds):
    """The median for each module. They take turns, so that other load falls on both."""
    times = [[] for _ in modules]
    for _ in range(rounds + 1):
        for module, taken in zip(modules, times, strict=True):
            began = time.perf_counter()
            step(module, inputs, trains)[-1].flatten()[0].item()  # which waits for a GPU
            taken.append(1e3 * (time.perf_counter() - began))
    return [statistics.median(taken[1:]) for taken in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=1, help="the published model has 12")
    options = parser.parse_args()
    torch.manual_seed(0)
    config = TimesformerConfig(num_hidden_layers=options.layers)
    theirs = TimesformerModel(config).to(options.device)
    ours = swap(copy.deepcopy(theirs))
    size, frames = config.image_size, config.num_frames
    video = torch.randn(1, frames, 3, size, size, device=options.device)
    difference = largest_difference(step(ours, video), step(theirs, video))
    print(f"Largest relative difference in the output and the gradients: {difference:.0e}")

    patches = (size // config.patch_size) ** 2
    tokens = torch.randn(patches, frames, config.hidden_size, device=options.device)
    layers = [model.encoder.layer[0].temporal_attention.attention for model in (theirs, ours)]
    parts = {"qkv and attention": (layers, tokens, 15), "whole model": ((theirs, ours), video, 5)}
    for name, (modules, inputs, rounds) in parts.items():
        for mode, trains in {"forward": False, "with backward": True}.items():
            before, after = milliseconds(modules, inputs, trains, rounds)
            print(f"{name}, {mode}: {before:.0f} ms, then {after:.0f} ms ({before / after:.2f}x)")


if __name__ == "__main__":
    main()
