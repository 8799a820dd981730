"""Auditing a model that is still on disk, alone or under a launcher."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from memguard.auditing.settings import Settings
from memguard.data.corpus import Corpus
from memguard.data.inspection import inspect
from memguard.data.options import DataOptions
from memguard.output_folder import check_folder

if TYPE_CHECKING:
    from memguard.auditing.report import Report


@dataclass(frozen=True)
class StoredModel:
    name: str
    tokenizer: str | None
    dtype: str
    device: str


def audit_stored(
    model: StoredModel,
    data: str,
    options: DataOptions,
    settings: Settings,
    *,
    out: Path,
    overwrite: bool,
) -> "Report":
    # Most bad input shows before the seconds that torch takes to import.
    check_folder(out, overwrite=overwrite)
    has_text = set(inspect(data, options)["layouts"]) != {"token-ids"}

    from memguard.auditing.run import Audit
    from memguard.launching import launched
    from memguard.loading import load_model, load_tokenizer

    tokenizer = load_tokenizer(
        model.tokenizer or model.name, required=has_text or settings.show_text
    )
    with launched(model.device) as (ranks, device):
        return Audit(Corpus(data, tokenizer, options), settings, ranks).run(
            lambda: load_model(model.name, dtype=model.dtype, device=device),
            out,
            overwrite=overwrite,
            name=model.name,
        )
