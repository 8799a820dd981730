"""The example's swap leaves transformers' own TimeSformer as it was."""

import copy
import functools
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from kernels_worker import interpreted

import psvit_kernels

pytestmark = pytest.mark.slow  # to import transformers


def load(**forced):
    """The example, with these arguments forced on its attention."""

    def attend(*tensors, original=psvit_kernels.temporal_attention, **options):
        return original(*tensors, **options | forced)

    with mock.patch.object(psvit_kernels, "temporal_attention", attend):
        path = Path(__file__).parents[1] / "examples/timesformer.py"
        return SimpleNamespace(**runpy.run_path(str(path)))


def tiny_model(example, **settings):
    sizes = {"image_size": 8, "patch_size": 4, "num_frames": 5, "intermediate_size": 8}
    sizes |= {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    # Larger weights than the default's, whose attention is so flat that any scale would pass.
    config = example.TimesformerConfig(**sizes, initializer_range=0.3, **settings)
    return example.TimesformerModel(config)


def difference(**forced):
    example = load(**forced)
    theirs = tiny_model(example)
    ours = example.swap(copy.deepcopy(theirs))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    step = functools.partial(example.step, inputs=torch.randn(1, 5, 3, 8, 8))
    return example.largest_difference(step(ours), step(theirs))


def test_outputs_and_gradients_are_equal_and_wrong_options_would_show():
    assert difference() < 1e-4
    assert difference(causal=True) > 1e-2
    assert difference(scale=0.2) > 1e-2


@interpreted
def test_they_are_equal_on_the_triton_kernels_too():
    assert difference(backend="triton") < 1e-4


def test_attention_dropout_is_refused():
    example = load()
    with pytest.raises(ValueError, match="no dropout"):
        example.swap(tiny_model(example, attention_probs_dropout_prob=0.1))
