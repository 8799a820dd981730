"""The kernels' job: what a user gets from each backend, forward and backward, and the weights."""

import functools

import kernels_kit as kit
import torch
from gpu_jobs import BFLOAT16, FLOAT32

import psvit_kernels


def backends(folder):
    options = {"causal", "registers_first", "scale"}
    cases = [*kit.ONE_OF_EACH, *(case for case in kit.CASES if options & case.options.keys())]

    def work(device):
        measures = {}
        for case in cases:
            tensors = {name: tensor.to(device) for name, tensor in case.tensors().items()}
            for backend in ("auto", "torch", "reference"):
                function = functools.partial(case, backend=backend)
                measures[f"{case}, {backend}"] = kit.results(function, tensors), FLOAT32
            with torch.autocast(device, torch.bfloat16):
                measures[f"{case}, autocast"] = case(tensors), BFLOAT16
            if case.is_attention:
                weights = getattr(psvit_kernels, f"{case.operation}_weights")
                found = weights(tensors["q"], tensors["k"], **case.options)
                measures[f"{case}, weights"] = found, FLOAT32
        return measures

    return work
