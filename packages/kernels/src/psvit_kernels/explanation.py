"""What a call would run, and why."""

import inspect
from collections.abc import Callable
from typing import ParamSpec

from torch import Tensor

from psvit_kernels.attention import spacetime_attention, spatial_attention, temporal_attention
from psvit_kernels.checks import check_attention, check_axes, check_grid
from psvit_kernels.choice import Choice, choose_attention, choose_merging
from psvit_kernels.merging import patch_merge, patch_unmerge
from psvit_kernels.pattern import spacetime_pattern, spatial_pattern, temporal_pattern

Arguments = ParamSpec("Arguments")
OPERATIONS = (
    temporal_attention,
    spatial_attention,
    spacetime_attention,
    patch_merge,
    patch_unmerge,
)


def explain(
    operation: Callable[Arguments, Tensor], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Choice:
    """The backend and path that `operation(*args, **kwargs)` would take, and the reason."""
    function: object = operation
    if function not in OPERATIONS:
        names = ", ".join(known.__name__ for known in OPERATIONS)
        raise ValueError(f"operation must be one of the functions {names}; got {operation!r}")
    call = inspect.signature(operation).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if function in (patch_merge, patch_unmerge):
        check_axes("x", given["x"], "BTSC")
        grid = check_grid(given["grid"], given["x"].shape[2])
        name = "merge" if function is patch_merge else "unmerge"
        if given.get("skip") is not None:
            name += " with skip"
        return choose_merging(given["x"], name, grid, given["backend"])
    q, k = given["q"], given["k"]
    check_attention(q, k, given["v"])
    if function is temporal_attention:
        pattern = temporal_pattern(given["window"])
    elif function is spatial_attention:
        pattern = spatial_pattern(q.shape[2], given["grid"], given["radius"])
    else:
        pattern = spacetime_pattern(q.shape[2], given["grid"], given["radius"], given["window"])
    return choose_attention(q, k, pattern, given["backend"])
