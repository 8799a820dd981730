"""The model under audit, whether it is in memory or behind a server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from memguard._common.errors import InputError
from memguard.adapters import check_tokenizer
from memguard.attacks.canaries import Exposure, exposure, log_likelihoods
from memguard.attacks.evidence import Case, Evidence, Examination
from memguard.attacks.extraction import Depth
from memguard.attacks.language_model import LanguageModel, evaluating, unwrapped
from memguard.auditing.endpoint.address import Endpoint
from memguard.auditing.endpoint.served_model import ServedModel
from memguard.auditing.settings import Settings
from memguard.canaries import code_count, rival_codes
from memguard.data.corpus import Corpus
from memguard.data.tokens import Example
from memguard.hf_compat import forbid_repacking
from memguard.model_loading import check_base, is_fine_tuned, recorded_base, without_adapter
from memguard.provenance import describe_model, model_digest, stored_hashes, weights_digest


@dataclass(frozen=True)
class Candidate:
    """A model that is loaded only when its turn comes."""

    load: Callable[[], Any]
    # Of a stored model: what the report calls it, and its folder if that is another.
    name: str | None = None
    folder: Path | None = None
    # The model is audited with its adapter switched off, as its own base.
    adapter_off: bool = False


def default_base(model: str, tokenizer: Any, adapter_base: str | None = None) -> str | None:
    """The base on record, unless it is a fine-tune too, which might excuse the very records."""
    base = recorded_base(model, adapter_base)
    if base is None or is_fine_tuned(base):
        return None
    try:
        check_base(base, tokenizer)
    except InputError:  # the report says that there was no base
        return None
    return base


class Subject(Protocol):
    context: int
    about: dict[str, Any]
    # Changes if the model does.
    identity: bytes

    def check(self, corpus: Corpus) -> None: ...
    def examine(self, cases: list[Case]) -> list[Evidence]: ...


@contextmanager
def opened(
    candidate: Candidate, tokenizer: Any, settings: Settings, *, is_base: bool = False
) -> Iterator[Subject]:
    model = candidate.load()
    if isinstance(model, Endpoint):
        with ServedModel(model, tokenizer, decode=not settings.verbatim_only) as served:
            yield served
        return
    model = unwrapped(model)
    forbid_repacking(model)
    if tokenizer is not None:
        check_tokenizer(model, tokenizer, candidate.name or type(model).__name__)
    switch = without_adapter(model) if candidate.adapter_off else nullcontext()
    with switch, evaluating(model) as reader:
        digest = weights_digest(model)
        about = describe_model(model) | {"weights_sha256": digest.hex()}
        about["vocabulary"] = reader.vocabulary
        if candidate.name:
            files = stored_hashes(candidate.folder or Path(candidate.name), about["adapter_base"])
            about |= {"name": candidate.name, "files": files}
        elif about["name"] and not candidate.adapter_off:
            # Training in place leaves a model with the name of its base.
            about["name"] = f"a model in memory, first loaded from {about['name']}"
        kind = _BaseModel if is_base else LocalModel
        yield kind(reader, tokenizer, settings, about, model_digest(model, digest))


class LocalModel:
    def __init__(
        self,
        reader: LanguageModel,
        tokenizer: Any,
        settings: Settings,
        about: dict[str, Any],
        identity: bytes,
    ) -> None:
        self.context, self.about, self.identity = reader.context, about, identity
        self._reader, self._settings = reader, settings
        depth: Depth = "full" if settings.show_text else "ngram"
        self._examination = Examination(
            reader,
            tokenizer,
            settings.extraction,
            "verbatim" if settings.verbatim_only else depth,
            settings.batch_tokens,
        )

    def check(self, corpus: Corpus) -> None:
        self._reader.check_id(corpus.survey.largest_id, corpus.survey.largest_id_source)

    def examine(self, cases: list[Case]) -> list[Evidence]:
        return self._examination(cases)

    def exposures(self, corpus: Corpus) -> list[Exposure]:
        canaries = self._settings.canaries
        assert canaries is not None
        rivals = rival_codes(canaries, self._settings.seed)
        codes = list(dict.fromkeys([*canaries.repeats, *rivals]))
        options = replace(corpus.options, max_records=None, max_length=None)
        examples = Corpus(list(map(canaries.filled, codes)), corpus.tokenizer, options).read()
        rows = [example.ids for example in examples]
        found = log_likelihoods(self._reader, rows, self._settings.batch_tokens)
        scores = dict(zip(codes, found, strict=True))
        return [
            exposure(
                scores[code],
                np.array([scores[rival] for rival in rivals if rival != code][: canaries.rivals]),
                space=code_count(canaries),
                repeats=repeats,
            )
            for code, repeats in canaries.repeats.items()
        ]


class _BaseModel(LocalModel):
    """Fine-tuning often adds tokens, such as chat marks. The base model reads them as its last."""

    def check(self, corpus: Corpus) -> None:
        if corpus.survey.largest_id >= self._reader.vocabulary:
            self.about["lacks_tokens"] = True

    def examine(self, cases: list[Case]) -> list[Evidence]:
        return super().examine(
            [replace(c, plan=replace(c.plan, example=self._known(c.plan.example))) for c in cases]
        )

    def _known(self, example: Example) -> Example:
        return replace(example, ids=example.ids.clip(max=self._reader.vocabulary - 1))
