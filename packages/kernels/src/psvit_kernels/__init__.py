"""Spatiotemporal attention and patch merging for video transformers.

Attention takes (B, T, S, H, D): batch, frames, tokens of a frame, heads, head width. Merging takes
(B, T, S, C). The S tokens are a rows x cols grid of patches in row-major order, and any registers:
after the patches, or before them with `registers_first=True`.
"""

from psvit_kernels.backends import Backend, Choice
from psvit_kernels.ops import (
    explain,
    patch_merge,
    patch_unmerge,
    spacetime_attention,
    spacetime_attention_weights,
    spatial_attention,
    spatial_attention_weights,
    temporal_attention,
    temporal_attention_weights,
)

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Choice",
    "__version__",
    "explain",
    "patch_merge",
    "patch_unmerge",
    "spacetime_attention",
    "spacetime_attention_weights",
    "spatial_attention",
    "spatial_attention_weights",
    "temporal_attention",
    "temporal_attention_weights",
]
