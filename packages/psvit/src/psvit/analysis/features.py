"""What a probe reads of each clip, kept in temporary files so that memory stays bounded."""

import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from psvit._common import files
from psvit._common.errors import InputError
from psvit.analysis.probes import Chunks
from psvit.model.config import grid_of
from psvit.model.network import PSViT

REGISTERS = "registers"
# A linear probe's cost is cubic in the width of its features.
_WIDEST = 2048
_PIXEL_CELLS = 8
_CHUNK_ROWS = 2048


def layer_features(
    model: PSViT, frames: Tensor, *, cells: int = 1, spans: int = 1, first: int = 0
) -> dict[str, Tensor]:
    """(B, width) by layer: means over `spans` stretches of the frames from `first`, side by side.

    The model sees each context of the frames apart. The patches are pooled into `cells` x `cells`.
    The registers of all layers come last, as one.
    """
    config, found, registers = model.config, {}, []
    traces = [model.trace(x, attention=False).activations for x in frames.split(config.context, 1)]
    for name in traces[0]:
        tokens = torch.cat([trace[name] for trace in traces], dim=1)[:, first:].float()
        stretches = tokens.tensor_split(min(spans, tokens.shape[1]), dim=1)
        means = torch.cat([stretch.mean(dim=1) for stretch in stretches], dim=-1).cpu()
        if not means.isfinite().all():
            raise InputError(f"The model's activations reach NaN or infinity in {name}.")
        grid = grid_of(config, means.shape[1])
        patches, rest = means.tensor_split([grid[0] * grid[1]], dim=1)
        pooled = torch.nn.functional.adaptive_avg_pool2d(patches.mT.unflatten(2, grid), cells)
        found[name] = _narrowed(pooled.flatten(1))
        registers.append(rest.flatten(1))
    if config.registers:  # at the embedding they are the same for every clip
        found[REGISTERS] = _narrowed(torch.cat(registers[1:], dim=1))
    return found


def pixel_features(frames: Tensor) -> Tensor:
    """Every frame, scaled down."""
    small = torch.nn.functional.adaptive_avg_pool2d(frames.flatten(1, 2), _PIXEL_CELLS)
    return _narrowed(small.flatten(1).cpu())


def untrained(model: PSViT, seed: int) -> PSViT:
    """The same shape and input scaling, with random weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        twin = PSViT(model.config).to(model.mean.device).eval()
    twin.mean.copy_(model.mean)
    twin.std.copy_(model.std)
    return twin


def _narrowed(features: Tensor) -> Tensor:
    """A count sketch: sums with random signs, which keep inner products on average."""
    if (width := features.shape[1]) <= _WIDEST:
        return features
    places, signs = _sketch(width)
    return features.new_zeros(len(features), _WIDEST).index_add_(1, places, features * signs)


@functools.cache
def _sketch(width: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    places = torch.randperm(width, generator=generator) % _WIDEST
    return places, 2.0 * torch.randint(2, (width,), generator=generator) - 1


class FeatureStore(ExitStack):
    """Named tables with a row for each clip. The files have no names, so a kill leaves none."""

    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[str, tuple[IO[bytes], int]] = {}
        self._folder = Path(tempfile.gettempdir())

    @property
    def names(self) -> list[str]:
        return list(self._tables)

    def append(self, rows: Mapping[str, Tensor]) -> None:
        with files.writing(self._folder, remedy="Set TMPDIR to a folder that has space."):
            for name, values in rows.items():
                if name not in self._tables:
                    file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
                    self._tables[name] = file, values.shape[1]
                left = memoryview(values.float().numpy().tobytes())
                while left:
                    left = left[self._tables[name][0].write(left) :]

    def chunks(self, names: str | Sequence[str], first: int, targets: Tensor) -> Chunks:
        """The rows from `first`, one for each target.

        Several tables are stacked on axis 1, with zeros after those that are narrower.
        """

        def read() -> Iterator[tuple[Tensor, Tensor]]:
            for index, part in enumerate(targets.split(_CHUNK_ROWS)):
                span = first + index * _CHUNK_ROWS, len(part)
                if isinstance(names, str):
                    yield self._rows(names, *span), part
                else:
                    columns = [self._rows(name, *span).T for name in names]
                    yield torch.nn.utils.rnn.pad_sequence(columns).permute(2, 1, 0), part

        return read

    def _rows(self, name: str, first: int, count: int) -> Tensor:
        file, width = self._tables[name]
        file.seek(4 * width * first)
        stored = bytearray(file.read(4 * width * count))
        return torch.frombuffer(stored, dtype=torch.float32).view(count, width)
