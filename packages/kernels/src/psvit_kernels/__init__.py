"""Spatiotemporal attention and patch merging for video transformers.

Attention takes (B, T, S, H, D): batch, frames, tokens of a frame, heads, head width. Merging takes
(B, T, S, C). The S tokens are a rows x cols grid of patches in row-major order, then any registers.
"""

from psvit_kernels.attention import spacetime_attention, spatial_attention, temporal_attention
from psvit_kernels.choice import Backend, Choice
from psvit_kernels.explanation import explain
from psvit_kernels.merging import patch_merge, patch_unmerge
from psvit_kernels.weights import (
    spacetime_attention_weights,
    spatial_attention_weights,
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
