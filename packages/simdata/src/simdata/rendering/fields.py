"""Fields, as numbers or through a colour map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from simdata.arrays import Array
from simdata.clip import Clip, Film
from simdata.dynamics.spectral import Basis, basis

_BLOCK_PIXELS = 2**18


@dataclass(frozen=True, eq=False)
class FieldScene:
    """A series, (T, ..., M, M), whose pixels are the means of its fields over each cell.

    `fields` takes a grid and some frames of the series to (T, C, H, W). `picture` takes those two
    and the number of channels to (T, C, H, W) from 0 to 1.
    """

    series: Array
    fields: Callable[[Basis, Array], Array]
    picture: Callable[[Basis, Array, int], Array]

    def render(self, film: Film) -> Clip:
        grid = basis(self.series.shape[-1], film.size, averaged=True)
        shape = (film.frames, film.channels, film.size, film.size)
        frames = np.empty(shape, np.float32 if film.fields else np.uint8)
        block = max(1, _BLOCK_PIXELS // film.size**2)
        for start in range(0, film.frames, block):
            part = slice(start, start + block)
            if film.fields:
                frames[part] = self.fields(grid, self.series[part])
            else:
                picture = self.picture(grid, self.series[part], film.channels)
                frames[part] = np.clip(picture, 0, 1) * 255 + 0.5
        return Clip.empty(frames)


def colour_mapped(values: Array, stops: Sequence[Sequence[float]], channels: int) -> Array:
    """(T, H, W) from 0 to 1 as (T, C, H, W), through evenly spaced colours."""
    if channels == 1:
        return values[:, None]
    places = np.linspace(0, 1, len(stops))
    return np.stack([np.interp(values, places, shades) for shades in np.transpose(stops)], axis=1)
