"""Array types. Shapes are written with these letters:

N clips    T frames    K bodies    C channels    H, W pixels    D dimensions of space
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def pairs(points: Array) -> Array:
    """Complex points as (..., 2)."""
    return np.stack([points.real, points.imag], axis=-1)


def drift(quantity: Array, scale: float) -> float:
    """How far a conserved quantity strays from its first value, as a share of `scale`."""
    return float(np.abs(quantity - quantity[0]).max() / (scale or 1.0))
