"""Convolutional patch embeddings, from planes (B, T, P, H, W) to tokens (B, T, patches, width)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from psvit.config import PSViTConfig, stem_stride
from psvit.parts.inputs import input_planes


class ConvEmbedding(nn.Module):
    """Two convolutions, and each filter's strongest response within a patch.

    A linear embedding must learn a colour, a shape or a motion again at each place in the patch.
    """

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        planes, count = input_planes(config), config.stem_filters
        self.cells = config.patch_size // stem_stride(config)
        self.first = nn.Conv2d(planes, count, 6, stride=4, padding=1)
        self.second = nn.Conv2d(count, 3 * count, 3, stride=2, padding=1)
        self.out = nn.Linear(3 * count, config.width)
        for layer in (self.first, self.second, self.out):
            nn.init.kaiming_normal_(layer.weight)  # or the positions would drown a small object

    def forward(self, planes: Tensor) -> Tensor:
        x = self.second(self.first(planes.flatten(0, 1)).relu_())
        x = functional.gelu(functional.max_pool2d(x, self.cells))
        return self.out(x.flatten(2).mT.unflatten(0, planes.shape[:2]))  # type: ignore[no-any-return]


class DeepConvEmbedding(nn.Module):
    """A small convolutional network over the whole frame, and a linear map of each patch's part."""

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        counts = [config.stem_filters << level for level in range(config.stem_depth + 1)]
        cells = config.patch_size // stem_stride(config)
        self.first = nn.Conv2d(input_planes(config), counts[0], 6, stride=4, padding=1)
        self.rest = nn.ModuleList(nn.Conv2d(n, 2 * n, 3, padding=1) for n in counts[:-1])
        self.out = nn.Conv2d(counts[-1], config.width, cells, stride=cells)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, planes: Tensor) -> Tensor:
        frames, places = _distinct(planes.flatten(0, 1))
        x = self.first(frames.contiguous(memory_format=torch.channels_last)).relu_()
        for convolution in self.rest:
            x = functional.max_pool2d(convolution(x), 2).relu_()
        tokens: Tensor = self.out(x).flatten(2).mT
        tokens = functional.layer_norm(tokens, tokens.shape[-1:])
        tokens = tokens if places is None else tokens.index_select(0, places)
        return tokens.reshape(*planes.shape[:2], *tokens.shape[1:])


def _distinct(frames: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each different frame once, and the place of every frame among those.

    Padding and drawn words repeat, and on a CPU the convolutions are most of a step.
    """
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if frames.device.type != "cpu" or frames.requires_grad or is_traced:
        return frames, None
    rows, known = frames.flatten(1).view(torch.uint8).numpy(), dict[bytes, int]()
    firsts = [known.setdefault(row.tobytes(), index) for index, row in enumerate(rows)]
    kept, places = torch.tensor(firsts, device="cpu").unique(return_inverse=True)
    return frames[kept], places
