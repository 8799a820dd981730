import kernels_kit as kit
import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", kit.MERGES, ids=str)
def test_output_and_gradients_match_float64(case, dtype):
    assert kit.check(case, "torch", dtype) <= 2
