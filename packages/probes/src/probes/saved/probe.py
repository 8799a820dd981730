"""`Probe` and `load_probe`: a trained probe, as its user holds it."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from probes._common.errors import InputError, note
from probes._common.files import PathLike
from probes._common.output import OutputFolder
from probes.features.models import TextModel
from probes.features.options import Dtype
from probes.metrics import Floats
from probes.readers.records import name_of
from probes.saved import steering
from probes.saved.scoring import CHUNK, Scorer, own_model, scores_of
from probes.saved.storage import PROBE_FILES, Stored, read_probe, write_probe
from probes.saved.watching import Watch, probability_of


class Probe:
    """A trained probe, from `load_probe` or `Result.probe`. Its model loads on first use.

    Attributes:
        kind: Such as `linear` or `attention`.
        layer: The layer that it reads.
        pooling: The tokens that it reads.
        classes: Their names. A probe that predicts a number has none.
        positive: Of two classes, the one whose probability `score` gives.
        threshold: The score that at most 1% of the other class's dev rows exceed.
    """

    def __init__(
        self, stored: Stored, model: Any = None, dtype: str = "auto", device: str = "auto"
    ) -> None:
        """`load_probe` reads `stored`, and passes on its own `model`, `dtype` and `device`."""
        self._stored, self._given, self._placing = stored, model, (dtype, device)
        settings = stored.settings
        self.kind, self.layer, self.pooling = settings.kind, settings.layer, settings.pooling
        self.classes, self.positive = list(settings.classes), settings.positive
        self.threshold = None if settings.threshold is None else probability_of(settings.threshold)

    def __repr__(self) -> str:
        settings = self._stored.settings
        return f"<{self.kind} probe for {settings.label} at layer {self.layer} of {settings.model}>"

    def score(self, rows: Any) -> Floats:
        """Return calibrated probabilities, or for a numeric label the predicted numbers.

        With two classes there is one for each row: that of `positive`. With more, each row has
        one for each of `classes`.

        Args:
            rows: A list of texts, pairs, chats or records, a DataFrame, a Dataset or a `Path`. One
                text or chat counts as a list of one. To a probe of chats, a text is a user's turn.

        Raises:
            InputError: A row cannot be read or is too long, or the model is not the probe's own.
        """
        return scores_of(self._stored.settings, self._outputs(rows))

    def predict(self, rows: Any) -> list[Any]:
        """Return the name of each row's likeliest class, or its predicted number.

        Args:
            rows: As for `score`.
        """
        outputs = self._outputs(rows)
        if not self.classes:
            return list(outputs[:, 0].tolist())
        return [self.classes[index] for index in outputs.argmax(1)]

    def watch(self, model: Any) -> Watch:
        """Score what `model.generate` writes inside a `with` block, with no further pass.

        Args:
            model: The probe's own model, with its language-modelling head.
        """
        return Watch(self._stored, self._running(model))

    @contextmanager
    def steer(
        self,
        model: Any,
        strength: float = 0.0,
        *,
        towards: str | None = None,
        remove: bool = False,
        random: int | None = None,
    ) -> Iterator[None]:
        """Add a class's direction to every token at the probe's layer, inside a `with` block.

        The direction is the class's mean activation in train, less that of the other classes.

        Args:
            model: The probe's own model.
            strength: The multiple of the direction to add. A negative one steers away.
            towards: The class, by default `positive`.
            remove: First project the direction out, so that no token differs along it.
            random: A seed, to use a random direction of the same length as a control.
        """
        direction = steering.direction_of(self._stored, towards, random)
        change = steering.edit(self._stored, direction, strength, remove=remove)
        with self._running(model).layers.hook(self.layer, change, first=True):
            yield

    def save(self, out: PathLike, *, overwrite: bool = False) -> None:
        """Write the probe's two files, which hold none of the data that it was trained on.

        Args:
            out: A folder for them.
            overwrite: Move an earlier probe in `out` aside.
        """
        with OutputFolder(out, "save", PROBE_FILES, overwrite=overwrite) as folder:
            write_probe(self._stored, folder.start())

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._stored, own_model(self._stored.settings, self._given, *self._placing))

    def _running(self, model: Any) -> TextModel:
        """Only its weights are checked, since it may be steered or edited on purpose."""
        if not hasattr(model, "forward"):
            raise InputError(f"Give the model that generates, not a {type(model).__name__}.")
        found = TextModel((model, self._scorer.model.tokenizer), "auto", "auto")
        self._stored.identity.check_weights(found, self._stored.settings.model)
        return found

    def _outputs(self, rows: Any) -> Floats:
        is_chat = isinstance(rows, list) and rows and isinstance(rows[0], Mapping)
        is_chat = is_chat and (
            {"role", "content"} <= set(rows[0]) or {"from", "value"} <= set(rows[0])
        )
        rows = [rows] if isinstance(rows, str) or is_chat else rows
        scorer, path = self._scorer, name_of(rows, "rows")
        sentences = scorer.read(rows, None, "rows")
        found, count = [np.empty((0, max(len(self.classes), 1)))], 0
        while chunk := list(itertools.islice(sentences, CHUNK)):
            encoded = (scorer.encoder.fitting(sentence, path) for sentence in chunk)
            found.append(scorer.outputs([own for own in encoded if own]))
            count += len(chunk)
        for text in scorer.notes(path.name, count, []):
            note(text)
        return np.concatenate(found)


def load_probe(
    folder: PathLike, *, model: Any = None, dtype: Dtype = "auto", device: str = "auto"
) -> Probe:
    """Return the probe that `classify` saved.

    Args:
        folder: The run's `out`, or the `probe` folder in it.
        model: Where the probed model is now, if it has moved. Or that model in memory, alone or
            as `(model, tokenizer)`.
        dtype: What a model that is loaded runs in.
        device: Where it runs. `auto` takes a GPU if there is one.

    Raises:
        InputError: There is no probe there, or `model` is not the one that it was trained on.
    """
    probe = Probe(read_probe(folder), model, dtype, device)
    if model is not None:
        probe._scorer.checked  # noqa: B018 (now, so that hooks can be added afterwards)
    return probe
