"""An embedding of what a patch holds, wherever in the patch it stands."""

from torch import Tensor, nn

from psvit.model.config import FILTER_STRIDE, PSViTConfig, stem_ages


class PooledFilters(nn.Module):
    """Two convolutions, and each filter's strongest response within a patch.

    A linear embedding must learn a colour, a shape or a motion again at each place in the patch.
    """

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        planes, count = len(stem_ages(config)) * config.channels, config.stem_filters
        self.cells = config.patch_size // FILTER_STRIDE
        self.first = nn.Conv2d(planes, count, 6, stride=4, padding=1)
        self.second = nn.Conv2d(count, 3 * count, 3, stride=2, padding=1)
        self.out = nn.Linear(3 * count, config.width)
        for layer in (self.first, self.second, self.out):
            nn.init.kaiming_normal_(layer.weight)  # or the positions would drown a small object

    def forward(self, seen: Tensor) -> Tensor:
        """(B, T, ages, C, H, W) to (B, T, S, width)."""
        x = self.second(self.first(seen.flatten(2, 3).flatten(0, 1)).relu_())
        x = nn.functional.gelu(nn.functional.max_pool2d(x, self.cells))
        return self.out(x.flatten(2).mT.unflatten(0, seen.shape[:2]))  # type: ignore[no-any-return]
