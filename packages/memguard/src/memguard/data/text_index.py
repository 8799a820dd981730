"""Looking for many strings in one long text, without reading all of it for each."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from memguard.data.tokens import Ids

Hashes = NDArray[np.uint64]

# An index pays only for a text longer than this, and after this many searches.
_SHORT, _FEW = 20_000, 100
_LONGEST_GRAM, _MIXER = 16, np.uint64(0x9E3779B97F4A7C15)


class TextIndex:
    def __init__(self, text: str) -> None:
        self.text = text
        self._searches = 0
        # By their length: the sorted hashes of the text's n-grams, and the place of each.
        self._grams: dict[int, tuple[Hashes, Ids]] = {}

    def __contains__(self, wanted: str) -> bool:
        return next(self.places(wanted), None) is not None

    def places(self, wanted: str, since: int = 0) -> Iterator[int]:
        """Where `wanted` starts, in order. Its occurrences may overlap."""
        self._searches += 1
        if wanted and len(self.text) > _SHORT and self._searches > _FEW:
            candidates = self._candidates(wanted, since)
            yield from (at for at in candidates if self.text.startswith(wanted, at))
        else:
            while (at := self.text.find(wanted, since)) >= 0:
                yield at
                since = at + 1

    def _candidates(self, wanted: str, since: int) -> Iterator[int]:
        """The starts that the places of its rarest n-gram allow."""
        size = min(1 << len(wanted).bit_length() - 1, _LONGEST_GRAM)
        if size not in self._grams:
            hashes = _hashes(self.text, size)
            order = hashes.argsort(kind="stable")
            self._grams[size] = hashes[order], order
        (hashes, order), own = self._grams[size], _hashes(wanted, size)
        firsts, stops = hashes.searchsorted(own), hashes.searchsorted(own, "right")
        rarest = int((stops - firsts).argmin())
        places = order[firsts[rarest] : stops[rarest]]
        return (int(at) - rarest for at in places[places.searchsorted(since + rarest) :])


def _hashes(text: str, size: int) -> Hashes:
    """One for each stretch of `size` characters, a power of two."""
    hashes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64)
    for power in range(size.bit_length() - 1):
        firsts = hashes[: -(1 << power)]
        hashes = (firsts ^ firsts >> 32) * _MIXER + hashes[1 << power :]
    return hashes
