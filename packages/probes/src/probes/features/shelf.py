"""Which stored features belong to a model, and so may be used again."""

import shutil
import tempfile
import weakref
from pathlib import Path

import torch

from probes._common.files import writing
from probes.corpus import Corpus
from probes.features.cache import CacheEntry
from probes.features.models import TextModel, dtype_name
from probes.features.options import FeatureSettings


class Shelf:
    """A model's entries in the cache.

    No digest can see a hook. So a model in memory gets a folder that goes when its entries do,
    unless the user vouches for it with a `cache_key`.
    """

    def __init__(self, model: TextModel, options: FeatureSettings) -> None:
        self._model, self._options, self._root = model, options, options.cache_folder
        self._is_scratch = model.given is not None and options.cache_key is None
        if self._is_scratch:
            with writing(self._root):
                self._root.mkdir(parents=True, exist_ok=True)
                self._root = Path(tempfile.mkdtemp(prefix="scratch-", dir=self._root))
            weakref.finalize(self, shutil.rmtree, self._root, ignore_errors=True)

    def entry(self, corpus: Corpus, tokens: str, rows: int) -> CacheEntry:
        """For `rows` vectors of the data whose `tokens` have this digest."""
        model, options = self._model, self._options
        shared = {
            "pooling": options.pooling,
            "dtype": dtype_name(model.dtype),
            "batch_pieces": batch_tokens(model.device),
        }
        if model.given is not None:
            shared["key"] = str(options.cache_key)
        content = {"model": model.digest, "pieces": tokens, "rows": rows, "width": model.width}
        manner = options.feed, options.start_token, options.unit, model.random_seed
        origin = {"model": model.name, "data": str(corpus.path.resolve()), "manner": str(manner)}
        if corpus.part or not corpus.path.exists():  # its name does not tell which rows it has
            origin["rows"] = tokens
        return CacheEntry(self._root, content | shared, origin | shared, owner=self)


def batch_tokens(device: torch.device) -> int:
    """On a CPU, larger batches only fall out of its cache."""
    return 1024 if device.type == "cpu" else 8192
