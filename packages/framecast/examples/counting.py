"""framecast train counting.py tallies.txt --out runs/counting"""

from dataclasses import dataclass

import numpy as np

from framecast import Codec, Example, InputError, Label, Task


@dataclass(frozen=True)
class Tally(Codec):
    """A text such as 0110 as one frame of bars."""

    def encode(self, value):
        if not 0 < len(value) <= 16 or set(value) - {"0", "1"}:
            raise InputError(f"{value!r} is not 1 to 16 zeros and ones.")
        frames = np.zeros((1, 3, 64, 64), np.uint8)
        for place, bit in enumerate(value):
            frames[..., 4 * place : 4 * place + 3] = 255 * int(bit)
        return frames


def read_lines(path):
    for number, line in enumerate(path.read_text().split(), 1):
        yield Example({"bits": line, "ones": line.count("1")}, f"{path}, line {number}")


counting = Task("counting", [Tally("bits")], Label("ones"), reader=read_lines)
