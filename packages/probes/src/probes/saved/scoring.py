"""A stored probe on its model: rows in, outputs out."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probes._common.errors import InputError
from probes.corpus import Sentence
from probes.features.activations import kind_of
from probes.features.encoding import Encoded, TextEncoder
from probes.features.models import TextModel, check_finite
from probes.features.options import FeatureSettings
from probes.features.texts import Batch, TextReader
from probes.metrics import Floats
from probes.ranking import probabilities
from probes.readers.records import Columns, Data, read_rows
from probes.saved.storage import Settings, Stored

CHUNK = 1024  # rows that are read, sorted by length and scored together


class Scorer:
    """Making one loads no weight. They are checked when they are first needed."""

    def __init__(self, stored: Stored, model: TextModel, *, skip_long: bool = False) -> None:
        stored.identity.check_tokenizer(model, stored.settings.model)
        self.stored, self.model = stored, model
        self.encoder = encoder_for(stored.settings, model, skip_long=skip_long)
        self.readout = stored.readout.to(model.device)
        self._forms = set[str]()

    def read(self, data: Data, text_column: str | None, name: str) -> Iterator[Sentence]:
        """Rows without labels, read as the probe's own were."""
        own = self.stored.settings
        columns = Columns(
            own.label,
            text_column,
            chat=own.form == "chats",
            has_labels=False,
            trained_on=own.text_column,
        )
        for row in read_rows(data, columns, name):
            self._forms.add(row.form)
            yield row

    def notes(self, name: str, count: int, skipped: list[int]) -> list[str]:
        """On the `count` rows that were read and encoded since the last call."""
        own = self.stored.settings.form
        others, self._forms = sorted(self._forms - {own}), set()
        doubts = [f"{name} holds {form}, and the probe was trained on {own}." for form in others]
        return doubts + self.encoder.notes(name, count, skipped)

    @cached_property
    def checked(self) -> TextModel:
        settings, identity = self.stored.settings, self.stored.identity
        identity.check_weights(self.model, settings.model)
        identity.check_states(self.model, settings.layer, settings.model)
        return self.model

    def outputs(self, rows: Sequence[Encoded]) -> Floats:
        """[rows, classes] of calibrated logits, or [rows, 1] of numbers."""
        found = np.empty((len(rows), len(self.readout.biases[-1])))
        for batch in self._batches(rows):
            found[batch.members] = _floats(self.readout.pool(batch.states[0], batch.pooled))
        return found

    def token_outputs(self, rows: Sequence[Encoded]) -> list[tuple[Floats, Floats]]:
        """For each row: what each token gives alone [tokens, outputs], and its share [tokens]."""
        found: dict[int, tuple[Floats, Floats]] = {}
        for batch in self._batches(rows):
            outputs = _floats(self.readout(batch.states[0]))
            shares = _floats(self.readout.attention(batch.states[0], batch.pooled))
            found |= dict(zip(batch.members, zip(outputs, shares, strict=True), strict=True))
        return [found[row] for row in range(len(rows))]

    def _batches(self, rows: Sequence[Encoded]) -> Iterator[Batch]:
        reader, layer = TextReader(self.checked, rows), self.stored.settings.layer
        for members in reader.plan if rows else ():
            batch = reader.read(members, [layer])
            check_finite(batch.states[0][batch.pooled], self.model.name, f"at layer {layer}")
            yield batch


def encoder_for(settings: Settings, model: TextModel, *, skip_long: bool = False) -> TextEncoder:
    options = FeatureSettings(pooling=settings.pooling, feed=settings.feed, skip_long=skip_long)
    return TextEncoder(model, options, settings.template)


def own_model(
    settings: Settings, model: Any, dtype: str, device: str, *, with_head: bool = False
) -> TextModel:
    """The one that the user gives, or else the one that the probe names."""
    FeatureSettings.of({"dtype": dtype})
    if isinstance(model, torch.nn.Module):
        model = model, own_model(settings, None, dtype, device).tokenizer
    elif model is None:
        model = settings.model
        if not model or (Path(model).is_absolute() and not Path(model).exists()):
            raise InputError(
                f"The probe's model ({model or 'one made in memory'}) is not on this disk. "
                "Say where it is with --model, or from Python give model=(model, tokenizer)."
            )
    if kind_of(model) != "transformer":
        raise InputError(f"{model} is not a Hugging Face model. Give the one that was probed.")
    return TextModel(model, dtype, device, with_head=with_head)


def scores_of(settings: Settings, outputs: Floats) -> Floats:
    """A number, the positive class's probability, or that of each of several classes."""
    if not settings.classes:
        return outputs[..., 0]
    found = probabilities(outputs)
    return found[..., settings.classes.index(settings.positive)] if settings.positive else found


def _floats(values: Tensor) -> Floats:
    return values.cpu().double().numpy()
