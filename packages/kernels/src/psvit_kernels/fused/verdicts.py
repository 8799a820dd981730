# mypy: disable-error-code="untyped-decorator"
"""Answers that hold for the life of the process, which torch.compile may take as constants."""

from typing import Any

import torch

from psvit_kernels.fused import self_check, support


@torch.compiler.assume_constant_result
def device_obstacle(*question: Any) -> str:
    return support.device_obstacle(*question)


@torch.compiler.assume_constant_result
def attention_fault(*question: Any) -> str:
    return self_check.attention_fault(*question)


@torch.compiler.assume_constant_result
def merging_fault(*question: Any) -> str:
    return self_check.merging_fault(*question)
